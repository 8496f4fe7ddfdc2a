"""A random walk carries its key along without splitting it."""

import jax

EXPECT = {"kind": "key-reuse", "mentions": [["key"]]}


def walk(carry, _):
    position, key = carry
    kick = jax.random.normal(key)  # <- here
    return (position + kick, key), kick


def main():
    return jax.lax.scan(walk, (0.0, jax.random.key(0)), length=4)[1]
