"""Loops of thousands of calls or leaves, for which the recorder takes short cuts."""

import functools
import gc
import math

import jax
import jax.numpy as jnp
import pytest

import jaxinspect as ji


@pytest.mark.parametrize("failing", [*range(1500, 1560, 7)])
def test_a_late_nan_is_traced_to_its_step(failing):
    @jax.jit
    def step(left, total):
        return left - 1, total + jnp.sqrt(left)

    state = jnp.full(2, failing - 1.0, jnp.float32), jnp.zeros(2)
    with ji.record() as recording:
        for _ in range(2000):
            state = jax.block_until_ready(step(*state))

    [finding] = recording.diagnose()
    assert f"First at step {failing} of" in finding.message
    assert finding.location.text.startswith("return left - 1")


def test_every_hit_is_counted_for_its_own_entry():
    double, short, long = jax.jit(lambda x: x * 2), jnp.ones(2), jnp.ones(3)
    with ji.record() as recording:
        for _ in range(1500):
            double(short)
        for _ in range(1200):
            double(long), double(short)

    assert [x.hits for x in recording.cache_entries if x.cache == "compile"] == [2699, 1199]
    assert not recording.findings


def test_clearing_the_cache_starts_a_new_entry():
    double, x = jax.jit(lambda x: x * 2), jnp.ones(2)
    with ji.record() as recording:
        for count in (100, 50):
            for _ in range(count):
                double(x)
            double.clear_cache()

    assert [x.hits for x in recording.cache_entries if x.cache == "compile"] == [99, 49]


def test_a_nan_is_put_on_the_line_of_its_own_call():
    root, good, bad = jax.jit(lambda x: jnp.sqrt(x)), jnp.ones(2), -jnp.ones(2)
    with ji.record() as recording:
        for _ in range(200):
            root(good)
        root(bad)  # <- here
        for _ in range(200):
            root(good)

    [finding] = recording.findings
    assert finding.step == 200 and finding.location.text.endswith("# <- here")


@pytest.mark.parametrize("failing", [40, 65, 128, 300, 990, 999])
def test_a_nan_in_a_large_state_with_no_scalar_is_traced_to_its_step(failing):
    @jax.jit
    def step(state):
        return state.at[0].add(-1).at[1].add(jnp.sqrt(state[0, 0]))  # <- here

    state = jnp.full((512, 512), failing - 1.0, jnp.float32)
    with ji.record() as recording:
        for _ in range(1000):
            state = jax.block_until_ready(step(state))

    [finding] = recording.diagnose()
    assert finding.step == failing and finding.location.text.endswith("# <- here")


def test_large_results_that_the_program_drops_are_not_held():
    double, x = jax.jit(lambda x: x * 2), jnp.ones((512, 257))
    with ji.record():
        for _ in range(200):
            double(x).block_until_ready()
        before = {id(x) for x in jax.live_arrays()}
        for _ in range(20):
            double(x).block_until_ready()
        made = [y for y in jax.live_arrays() if y.shape == x.shape and id(y) not in before]

    assert len(made) <= 1


@pytest.mark.parametrize("failing", [3, 127, 700, 999])
def test_a_late_nan_among_eager_operations_is_traced_to_its_line(failing):
    left, total = jnp.full(2, failing - 1.0, jnp.float32), jnp.zeros(2)
    halve = jax.jit(lambda x: x / 2)
    with ji.record() as recording:
        for _ in range(1000):
            root = jnp.sqrt(left)  # <- here
            total = halve(total + root)
            left = left - 1

    finding = recording.diagnose()[0]
    assert finding.kind == "nonfinite" and finding.location.text.endswith("# <- here")


@pytest.mark.parametrize("width", [96, 256])
@pytest.mark.parametrize("donated", [(), (0,)])
def test_a_model_of_many_leaves_leaves_no_objects_to_the_garbage_collector(width, donated):
    @functools.partial(jax.jit, donate_argnums=donated)
    def step(state):
        return jax.tree.map(lambda x: x / 2, state), state[0]["b"].sum()

    state = [{"w": jnp.ones((width, width)), "b": jnp.ones(width)} for _ in range(50)]
    counts = []
    with ji.record() as recording:
        # A checkpoint has objects of its own, and the clock decides whether one falls here.
        recording._live.runs.call_buffer.log.due = math.inf
        for number in range(400):
            state, _ = jax.block_until_ready(step(state))
            if number == 200:
                gc.collect()
                gc.disable()
            if number > 200:
                counts.append(len(gc.get_objects(0)))
        gc.enable()
    # The arrays and references of a few steps, and not those of all.
    assert max(counts) < 40 * len(jax.tree.leaves(state))
