"""A recording tells the arrays that the program keeps from those that it keeps itself."""

import gc

import jax
import jax.numpy as jnp
import pytest
from jax.sharding import NamedSharding, PartitionSpec

import jaxinspect as ji


@pytest.fixture(autouse=True)
def _every_group(monkeypatch):
    """What earlier tests left alive must not crowd a small array out of the report."""
    monkeypatch.setattr("jaxinspect.recorder.alive_arrays._MOST_GROUPS", None)


def step(state, key):
    key, used = jax.random.split(key)
    return state * 0.9 + jax.random.normal(used, state.shape), key, state[:7, :3] + 1


def train(steps, keeps, jitted=None, state=None):
    gc.collect()  # What earlier tests left is alive too.
    jitted = jitted or jax.jit(step)
    state, key, kept = jnp.ones((34, 18)) if state is None else state, jax.random.key(0), []
    with ji.record() as recording:
        for _ in range(steps):
            state, key, sample = jitted(state, key)
            kept += [sample] if keeps else []
    return recording.alive_arrays


def group(alive, name):
    return next(x for x in alive.groups if str(x.type) == name)


def test_results_that_pile_up_in_a_list_are_counted():
    alive = train(300, keeps=True)
    leak = alive.groups[0]
    assert (str(leak.type), leak.like) == ("f32[7,3]", "result[2] of step")
    assert leak.counts == alive.calls
    assert alive.calls[-1] == 300
    assert alive.growth == leak.growth == 7 * 3 * 4
    assert "+84 B a call" in str(alive)


@pytest.mark.parametrize("donated", [(), 0])
def test_what_only_the_recording_keeps_is_no_growth(donated):
    alive = train(300, keeps=False, jitted=jax.jit(step, donate_argnums=donated))
    assert alive.growth == 0
    assert max(group(alive, "f32[7,3]").counts) <= 2
    assert "not growing" in str(alive)


def test_a_long_run_is_sampled_at_checkpoints_ever_more_rarely(frequent_checkpoints):
    alive = train(1500, keeps=False, jitted=jax.jit(step, donate_argnums=0))
    assert 8 < len(alive.calls) < 30
    assert alive.growth == 0


def test_a_sharded_array_counts_once(mesh):
    state = jax.device_put(jnp.ones((38, 22)), NamedSharding(mesh, PartitionSpec("i")))
    assert len(state.addressable_shards) == 2
    alive = train(20, keeps=False, state=state)
    assert group(alive, "f32[38,22]")
    assert alive.growth == 0 and max(group(alive, "f32[7,3]").counts) <= 2
    assert "f32[19,22]" not in str([x.type for x in alive.groups])


def test_a_few_calls_show_no_trend():
    assert train(3, keeps=True) is None
