"""A column and a row that make a table by accident, beside tables that are meant."""

import equinox as eqx
import jax
import jax.numpy as jnp
import optax
import pytest
from diagnosing import assert_silent, found
from flax import nnx

X = jnp.linspace(-1.0, 1.0, 48).reshape(16, 3)
Y = jnp.linspace(0.0, 1.0, 16)
W = jnp.ones((3, 1))


def test_a_squared_error_is_found_and_its_remedy_mends_it():
    def loss(w, x, y):
        return jnp.mean((x @ w - y) ** 2)  # <- here

    finding = found(lambda: jax.jit(jax.grad(loss))(W, X, Y), "broadcast", "(16, 1)", "256")
    assert ".reshape((16,))" in finding.remedy
    assert finding.trace.graph.nodes[finding.node].op == "sub"

    def mended(w, x, y):
        return jnp.mean(((x @ w).reshape((16,)) - y) ** 2)

    assert_silent(lambda: jax.jit(jax.grad(mended))(W, X, Y))


def test_it_is_found_outside_jit():
    def main():
        return jnp.abs(X @ W - Y).sum()  # <- here

    found(main, "broadcast", "(16, 16)")


def test_an_accuracy_that_compares_every_pair():
    @jax.jit
    def accuracy(logits, labels):
        return jnp.mean((logits > 0) == labels)  # <- here

    found(lambda: accuracy(X @ W, Y > 0.5), "broadcast")


def test_a_library_call_that_makes_the_table_is_blamed_on_the_users_line():
    model = nnx.Linear(3, 1, rngs=nnx.Rngs(0))

    @nnx.jit
    def gradient(model, x, y):
        def loss(model):
            return optax.sigmoid_binary_cross_entropy(model(x), y).mean()  # <- here

        return nnx.grad(loss)(model)

    found(lambda: gradient(model, X, Y), "broadcast")


def test_a_mapped_equinox_model_with_one_output():
    model = eqx.nn.MLP(3, 1, 8, 1, key=jax.random.key(0))

    @eqx.filter_jit
    @eqx.filter_grad
    def gradient(model, x, y):
        return jnp.mean(jnp.square(y - jax.vmap(model)(x)))  # <- here

    found(lambda: gradient(model, X, Y), "broadcast")


@pytest.mark.parametrize("wrap", [jax.jit, lambda x: x])
def test_an_ensemble_whose_members_share_the_labels(wrap):
    def loss(w):
        return jnp.mean((X @ w - Y) ** 2)  # <- here

    finding = found(lambda: wrap(jax.vmap(jax.grad(loss)))(jnp.stack([W, W, W])), "broadcast")
    assert finding.title.startswith(f"Shapes ({len(Y)}, 1) and ({len(Y)},) broadcast to ({len(Y)},")


def test_a_log_density_of_a_column_of_means():
    @jax.jit
    def likelihood(w, x, y):
        return jax.scipy.stats.norm.logpdf(y, x @ w, 1.0).sum()  # <- here

    found(lambda: likelihood(W, X, Y), "broadcast")


def test_a_reduction_that_keeps_its_axis_inside_a_scan():
    def body(total, x):
        return total + jnp.sum(x.sum(1, keepdims=True) * Y), None  # <- here

    found(lambda: jax.jit(lambda xs: jax.lax.scan(body, 0.0, xs))(jnp.stack([X, X])), "broadcast")


MEANT = {
    "pairwise differences": lambda a, b: jnp.abs(a[:, None] - b).mean(),
    "an expanded axis": lambda a, b: (jnp.expand_dims(a, 1) * b).sum(),
    "an outer product": lambda a, b: jnp.outer(a, b).sum(),
    "nested vmaps": lambda a, b: jax.vmap(lambda x: jax.vmap(lambda y: x - y)(b))(a).sum(),
    "one vmap": lambda a, b: jax.vmap(lambda x: ((x - b) ** 2).sum())(a).sum(),
    "two vmaps of a scalar": lambda a, b: jax.vmap(jax.vmap(lambda x: ((x - b) ** 2).sum()))(
        jnp.stack([a, a])
    ).sum(),
    "a vmap of pairs": lambda a, b: jax.vmap(lambda x: (x[:, None] - b).sum())(jnp.stack([a, a])),
    "a kernel matrix": lambda a, b: jnp.exp(-((a.reshape(-1, 1) - b) ** 2)) @ b,
    "a nearest neighbour": lambda a, b: jnp.abs(X @ W - b).min(1).mean(),
    "a mixture": lambda a, b: jnp.log(jnp.exp(-((X @ W - b) ** 2)).sum(1)).mean(),
    "squared distances": lambda a, b: (
        (X**2).sum(1, keepdims=True) + (X**2).sum(1) - 2 * X @ X.T
    ).mean(),
    "a table that is returned": lambda a, b: X @ W - b,
    "equal shapes": lambda a, b: ((X @ W - b[:, None]) ** 2).mean(),
}


@pytest.mark.parametrize("name", MEANT)
def test_a_table_that_is_meant_gets_no_alarm(name):
    assert_silent(lambda: jax.jit(MEANT[name])(Y + 1, Y))
