"""The gradient of a scan is taken outside jit, where every residual is a real array."""

import jax
import jax.numpy as jnp

EXPECT = {"kind": "memory", "severity": "note", "mentions": [["200 steps"], ["256,256"]]}


def wave(speed):
    def advance(height, _):
        return jnp.sin(height * speed) + 0.1, None

    height, _ = jax.lax.scan(advance, jnp.ones((256, 256)), length=200)  # <- here
    return height.mean()


def main():
    return jax.grad(wave)(0.9)
