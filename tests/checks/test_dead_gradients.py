"""Parameters whose gradient is zero at their values, and others that only stand still a while."""

from functools import partial

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from diagnosing import assert_right, marked_line, recorded
from flax import nnx

KIND = "zero-gradient"
BATCHES = np.random.default_rng(0).normal(size=(8, 6, 4)).astype("float32")
ADAMW = optax.adamw(0.01)


class Net(nnx.Module):
    def __init__(self, activation=nnx.relu, **options):
        self.up, self.activation = nnx.Linear(4, 5, rngs=nnx.Rngs(0), **options), activation
        self.down = nnx.Linear(5, 1, rngs=nnx.Rngs(1), **options)

    def __call__(self, x):
        hidden = self.activation(self.up(x))  # <- here
        return self.down(hidden)[:, 0]


def train(model, optimizer=ADAMW, batches=BATCHES):
    @nnx.jit(donate_argnums=(0, 1))
    def step(model, optimizer, x):
        optimizer.update(model, nnx.grad(lambda m: ((m(x) - x.sum(-1) - 1) ** 2).mean())(model))

    optimizer = nnx.Optimizer(model, optimizer, wrt=nnx.Param)
    for x in batches:
        step(model, optimizer, x)


def fit(loss, params, optimizer=ADAMW):
    @jax.jit
    def step(params, moments, x):
        updates, moments = optimizer.update(jax.grad(loss)(params, x), moments, params)
        return optax.apply_updates(params, updates), moments

    moments = optimizer.init(params)
    for x in BATCHES:
        params, moments = step(params, moments, x)


def vanished(main):
    recording = recorded(main)
    found = [x for x in recording.diagnose() if x.kind in (KIND, "internal-error")]
    assert "the first gradients in" not in recording.unchecked
    return found


def weights(*shape):
    return np.random.default_rng(1).normal(size=shape).astype("float32")


@pytest.mark.parametrize("optimizer", [ADAMW, optax.sgd(0.1)], ids=["decayed", "plain"])
def test_relus_that_are_all_dead(optimizer):
    found = vanished(lambda: train(Net(bias_init=nnx.initializers.constant(-50)), optimizer))
    mentions = ["model.up.kernel", "`relu` is flat", "steps 3 and 7"]
    finding = assert_right(found, KIND, marked_line(Net), mentions, "backward")
    assert (finding.cause, finding.step, len(found)) == ("vanished", 7, 1)


def test_two_layers_that_start_at_zero():
    [finding] = vanished(lambda: train(Net(kernel_init=nnx.initializers.zeros)))
    assert (finding.severity, finding.module) == ("warning", "model.down")
    assert "multiplied by `model.down.kernel`" in finding.message and "random" in finding.remedy


def test_a_softmax_over_one_element():
    def loss(w, x):
        chance = jax.nn.softmax(x @ w)  # <- here
        return ((chance - 0.5) ** 2).mean()

    assert_right(vanished(lambda: fit(loss, weights(4, 1))), KIND, marked_line(loss), ["softmax"])


def two_layers(params, x):
    return ((jnp.tanh(x @ params["up"]) @ params["down"] - 1) ** 2).mean()  # <- here


def zeros(*leading):
    return {"up": jnp.zeros((*leading, 4, 5)), "down": jnp.zeros((*leading, 5))}


def updated_outside_jit():
    params, gradient = zeros(), jax.jit(jax.grad(two_layers))
    for x in BATCHES:
        params = jax.tree.map(lambda p, g: p - 0.1 * g, params, gradient(params, x))


def under_pmap():
    @partial(jax.pmap, axis_name="d")
    def step(params, x):
        gradient = jax.lax.pmean(jax.grad(two_layers)(params, x), "d")
        return jax.tree.map(lambda p, g: p - 0.1 * g, params, gradient)

    params = zeros(2)
    for x in BATCHES:
        params = step(params, x.reshape(2, 3, 4))


not_read = pytest.mark.skipif(jax.__version_info__ < (0, 8), reason="pmap is no jit")


@pytest.mark.parametrize("main", [updated_outside_jit, pytest.param(under_pmap, marks=not_read)])
def test_other_ways_to_step(main):
    assert_right(vanished(main), KIND, marked_line(two_layers), ["multiplied by", "zeros"])


def test_one_dead_branch_of_two_is_a_note():
    def loss(params, x):
        return ((x @ params["live"] + jax.nn.relu(x @ params["dead"] - 99) - 1) ** 2).mean()

    [finding] = vanished(lambda: fit(loss, {"live": weights(4, 2), "dead": weights(4, 2)}))
    assert (finding.severity, finding.subject) == ("note", "params['dead']")


LATE = optax.linear_schedule(0.0, 0.01, 2, transition_begin=4)
FROZEN = optax.multi_transform({0: optax.set_to_zero(), 1: ADAMW}, {"up": 0, "down": 1})
HEALTHY = {
    "plain": lambda: train(Net()),
    "accumulated": lambda: train(Net(), optax.MultiSteps(ADAMW, 6).gradient_transformation()),
    "a batch of zeros": lambda: train(Net(), batches=0 * BATCHES),
    "a last layer at zero, and a late rate": lambda: fit(
        two_layers, zeros() | {"up": weights(4, 5)}, optax.adam(LATE)
    ),
    "frozen": lambda: fit(two_layers, {"up": weights(4, 5), "down": weights(5)}, FROZEN),
    "a satisfied hinge": lambda: fit(lambda w, x: jax.nn.relu(-99 - x @ w).mean(), weights(4, 1)),
    "a term that is off": lambda: fit(
        lambda p, x: (x @ p[0]).var() + 0.0 * (x @ p[1]).var(), [weights(4, 2)] * 2
    ),
}


@pytest.mark.parametrize("main", HEALTHY.values(), ids=HEALTHY)
def test_parameters_that_stand_still_for_a_reason(main):
    assert not vanished(main)
