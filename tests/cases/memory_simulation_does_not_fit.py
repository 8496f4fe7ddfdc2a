"""The gradient of a simulation of 268 million steps would keep a grid from each of them."""

import jax
import jax.numpy as jnp

EXPECT = {"kind": "memory", "mentions": [["out of memory"], ["step"], ["512,512"]]}


def final_heat(rate):
    def diffuse(_, grid):
        return grid + rate * jnp.tanh(jnp.roll(grid, 1, 0) - grid)

    grid = jax.lax.fori_loop(0, 2**28, diffuse, jnp.eye(512))  # <- here
    return grid[0, 0]


def main():
    return float(jax.jit(jax.grad(final_heat))(0.1))
