"""Whatever the table lists as a call, the checks see into."""

import jax
import jax.numpy as jnp
import pytest
from diagnosing import found
from jax import lax

import jaxinspect as ji

CALLS = {
    "jit": jax.jit,
    "checkpoint": jax.checkpoint,
    "composite": lambda f: lax.composite(f, name="my.function"),
    "custom_vmap": jax.custom_batching.sequential_vmap,
    "accelerate": ji.accelerate,
}


@pytest.mark.parametrize("name", CALLS)
def test_a_nan_is_traced_to_its_line_inside(name):
    def root(x):
        y = jnp.sqrt(x - 2)  # <- here
        return y * 2

    found(lambda: jax.jit(lambda x: CALLS[name](root)(x) + 1)(jnp.ones(3)), "nonfinite")


@pytest.mark.parametrize("name", CALLS)
def test_an_index_out_of_bounds_is_found_inside(name):
    def pick(table, rows):
        return table[rows]  # <- here

    step = jax.jit(lambda *args: CALLS[name](pick)(*args).sum())
    found(lambda: step(jnp.arange(3.0), jnp.array([0, 7])), "out-of-bounds")
