"""An Equinox cell runs over a long sequence, and each step saves its wide hidden layer."""

import equinox as eqx
import jax
import jax.numpy as jnp

EXPECT = {"kind": "memory", "severity": "note", "mentions": [["400 steps"], ["saves"]]}


def loss(cell, inputs):
    def advance(state, x):
        return jnp.tanh(jax.vmap(cell)(state + x)), None

    state, _ = jax.lax.scan(advance, jnp.zeros((64, 4)), inputs)  # <- here
    return (state**2).mean()


def main():
    cell = eqx.nn.MLP(4, 4, 512, 1, jnp.sin, key=jax.random.key(0))
    return eqx.filter_jit(eqx.filter_grad(loss))(cell, jnp.full((400, 64, 4), 0.1))
