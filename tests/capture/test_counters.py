"""A donated step counter is counted on the host, and its curve is what the device computed."""

from functools import partial

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from workloads import trainer

import jaxinspect as ji
from jaxinspect.jaxpr.counters import counters_of
from jaxinspect.runtime import arrays

COUNTED = {
    "plus one": (lambda count, _: count + 1, np.int32(0)),
    "wraps around": (lambda count, _: count + 7, np.int8(100)),
    "counts down past zero": (lambda count, _: count - 1, np.uint32(9)),
    "saturates": (lambda count, _: optax.safe_increment(count), np.int32(2**31 - 9)),
    "starts again": (lambda count, _: jnp.where(count >= 3, 0, count + 1), np.int32(0)),
    "is capped": (lambda count, _: jnp.minimum(count + 2, 11), np.int32(0)),
    "is narrowed": (lambda count, _: (count + 50).astype("int8").astype("int32"), np.int32(0)),
    "is made a flag": (lambda count, _: count + (count - 6).astype(bool), np.int32(0)),
    "stays": (lambda count, _: count + 0, np.int32(4)),
}
COPIED = {
    "depends on data": (lambda count, x: count + (x.sum() > 3), np.int32(0)),
    "is no integer": (lambda count, _: count + 0.1, np.float32(0)),
    "has no rule": (lambda count, _: (count * 3 + 1) % 11, np.int32(0)),
}


@pytest.fixture
def copies(monkeypatch):
    made, copy = [], arrays.device_copies
    monkeypatch.setattr(arrays, "device_copies", lambda x: made.extend(x) or copy(x))
    return made


@pytest.mark.parametrize("name", COUNTED | COPIED)
def test_the_curve_is_that_of_the_device_also_after_a_reset(name, copies):
    advance, first = (COUNTED | COPIED)[name]
    step, seen = jax.jit(lambda count, x: advance(count, x), donate_argnums=0), []
    count = jnp.array(first)
    with ji.record() as recording:
        for number in range(40):
            count = jnp.array(first) if number == 25 else count
            count = step(count, np.arange(number % 4 + 1.0).sum(keepdims=True))
            seen.append(np.array(count))
            jax.block_until_ready(recording._live.runs.call_buffer.window.items[-1].results)

    [curve] = recording.history("<lambda>").results.values()
    np.testing.assert_array_equal(curve, np.stack(seen), strict=True)
    assert len(copies) == (2 if name in COUNTED else 40)


def test_two_states_that_take_turns_are_not_mixed_up():
    step = jax.jit(lambda count: count + 1, donate_argnums=0)
    low, high = jnp.array(0), jnp.array(100)
    with ji.record() as recording:
        for _ in range(10):
            low = step(step(step(low).block_until_ready()).block_until_ready())
            high = step(high)

    expected = [x for n in range(10) for x in (3 * n + 1, 3 * n + 2, 3 * n + 3, 101 + n)]
    assert recording.history("<lambda>").results["result"].tolist() == expected


def test_a_host_that_is_far_ahead_of_the_device_counts_on_from_the_first_copy():
    state = trainer.start(512)
    with ji.record() as recording:
        trainer.run(trainer.train_step, state, 150)

    [curve] = [x for x in recording.history("train_step").results.values() if x.dtype == "int32"]
    assert curve.tolist() == [*range(1, 151)]


def test_a_result_of_two_arguments_or_of_a_long_formula_is_no_counter():
    def step(a, b, times):
        doubled = a
        for _ in range(times):
            doubled += doubled
        return a + b, b + 1, doubled

    assert [*counters_of(jax.make_jaxpr(partial(step, times=2))(1, 2))] == [1, 2]
    assert [*counters_of(jax.make_jaxpr(partial(step, times=60))(1, 2))] == [1]
