"""A table of all distances among a million points needs terabytes. The error comes lines later."""

import jax
import jax.numpy as jnp

EXPECT = {"kind": "memory", "mentions": [["1048576,1048576"], ["TiB"]]}


@jax.jit
def mean_nearest(points):
    products = points @ points.T  # <- here
    return (products @ points).max(1).mean() + products[0, 1]


def main():
    result = mean_nearest(jnp.ones((2**20, 2)))
    label = "mean"
    return label, float(result)
