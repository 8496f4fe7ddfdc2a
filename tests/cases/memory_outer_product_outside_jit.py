"""A column minus a row, outside jit, asks for a table of four terabytes."""

import jax.numpy as jnp

EXPECT = {"kind": "memory", "mentions": [["1000000,1000000"]]}


def main():
    predicted, observed = jnp.ones((10**6, 1)), jnp.zeros(10**6)
    errors = predicted - observed  # <- here
    return errors.block_until_ready()
