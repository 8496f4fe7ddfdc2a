import gc
import time
import weakref

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from helpers import entries
from jax.experimental import io_callback

import jaxinspect as ji


def slow_sine(x):
    time.sleep(0.002)
    return np.sin(x)


BINDERS = {
    "pure_callback": lambda x: jax.pure_callback(slow_sine, x, x),
    "io_callback": lambda x: io_callback(slow_sine, x, x),
    "debug.callback": lambda x: jax.debug.callback(slow_sine, x),
    "debug.print": lambda x: jax.debug.print("at {}", x),
}


@pytest.mark.parametrize("state", ["eager", "cold", "warm"])
@pytest.mark.parametrize("kind", BINDERS)
def test_a_binding_has_its_line_trace_types_calls_and_time(kind, state, x):
    def program(x):
        return BINDERS[kind](x)

    run = program if state == "eager" else jax.jit(program)
    if state == "warm":
        jax.block_until_ready([run(x), run(x)])
        jax.effects_barrier()
    with ji.record() as recording:
        for _ in range(3):
            jax.block_until_ready(run(x))

    (callback,) = recording.callbacks
    assert (callback.kind, callback.calls) == (kind, 3)
    assert callback.name == ("at {}" if kind == "debug.print" else "slow_sine")
    assert callback.location.line == BINDERS[kind].__code__.co_firstlineno
    assert callback.trace is (None if state == "eager" else recording.traces[0])
    assert list(map(str, callback.arguments)) == ["f32[4]"]
    assert list(map(str, callback.results)) == ([] if kind.startswith("debug") else ["f32[4]"])
    assert callback.seconds > (0 if kind == "debug.print" else 0.006)


def test_two_lines_that_bind_the_same_thing_keep_their_own_counts(x, capsys):
    def body(total, item):
        jax.debug.print("{}", item)
        return total + jax.pure_callback(slow_sine, item, item), None

    @jax.jit
    def program(x):
        jax.debug.print("{}", x[0])
        return jax.lax.scan(body, jax.pure_callback(slow_sine, x[0], x[0]), x)[0]

    with ji.record() as recording:
        program(x).block_until_ready()

    assert [(c.trace.kind, c.calls) for c in recording.callbacks] == [
        ("jit", 1),
        ("jit", 1),
        ("scan", 4),
        ("scan", 4),
    ]
    assert len(capsys.readouterr().out.splitlines()) == 5


def test_transformations_do_not_bind_a_callback_again(x):
    def loss(x):
        jax.debug.callback(slow_sine, x)
        return jnp.sin(x)

    with ji.record() as recording:
        jax.jit(jax.vmap(jax.grad(jax.jit(loss))))(x)

    (callback,) = recording.callbacks
    assert (callback.bindings, callback.calls) == (1, 4)


def test_a_loop_of_bindings_folds_into_one(x):
    with ji.record() as recording:
        for _ in range(20):
            jax.debug.callback(lambda x: None, x)

    assert [(c.bindings, c.calls) for c in recording.callbacks] == [(20, 20)]


def test_the_callback_cache_has_an_entry_for_each_function_and_signature(x):
    def double(x):
        return x * 2

    with ji.record() as recording:
        for value in (x, x, x, x[:2]):
            jax.pure_callback(double, value, value)
        for _ in range(2):
            jax.pure_callback(lambda x: x, x, x)

    found = entries(recording, "callback")
    assert [entry.hits for entry in found] == [2, 0, 0, 0]
    assert found[0].seconds > 0
    assert found[1].miss_reason.startswith("`args[0]` was f32[4], now f32[2]")
    assert "new function object" in found[3].miss_reason


def test_a_failing_callback_raises_as_usual_and_is_counted(x):
    def broken(x):
        raise KeyError("lost")

    with pytest.raises(Exception, match="lost"), ji.record() as recording:
        jax.jit(lambda x: jax.pure_callback(broken, x, x))(x).block_until_ready()

    assert recording.callbacks[0].calls == 1


def test_a_long_loop_is_counted_in_full_and_sampled_thinly():
    def body(total, item):
        return total + jax.pure_callback(np.negative, item, item), None

    with ji.record() as recording:
        jax.lax.scan(body, 0.0, jnp.arange(1.0, 2001.0))[0].block_until_ready()

    (callback,) = recording.callbacks
    assert callback.calls == 2000
    assert [(s.call, s.arguments["args[0]"], s.results["result[0]"]) for s in callback.samples] == [
        (n, f"{n}", f"-{n}") for n in (1, 2, 3, 10, 100, 1000)
    ]


def test_a_sample_of_a_long_array_gives_its_range_and_keeps_no_array():
    values = jnp.arange(1000.0).at[500].set(jnp.nan)
    with ji.record(max_bytes=0) as recording:
        jax.debug.callback(lambda *_: None, values, jax.random.key(0))

    arguments = recording.callbacks[0].samples[0].arguments
    assert arguments["args[0]"] == "[0, 1, 2, 3, …] 1,000 values, from 0 to 999, 1 not finite"
    reference = weakref.ref(values)
    del values
    gc.collect()
    assert reference() is None


def test_pytree_structure_is_part_of_the_callback_caches_key(x):
    def first(items):
        return items[0]

    with ji.record() as recording:
        for items in ([x], (x,), [x]):
            jax.pure_callback(first, x, items)

    assert [entry.hits for entry in entries(recording, "callback")] == [1, 0]
