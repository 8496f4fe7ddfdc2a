"""Gradient descent pushes a raw variance below zero after some steps."""

import jax
import jax.numpy as jnp

EXPECT = {
    "kind": "nonfinite",
    "phase": "forward",
    "mentions": [["log"], ["negative", "-0.", "below"]],
}


def surprise(variance, x):
    fit = (x**2).mean() / variance
    spread = jnp.log(variance)  # <- here
    return fit + spread


@jax.jit
def step(variance, x):
    value, slope = jax.value_and_grad(surprise)(variance, x)
    return variance - 0.2 * slope, value


def main():
    variance, values = jnp.float32(1.0), []
    for _ in range(8):
        variance, value = step(variance, jnp.full(4, 0.01))
        values.append(float(value))
    return values
