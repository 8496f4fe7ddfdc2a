"""A scan outside jit gets a new body function on every call."""

import jax
import jax.numpy as jnp

EXPECT = {
    "kind": "retrace",
    "mentions": [["new", "fresh", "creat", "different"], ["function", "closure"]],
}


def smooth(series):
    def blend(level, x):
        return 0.9 * level + 0.1 * x, level

    return jax.lax.scan(blend, 0.0, series)[0]  # <- here


def main():
    return [smooth(jnp.arange(8.0) + shift) for shift in range(12)]
