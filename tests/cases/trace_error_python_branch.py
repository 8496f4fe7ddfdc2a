"""A helper branches in Python on a value computed from a traced argument."""

import jax
import jax.numpy as jnp

EXPECT = {
    "kind": "trace-error",
    "mentions": [["gradient"], ["bool", "branch", "`if`", "condition"]],
}


def clip(update, limit):
    size = jnp.linalg.norm(update)
    if size > limit:  # <- here
        return update * limit / size
    return update


@jax.jit
def apply(weights, gradient):
    return weights - clip(0.1 * gradient, 1.0)


def main():
    return apply(jnp.ones(3), jnp.ones(3))
