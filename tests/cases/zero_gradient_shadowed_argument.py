"""The loss reads the outer parameters instead of its own argument."""

import jax
import jax.numpy as jnp

EXPECT = {
    "kind": "zero-gradient",
    "mentions": [["candidate"], ["unused", "not used", "never", "not depend"]],
}


def main():
    weights, x = jnp.ones(3), jnp.ones((4, 3))

    def loss(candidate):  # <- here
        return ((x @ weights) ** 2).mean()

    return jax.grad(loss)(weights)
