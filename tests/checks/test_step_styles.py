"""A fault is found alike, whether a step uses references, checkpoints or a map over examples."""

import functools

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from diagnosing import assert_silent, found, recorded
from flax import linen

from jaxinspect._jax.shims import new_ref

X = np.random.default_rng(0).standard_normal((16, 6)).astype("float32")
Y = X[:, 0]


def read(refs):
    return jax.tree.map(lambda x: x[...], refs)


def write(refs, values):
    for ref, value in zip(*map(jax.tree.leaves, (refs, values)), strict=True):
        ref[...] = value


def squared_error(w, x):
    return jnp.mean((x @ w - Y) ** 2)


@pytest.mark.parametrize("is_captured", [False, True])
def test_one_key_for_every_step_on_references(is_captured):
    weights = new_ref(jnp.zeros(6))

    @jax.jit
    def step(w, key):
        w = weights if is_captured else w
        noise = jax.random.normal(key, X.shape)  # <- here
        w[...] -= 0.01 * jax.grad(squared_error)(w[...], X + noise)

    def train(key_of):
        for number in range(10):
            step(None if is_captured else weights, key_of(number))

    assert found(lambda: train(lambda _: jax.random.key(0)), "key-reuse").count == 9
    assert_silent(lambda: train(jax.random.key))


def test_one_key_for_each_evaluation_of_references_is_meant():
    w = new_ref(jnp.zeros(6))
    move = jax.jit(lambda w: write(w, w[...] + 0.1))
    score = jax.jit(lambda w, key: squared_error(w[...], X + jax.random.normal(key, X.shape)))

    def train():
        for _ in range(5):
            move(w)
            print(score(w, jax.random.key(0)))

    assert_silent(train)


def test_an_optimisers_state_that_is_not_written_back():
    optimizer = optax.adam(0.01)

    def train(is_stored):
        @jax.jit
        def step(w, moments):
            gradient = jax.grad(squared_error)(w[...], X)
            updates, _new = optimizer.update(gradient, read(moments))  # <- here
            w[...] += updates

        @jax.jit
        def storing(w, moments):
            updates, new = optimizer.update(jax.grad(squared_error)(w[...], X), read(moments))
            write((w, moments), (w[...] + updates, new))

        state = jax.tree.map(new_ref, (jnp.zeros(6), optimizer.init(jnp.zeros(6))))
        for _ in range(5):
            (storing if is_stored else step)(*state)

    finding = found(lambda: train(False), "lost-update", "`moments[0]`", "does not store")
    assert "ref[...] = new" in finding.remedy
    assert_silent(lambda: train(True))


def test_updates_that_round_away_in_a_reference():
    @jax.jit
    def step(w):
        gradient = jax.grad(squared_error)(w[...], X)
        w[...] = w[...] - 1e-5 * gradient  # <- here

    def train(dtype):
        w = new_ref(jnp.ones(6, dtype))
        for _ in range(10):
            step(w)

    found(lambda: train("bfloat16"), "precision", "`w`")
    assert_silent(lambda: train("float32"))


class Net(linen.Module):
    @linen.compact
    def __call__(self, x):
        return linen.Dense(1)(linen.LayerNorm()(linen.tanh(linen.Dense(8)(x))))[0]


def error_of(params, x, y):
    return (Net().apply(params, x) - y) ** 2


def of_the_batch(params, x, y):
    return jax.value_and_grad(lambda p: jax.vmap(error_of, (None, 0, 0))(p, x, y).mean())(params)


def of_each_example(params, x, y):
    each = jax.vmap(jax.value_and_grad(error_of), (None, 0, 0))(params, x, y)
    return jax.tree.map(lambda x: x.mean(0), each)


def trained(gradient_of, rate):
    @jax.jit
    def step(params, x, y):
        value, gradient = gradient_of(params, x, y)
        return jax.tree.map(lambda p, g: p - rate * g, params, gradient), value

    def train(params):
        for _ in range(20):
            params, _ = step(params, X, Y)

    start = Net().init(jax.random.key(0), X[0])
    return recorded(lambda: train(start), None)


def test_gradients_of_single_examples_give_the_layers_of_the_batch():
    whole, each = (
        str(trained(x, 0.05).history("step").layers([1])) for x in (of_the_batch, of_each_example)
    )
    assert each == whole and "LayerNorm_0" in each and "?" not in each


def test_a_loss_that_overflows_at_its_third_step_has_diverged():
    recording = trained(of_the_batch, 1e4)
    losses = recording.history("step").results["result[1]"]
    assert np.isfinite(losses).tolist()[:3] == [True, True, False]
    assert recording.diagnose()[0].title == "The loss diverges from step 0"


@pytest.mark.parametrize("gradient_of", [of_the_batch, of_each_example])
def test_a_divergence_comes_first_and_its_lost_digits_are_no_fault(gradient_of):
    first, *rest = trained(gradient_of, 3.0).diagnose()
    assert (first.kind, first.module) == ("divergence", "params['params']['Dense_0']")
    assert {x.kind for x in rest} == {"nonfinite"}


@pytest.mark.parametrize("wrap", [lambda f: f, eqx.filter_checkpoint])
def test_one_key_for_the_dropout_of_every_block(wrap):
    def block(w, x, key):
        return x + eqx.nn.Dropout(0.1)(x @ w, key=key)  # <- here

    def loss(weights, keys):
        x = X
        for w, key in zip(weights, keys, strict=True):
            x = wrap(block)(w, x, key)
        return x.var()

    gradient, weights, key = jax.jit(jax.grad(loss)), [jnp.eye(6)] * 3, jax.random.key(0)
    assert found(lambda: gradient(weights, [key] * 3), "key-reuse").count == 2
    assert_silent(lambda: gradient(weights, [*jax.random.split(key, 3)]))


@pytest.mark.parametrize("width", [100, 400])
@pytest.mark.parametrize(("gives_nan", "bad"), [(True, 150), (False, 190)])
def test_a_late_index_is_checked_however_large_the_model(width, gives_nan, bad):
    def loss(params, tokens):
        x = jnp.take(params["table"], tokens, axis=0) if gives_nan else params["table"][tokens]
        return sum((x[:2] @ w).var() for w in params["layers"]) + x.var()

    @functools.partial(jax.jit, donate_argnums=0)
    def step(params, tokens):
        value, gradient = jax.value_and_grad(loss)(params, tokens)
        return jax.tree.map(lambda w, g: w - 0.01 * g, params, gradient), value

    def train(params):
        for number in range(200):
            params, _ = step(params, np.arange(80) % (51 if number == bad else 50))

    start = {"table": jnp.ones((50, width)), "layers": [jnp.eye(width) for _ in range(40)]}
    first = recorded(lambda: train(start)).diagnose()[0]
    assert (first.kind, first.step) == ("out-of-bounds", bad)
