"""Small models in the libraries that people use, each with a loss of (model, x)."""

import diffrax
import equinox as eqx
import flax.linen as nn
import jax
import jax.numpy as jnp
from flax import nnx

from workloads import gpt


class Block(nn.Module):
    @nn.compact
    def __call__(self, x):
        hidden = nn.Dense(16, name="up")(nn.LayerNorm()(x))
        return x + nn.Dense(8, name="down")(nn.gelu(hidden))


class Recurrent(nn.Module):
    @nn.compact
    def __call__(self, x):
        x = nn.Dense(8)(x)
        for _ in range(3):
            x = Block()(x)
        return nn.RNN(nn.GRUCell(8))(x)


def linen():
    x = jax.random.normal(jax.random.key(0), (2, 5, 3))
    return linen_loss, Recurrent().init(jax.random.key(1), x), x


def linen_loss(params, x):
    return jnp.mean(Recurrent().apply(params, x) ** 2)


def equinox():
    x = jax.random.normal(jax.random.key(0), (6, 3))
    return equinox_loss, eqx.nn.MLP(3, 1, 8, 3, key=jax.random.key(1)), x


def equinox_loss(model, x):
    return jnp.mean(jax.vmap(model)(x) ** 2)


def nnx_model():
    rngs = nnx.Rngs(0)
    layers = nnx.Linear(3, 8, rngs=rngs), nnx.Dropout(0.1, rngs=rngs), nnx.Linear(8, 1, rngs=rngs)
    return nnx.Sequential(*layers)


def decay(t, y, rate):
    return -rate * jnp.tanh(y)


def ode_loss(rate, start):
    term = diffrax.ODETerm(decay)
    return diffrax.diffeqsolve(term, diffrax.Heun(), 0, 1, 0.1, start, args=rate).ys.sum()


def cholesky():
    """The negative log likelihood of a Gaussian process."""
    x = jnp.linspace(0.0, 3.0, 6)
    return process_loss, {"length": jnp.array(0.7), "noise": jnp.array(0.3)}, x


def process_loss(params, x):
    distances = (x[:, None] - x) / params["length"]
    factor = jnp.linalg.cholesky(jnp.exp(-(distances**2)) + params["noise"] * jnp.eye(len(x)))
    weights = jax.scipy.linalg.cho_solve((factor, True), jnp.sin(x))
    return jnp.sin(x) @ weights / 2 + jnp.log(jnp.diag(factor)).sum()


def small_gpt():
    return gpt.loss, gpt.init(2), gpt.batch()


ALL = [small_gpt, linen, equinox, cholesky]
