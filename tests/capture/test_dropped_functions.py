"""A step that was defined inside `main` is gone by the diagnosis, and is replayed all the same."""

import gc
import re
import weakref
from functools import partial

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from jax.experimental import io_callback

import jaxinspect as ji
from jaxinspect.capture.store import Store
from jaxinspect.execute.runs import NotReplayableError

MIB, STEPS, BAD_STEP = 2**20, 30, 25


def train(layers=1, callback=None, compiles=0, table_size=0):
    data, losses = np.ones((STEPS, 2**18), "float32"), []
    data[BAD_STEP] = -1
    table = np.ones(table_size, "float32")

    def log(loss):
        losses.append(loss / len(data))

    def fetch(number):
        return data[int(number), :4].copy()

    def step(w, x, number):
        if callback == "pure":
            x = jax.pure_callback(fetch, x, number)
        if callback == "io":
            x = io_callback(fetch, x, number, ordered=True)
        h = jnp.sqrt(x) * w  # <- here
        h *= jnp.asarray(table)[number] if table_size else 1
        for _ in range(layers):
            h = jnp.sin(h)
        if callback == "debug":
            jax.lax.cond(number > 3, lambda: jax.debug.callback(log, h.sum()), lambda: None)
        if callback == "light":
            jax.debug.callback(int, number)
        return w - h / 100, h.sum()

    def ahead_of_time():
        return jax.jit(partial(step), donate_argnums=0).lower(w, w, 0).compile()

    w = jnp.ones(4)
    variants = [ahead_of_time() for _ in range(compiles)]
    gc.collect()
    run = variants[0] if variants else jax.jit(step, donate_argnums=0)
    for number in range(STEPS):
        w, _ = run(w, data[number, :4].copy(), number)
    w.block_until_ready()
    return weakref.ref(data)


def recorded(max_bytes=256 * MIB, **options):
    with ji.record(max_bytes=max_bytes) as recording:
        data = train(**options)
    gc.collect(), gc.collect()
    return recording, data()


def assert_found(recording):
    [finding] = [x for x in recording.diagnose() if x.kind == "nonfinite"]
    assert finding.step == BAD_STEP and finding.location.text.endswith("# <- here")


@pytest.mark.parametrize("callback", ["debug", "pure", "io"])
def test_a_callback_that_closes_over_the_dataset(callback, tmp_path):
    recording, data = recorded(callback=callback)
    assert data is None
    assert_found(recording)
    program = recording.program("step", step=BAD_STEP - 1)
    assert program.debug().mismatches() == []
    assert program.export(tmp_path / "step")


def test_equations_take_memory_from_the_checkpoints():
    recording, _ = recorded(4 * MIB, layers=1000)
    assert_found(recording)
    assert MIB // 3 < recording._live.runs.call_buffer.log.store.memory_used <= 2 * MIB


@pytest.mark.parametrize(
    "options",
    [
        {"layers": 1000},
        {"table_size": MIB},
        {"callback": "debug"},
        {"callback": "light"},
        {"layers": 400, "compiles": 7},
    ],
    ids=str,
)
def test_an_executable_whose_function_is_dropped_before_its_first_call(options):
    recording, data = recorded(4 * MIB, **{"compiles": 1} | options)
    assert data is None
    assert_found(recording)


def test_a_step_that_comes_of_a_function_that_is_gone_is_not_in_reach():
    def main():
        def spread(w):
            for _ in range(1000):
                w = jnp.sin(w)
            return w

        w, spread = jnp.ones(2**16), jax.jit(spread)
        for _ in range(STEPS):
            w, _ = halve(spread(w))

    @partial(jax.jit, donate_argnums=0)
    def halve(w):
        return w / 2, w.sum()

    with ji.record(max_bytes=MIB) as recording:
        main()
    gc.collect(), gc.collect()
    reached = []
    for step in range(STEPS):
        try:
            recording.program("halve", step=step).debug()
            reached.append(step)
        except NotReplayableError as error:
            message = str(error)
    listed = re.search(r"is gone.*? (No step is in reach|The steps in reach are .*?)\.", message)[1]
    spans = [[*map(int, x.split(" to "))] for x in re.findall(r"\d+(?: to \d+)?", listed)]
    assert [step for x in spans for step in range(x[0], x[-1] + 1)] == reached


def test_past_that_the_finding_and_the_error_name_the_cause():
    recording, _ = recorded(MIB, layers=1000)
    [finding] = [x for x in recording.diagnose() if x.kind == "nonfinite"]
    assert finding.step == BAD_STEP and "is gone" in finding.message
    assert "Keep a reference" in finding.remedy
    with pytest.raises(NotReplayableError, match=r"is gone.*Keep a reference"):
        recording.program("step", step=3)


@given(st.lists(st.tuples(st.booleans(), st.integers(1, 9000)), max_size=20), st.booleans())
def test_a_store_that_lends_keeps_its_blobs_and_its_limit(actions, has_disk):
    store, held, loans, lent = Store(60_000, 10**6 * has_disk), [], [], 0
    for number, (is_loan, size) in enumerate(actions):
        data = np.full(size, number, np.uint8)
        if is_loan and (loan := store.lend(size)):
            loans.append(loan)
            lent += size
        elif is_loan:
            assert lent + size > 30_000 or not has_disk
        elif blob := store.put(data):
            held.append((blob, data))
        in_memory = sum(x.nbytes for x, _ in held if x._data is not None)
        assert lent + in_memory <= store.memory_used <= 60_000
    assert all(np.array_equal(blob.read(), data) for blob, data in held)
    blob = loan = None
    held.clear(), loans.clear()
    assert store.lend(30_000)
