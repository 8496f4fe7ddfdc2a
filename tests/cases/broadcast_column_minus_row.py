"""Predictions of shape (n, 1) minus prices of shape (n,) make an n by n loss."""

import flax.linen as nn
import jax
import jax.numpy as jnp

EXPECT = {"kind": "broadcast", "mentions": [["broadcast", "shape"], ["64"]]}
valuer = nn.Dense(1)


def cost(weights, flats, rent):
    return jnp.mean((valuer.apply(weights, flats) - rent) ** 2)  # <- here


@jax.jit
def descend(weights, flats, rent):
    value, slope = jax.value_and_grad(cost)(weights, flats, rent)
    return jax.tree.map(lambda w, g: w - 0.1 * g, weights, slope), value


def main():
    flats = jax.random.normal(jax.random.key(0), (64, 3))
    rent = flats @ jnp.array([2.0, -1.0, 0.5]) + 4.0
    weights = valuer.init(jax.random.key(1), flats)
    for _ in range(100):
        weights, value = descend(weights, flats, rent)
    return value, weights
