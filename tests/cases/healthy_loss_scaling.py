"""Dynamic loss scaling overflows on purpose, skips those steps, and lowers its scale."""

import jax
import jax.numpy as jnp

EXPECT = {"kind": None}


@jax.jit
def step(w, scale, x):
    gradient = (
        jax.grad(lambda w: ((x @ w.astype("float16")).astype("float32") ** 2).mean() * scale)(w)
        / scale
    )
    fine = jnp.isfinite(gradient).all()
    w, scale = jnp.where(fine, w - 0.01 * gradient, w), jnp.where(fine, scale, scale / 2)
    return w, scale, {"gradient_norm": jnp.linalg.norm(gradient)}


def main():
    w, scale = jnp.ones(2), jnp.float32(65536)
    for _ in range(20):
        w, scale, metrics = step(w, scale, jnp.ones((4, 2), "float16"))
    return w, metrics
