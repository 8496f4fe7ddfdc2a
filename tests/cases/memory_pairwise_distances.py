"""A table of all distances among eight million points cannot fit. The error comes lines later."""

import jax
import jax.numpy as jnp

EXPECT = {"kind": "memory", "mentions": [["8388608,8388608"], ["TiB"]]}


@jax.jit
def mean_nearest(points):
    products = points @ points.T  # <- here
    return (products @ points).max(1).mean() + products[0, 1]


def main():
    result = mean_nearest(jnp.ones((2**23, 2)))
    label = "mean"
    return label, float(result)
