"""A state that is lost in the Python around a step, beside trials that only look so."""

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from diagnosing import found, recorded
from flax import linen as nn
from flax.training.train_state import TrainState

NET = nn.Dense(1)
DATA = np.random.default_rng(0).normal(size=(4, 5, 8, 3)).astype("float32")
"""Four epochs of five batches."""


def start(rate=0.1):
    params = NET.init(jax.random.key(0), DATA[0, 0])
    return TrainState.create(apply_fn=NET.apply, params=params, tx=optax.adam(rate))


def loss(params, x):
    return jnp.mean((NET.apply(params, x) - 1) ** 2)


@jax.jit
def step(state, x):
    value, gradient = jax.value_and_grad(loss)(state.params, x)
    return state.apply_gradients(grads=gradient), value


def epoch(state, batches):
    values = []
    for x in batches:
        state, value = step(state, x)
        values.append(value)
    return state, np.mean(values)


def assert_no_lost_update(main):
    assert not [str(x) for x in recorded(main).diagnose() if x.kind == "lost-update"]


def test_a_helper_returns_the_state_to_a_loop_that_drops_it():
    def one(state, x):
        new, value = step(state, x)
        return {"loss": value}, new

    def main():
        state = start()
        for x in DATA[0]:
            metrics, new_state = one(state, x)  # <- here
        return metrics, new_state

    assert found(main, "lost-update", "`state`", "5 calls").cause == "not-passed-on"


def test_a_method_that_does_not_store_the_state():
    class Trainer:
        def __init__(self):
            self.state = start()

        def train(self, x):
            state, value = step(self.state, x)  # <- here
            return value, int(state.step)

    def main():
        trainer = Trainer()
        return [trainer.train(x) for x in DATA[0]]

    found(main, "lost-update", "`state`", is_note=True)


def test_a_state_of_numpy_arrays():
    def main():
        state = jax.device_get(start())
        for x in DATA[0]:
            new_state, value = step(state, x)  # <- here
        return new_state, value

    found(main, "lost-update", "`state")


def test_epochs_that_each_start_from_the_first_state():
    def main():
        state = start()
        for batches in DATA:
            new_state, value = epoch(state, batches)  # <- here
        return state, new_state, value

    finding = found(main, "lost-update", "Steps 0, 5 and 10", "`epoch` returns")
    assert (finding.cause, finding.step) == ("restarted", 5)


def test_an_epoch_that_does_not_return_its_state_and_the_remedy():
    gradient_of = jax.jit(lambda state, x: jax.grad(loss)(state.params, x))
    update = jax.jit(lambda state, gradient: state.apply_gradients(grads=gradient))

    def forgetful(state, batches):
        for x in batches:
            gradient = gradient_of(state, x)
            state = update(state, gradient)  # <- here

    def mended(state, batches):
        for x in batches:
            gradient = gradient_of(state, x)
            state = update(state, gradient)
        return state

    def main():
        state = start()
        for batches in DATA:
            forgetful(state, batches)

    def mended_main():
        state = start()
        for batches in DATA:
            state = mended(state, batches)

    finding = found(main, "lost-update", "its own `state`", is_note=True)
    assert "Return `state`" in finding.remedy
    assert_no_lost_update(mended_main)


def test_an_equinox_epoch_over_the_same_batches_whose_result_is_dropped():
    @eqx.filter_jit
    def descend(model, x):
        gradient = eqx.filter_grad(lambda m: jnp.mean(jax.vmap(m)(x) ** 2))(model)
        return eqx.apply_updates(model, jax.tree.map(lambda g: -0.1 * g, gradient))

    def train(model):
        for x in DATA[0]:
            model = descend(model, x)
        return model

    def main():
        model = eqx.nn.MLP(3, 2, 4, 1, key=jax.random.key(0))
        for _ in range(3):
            train(model)  # <- here
        return model

    found(main, "lost-update", "`model")


def timed_on_slices():
    state = start()
    table = jnp.asarray(DATA)
    for _ in range(5):
        step(state, table[0, 0])


def timed_on_real_batches():
    state = start()
    for x in DATA[0]:
        jax.block_until_ready(step(state, x))


def timed_by_a_wait_for_the_loss():
    state = start()
    for x in DATA[0]:
        _new, value = step(state, x)
        value.block_until_ready()


def timed_by_a_wait_at_the_end():
    state = start()
    for x in DATA[0]:
        results = step(state, x)
    jax.block_until_ready(results)
    return state


def compiled_for_each_length():
    state = start()
    for length in (2, 4, 8):
        step(state, DATA[0, 0, :length])


def looking_ahead_from_one_position():
    move = jax.jit(lambda position, action: (position + action, jnp.sum(position * action)))
    position = jnp.ones(3)

    def reward_of(action):
        _next_position, reward = move(position, action)
        return reward

    return max(reward_of(x) for x in DATA[0, 0])


def a_total_that_starts_from_zero():
    add = jax.jit(lambda mean, total, x: (0.9 * mean + x.mean(), total + x.sum()))
    mean = jnp.float32(0)
    for x in DATA[0]:
        mean, _total = add(mean, 0.0, x)


def collected():
    state, results = start(), []
    for x in DATA[0]:
        results.append(step(state, x))


def evaluated_with_the_step():
    def evaluate(state, x):
        return step(state, x)[1]

    state = start()
    return [evaluate(state, x) for x in DATA[0]]


def tasks_that_want_only_the_loss():
    state, values = start(), []
    for batches in DATA:
        _, value = epoch(state, batches)
        values.append(value)
    return state


def tasks_that_use_what_they_trained():
    state = start()
    for batches in DATA:
        adapted, _ = epoch(state, batches)
        loss(adapted.params, batches[0])
    return state


def single_steps_whose_parameters_are_used():
    state = start()
    for x in DATA[0]:
        adapted, _ = step(state, x)
        loss(adapted.params, x)


def results_of_which_only_the_loss_is_picked():
    state, values = start(), []
    for x in DATA[0]:
        results = step(state, x)
        values.append(results[1])


def residual_of_one_batch_among_the_metrics():
    @jax.jit
    def fit(w, x):
        gradient = jax.grad(lambda w: jnp.sum((x @ w) ** 2))(w)
        return w - 1e-3 * gradient, {"residual": x - x @ w, "size": gradient.sum()}

    w, x = jnp.eye(3), DATA[0, 0]
    for _ in range(4):
        w, metrics = fit(w, x)
        float(metrics["size"])


def trials_that_go_back_on_purpose():
    def trial(first, batches):
        state = first
        for x in batches:
            state, _ = step(state, x)

    first = start()
    for batches in DATA:
        trial(first, batches)


def sweep_of_rates():
    descend = jax.jit(lambda w, rate, x: w - rate * jax.grad(lambda w: jnp.sum(x @ w) ** 2)(w))

    def trial(w, rate, batches):
        for x in batches:
            w = descend(w, rate, x)

    w = jnp.ones(3)
    for n, batches in enumerate(DATA):
        trial(w, 1e-3 * n, batches)


def timed_epochs():
    state = start()
    for _ in range(4):
        epoch(state, DATA[0])


def trials_that_keep_their_states():
    states = []

    def trial(state, batches):
        for x in batches:
            state, _ = step(state, x)
            states.append(state)

    first = start()
    for batches in DATA:
        trial(first, batches)


def proposals_that_are_all_refused():
    state = start()
    for x in DATA[0]:
        proposal, value = step(state, x)
        if value < 0:
            state = proposal


@pytest.mark.parametrize(
    "main",
    [
        timed_on_slices,
        timed_on_real_batches,
        timed_by_a_wait_for_the_loss,
        timed_by_a_wait_at_the_end,
        compiled_for_each_length,
        looking_ahead_from_one_position,
        a_total_that_starts_from_zero,
        collected,
        evaluated_with_the_step,
        tasks_that_want_only_the_loss,
        tasks_that_use_what_they_trained,
        single_steps_whose_parameters_are_used,
        results_of_which_only_the_loss_is_picked,
        residual_of_one_batch_among_the_metrics,
        trials_that_go_back_on_purpose,
        sweep_of_rates,
        timed_epochs,
        trials_that_keep_their_states,
        proposals_that_are_all_refused,
    ],
)
def test_one_start_for_many_calls_need_not_be_a_fault(main):
    assert_no_lost_update(main)
