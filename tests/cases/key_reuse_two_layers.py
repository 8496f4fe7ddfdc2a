"""Two weight matrices are drawn from one key."""

import jax

EXPECT = {"kind": "key-reuse", "mentions": [["key"]]}


@jax.jit
def initialise(key):
    first = jax.random.normal(key, (2, 2))
    second = jax.random.normal(key, (2, 2))  # <- here
    return first, second


def main():
    return initialise(jax.random.PRNGKey(0))
