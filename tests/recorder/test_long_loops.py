"""Thousands of tiny calls, for which the recorder takes short cuts."""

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
