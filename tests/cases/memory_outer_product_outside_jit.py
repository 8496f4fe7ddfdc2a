"""A column minus a row, outside jit, asks for a table of 400 terabytes."""

import jax.numpy as jnp

EXPECT = {"kind": "memory", "mentions": [["10000000,10000000"]]}


def main():
    predicted, observed = jnp.ones((10**7, 1)), jnp.zeros(10**7)
    errors = predicted - observed  # <- here
    return errors.block_until_ready()
