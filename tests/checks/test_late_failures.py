"""A call that the host does not wait for, as on a GPU, gives arrays that raise when read."""

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from diagnosing import alarms, found, recorded
from faults import FROM_XLA

SQUARE = np.eye(1024, dtype="float32")


@jax.jit
def late(x, square):
    """The same numbers, after a while. The CPU then queues the calls that need them."""
    return x * jnp.linalg.matrix_power(square, 2**6)[0, 0]


def behind(x):
    return late(x, SQUARE)


@jax.jit
def guarded(x):
    return eqx.error_if(x, jnp.isnan(x), "not a number")


@pytest.fixture(autouse=True)
def _no_failed_effect_outlives_its_test():
    yield
    jax._src.dispatch.runtime_tokens.clear()


def test_a_callback_of_the_wrong_shape():
    @jax.jit
    def energy(x):
        return jax.pure_callback(lambda x: np.ones(10, "float32"), x, x).sum()  # <- here

    def main():
        energy.lower(x := jnp.ones(8)).compile()
        float(energy(behind(x)))

    found(main, "callback", "10", raises=FROM_XLA)


def test_a_nan_outside_jit_ranks_above_the_check_that_it_trips():
    def main():
        jnp.sin(guarded(jnp.ones(())))  # So that no compile outlasts the delay.
        rate = jnp.log(-jnp.ones(()))  # <- here
        float(jnp.sin(guarded(behind(rate))))

    found(main, "nonfinite", "negative", raises=FROM_XLA)


def test_a_gradient_outside_jit_has_the_findings_that_it_has_when_it_raises_at_once():
    def findings(delay):
        gradient = jax.grad(lambda x: jnp.sin(guarded(delay(jnp.log(x)))))
        recording = recorded(lambda: [float(gradient(x)) for x in (1.0, -1.0)], FROM_XLA)
        return [(x.kind, x.location.line) for x in alarms(recording.diagnose())]

    assert findings(behind) == findings(lambda x: x) != []


@pytest.mark.parametrize("steps", [12, 400])
def test_a_donated_run_that_goes_on_after_a_failed_check(steps):
    optimizer = optax.adam(1e-2)

    def step(state, x):
        w, moments = state
        x = eqx.error_if(x, x.max() > 100, "the batch is not scaled")
        value, gradient = jax.value_and_grad(lambda w: ((x @ w - 1) ** 2).mean())(w)
        updates, moments = optimizer.update(gradient, moments)
        return (w + updates, moments), value

    def main():
        jitted, state = jax.jit(step, donate_argnums=0), (jnp.zeros(4), optimizer.init(jnp.ones(4)))
        behind(np.ones((8, 4), "float32"))
        for number in range(steps):
            x = np.random.default_rng(number).standard_normal((8, 4), "float32")
            state, value = jitted(state, behind(x * 1e3) if number == steps - 8 else x)
        float(value)

    recording = recorded(main, FROM_XLA)
    [finding] = alarms(recording.diagnose())
    assert finding.kind == "runtime-check" and "not scaled" in finding.location.text
    assert 0 < recording.history("step").layers()[-1].step < steps - 8
