"""A program that has run once, and is then recorded, gets the same answer or says what it lacks."""

import jax
import jax.numpy as jnp
import pytest
from diagnosing import recorded

LOSSES = {
    "sqrt": lambda x: jnp.sqrt(x * x).sum(),
    "lax": lambda x: jax.lax.sqrt(x * x).sum(),
    "norm": lambda x: jnp.linalg.norm(x),
    "std": lambda x: x.std(),
    "arccos": lambda x: jnp.arccos(x + 1).sum() * 0,
    "power": lambda x: ((x * x) ** 0.5).sum(),
    "arctan2": lambda x: jnp.arctan2(x, x).sum(),
    "unselected exp": lambda x: jnp.where(x > 1, jnp.exp(x + 200), 0).sum(),
    "unselected division": lambda x: jnp.where(x > 1, (x + 1) / x, 0).sum(),
    "eigh": lambda x: jnp.linalg.eigh(jnp.eye(3) + jnp.diag(x))[1].sum(),
}


def answer(gradient):
    findings = recorded(lambda: gradient(jnp.zeros(3))).diagnose()
    [finding] = [x for x in findings if x.kind == "nonfinite"]
    return finding.phase, finding.location, finding.message, finding.remedy


@pytest.mark.parametrize("wrap", [jax.jit, lambda f: f], ids=["jit", "eager"])
@pytest.mark.parametrize("loss", LOSSES.values(), ids=LOSSES)
def test_a_nan_in_a_gradient(loss, wrap):
    def define():
        return wrap(jax.grad(lambda x: loss(x)))

    jax.clear_caches()
    expected = answer(define())
    assert expected[0] == "backward"
    jax.clear_caches()
    (gradient := define())(jnp.zeros(3))
    assert answer(gradient) == expected
    assert answer(define()) == expected


@pytest.mark.parametrize(
    ("compose", "what"),
    [
        (lambda f: jax.jit(jax.grad(f)), "the derivative rules and unused parameters of"),
        (lambda f: jax.grad(jax.jit(f)), "the derivative rules of"),
    ],
    ids=["jit of grad", "grad of jit"],
)
def test_a_wrong_rule_that_cannot_be_seen_is_counted(compose, what):
    @jax.custom_jvp
    def square(x):
        return x * x

    square.defjvps(lambda tangent, _, x: x * tangent)
    gradient = compose(lambda x: square(x).sum())
    gradient(jnp.array([2.0, 3.0]))
    warm = recorded(lambda: gradient(jnp.array([2.0, 3.0])))
    assert not warm.diagnose() and warm.unchecked == {what: 1}

    jax.clear_caches()
    cold = recorded(lambda: gradient(jnp.array([2.0, 3.0])))
    assert [x.kind for x in cold.diagnose()] == ["wrong-gradient"] and not cold.unchecked


def scanned(f):
    def body(total, x):
        return total + f(x), None

    return lambda x: jax.lax.scan(body, 0.0, x)[0]


HOLDERS = {
    "checkpoint": jax.checkpoint,
    "scan": scanned,
    "cond": lambda f: lambda x: jax.lax.cond(x[0] > 0, f, f, x),
}


@pytest.mark.parametrize("compose", [jax.jit, lambda f: f], ids=["jit", "eager"])
@pytest.mark.parametrize("holder", HOLDERS.values(), ids=HOLDERS)
def test_a_rule_in_a_cached_body_of_a_new_function_is_counted(holder, compose):
    @jax.custom_jvp
    def square(x):
        return x * x

    square.defjvps(lambda tangent, _, x: x * tangent)
    held = holder(lambda x: square(jax.nn.relu(x)).sum())

    def run():
        compose(jax.grad(lambda x: held(x)))(jnp.array([2.0, 3.0]))

    cold, warm = recorded(run), recorded(run)
    assert [x.kind for x in cold.diagnose()] == ["wrong-gradient"] and not cold.unchecked
    assert not warm.diagnose() and warm.unchecked == {"the derivative rules of": 1}


def test_a_rule_that_only_data_passes_through_is_not_counted():
    double = jax.custom_jvp(lambda x: 2 * x)
    double.defjvps(lambda tangent, *_: 2 * tangent)
    loss = jax.checkpoint(lambda w, x: (w * double(x)).sum())
    recording = recorded(lambda: jax.jit(jax.grad(loss))(jnp.ones(2), jnp.ones(2)))
    assert not recording.diagnose() and not recording.unchecked
