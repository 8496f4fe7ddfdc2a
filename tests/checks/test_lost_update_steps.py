"""A gradient's step that is lost where it is computed: under jit, in a scan or outside both."""

import timeit

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from diagnosing import assert_silent, found
from flax import struct

KIND = "lost-update"
ADAM = optax.adam(0.1)
BATCHES = np.random.default_rng(0).normal(size=(5, 8, 3)).astype("float32")
both_ways = pytest.mark.parametrize("way", [lambda f: f, jax.jit], ids=["eager", "jit"])


def start():
    return {"w": jnp.zeros(3), "b": jnp.zeros(())}


def loss(params, x):
    return jnp.mean((x @ params["w"] + params["b"] - 1) ** 2)


def descended(params, x):
    return jax.tree.map(lambda p, g: p - 0.1 * g, params, jax.grad(loss)(params, x))


def train(step, state):
    for x in BATCHES:
        state = step(state, x)
    return state


@both_ways
def test_a_tree_map_whose_result_is_not_the_one_returned(way):
    @way
    def step(params, x):
        gradient = jax.grad(loss)(params, x)
        _new = jax.tree.map(lambda p, g: p - 0.1 * g, params, gradient)  # <- here
        return params

    found(lambda: train(step, start()), KIND)


@both_ways
def test_plain_arithmetic_in_a_comprehension(way):
    @way
    def step(params, x):
        gradient = jax.grad(loss)(params, x)
        _new = {name: params[name] - 0.1 * gradient[name] for name in params}  # <- here
        return params

    found(lambda: train(step, start()), KIND)


@both_ways
def test_a_helper_that_is_called_as_if_it_worked_in_place(way):
    @way
    def step(params, x):
        descended(params, x)  # <- here
        return params

    found(lambda: train(step, start()), KIND)


def test_a_replace_whose_result_is_dropped():
    @struct.dataclass
    class State:
        params: dict

    @jax.jit
    def step(state, x):
        new = descended(state.params, x)  # <- here
        state.replace(params=new)
        return state

    found(lambda: train(step, State(start())), KIND, "`state.params`")


def test_moments_that_a_scan_does_not_carry_and_the_remedy():
    def forgetful(params, moments):
        def step(params, x):
            updates, _ = ADAM.update(jax.grad(loss)(params, x), moments)  # <- here
            return optax.apply_updates(params, updates), None

        return jax.lax.scan(step, params, BATCHES)[0]

    def mended(params, moments):
        def step(state, x):
            updates, moments = ADAM.update(jax.grad(loss)(state[0], x), state[1])
            return (optax.apply_updates(state[0], updates), moments), None

        return jax.lax.scan(step, (params, moments), BATCHES)[0][0]

    found(lambda: jax.jit(forgetful)(start(), ADAM.init(start())), KIND, "does not carry")
    assert_silent(lambda: jax.jit(mended)(start(), ADAM.init(start())))


def test_moments_that_a_loop_outside_jit_drops():
    def main():
        params, gradient_of = start(), jax.jit(jax.grad(loss))
        moments = ADAM.init(params)
        for x in BATCHES:
            updates, _ = ADAM.update(gradient_of(params, x), moments)  # <- here
            params = optax.apply_updates(params, updates)

    found(main, KIND, "ADAM.update")


def test_a_state_that_goes_under_a_key_that_nothing_reads():
    @jax.jit
    def step(params, moments, x):
        updates, moments = ADAM.update(jax.grad(loss)(params, x), moments)
        return optax.apply_updates(params, updates), moments

    def main():
        run = {"params": start(), "adam": ADAM.init(start())}
        for x in BATCHES:
            run["params"], run["adam_state"] = step(run["params"], run["adam"], x)  # <- here

    found(main, KIND, "`moments")


@both_ways
def test_one_step_for_each_task_gets_no_alarm(way):
    def adapt(params, x):
        updates, moments = ADAM.update(jax.grad(loss)(params, x), ADAM.init(params))
        return optax.apply_updates(params, updates), moments

    @way
    def score(params, x):
        adapted, _ = adapt(params, x)
        return loss(adapted, x) + loss(descended(params, x), x)

    params = start()
    assert_silent(lambda: [score(params, x) for x in BATCHES])


def test_trainings_that_return_only_their_curve_get_no_alarm():
    def step(params, x):
        return jax.tree.map(jnp.subtract, params, jax.grad(loss)(params, x)), loss(params, x)

    @jax.jit
    def curve(params, scale):
        _, values = jax.lax.scan(step, params, BATCHES * scale)
        return values

    params = start()
    assert_silent(lambda: [curve(params, x) for x in (0.1, 0.2, 0.3)])


def test_training_outside_jit_with_a_line_search_gets_no_alarm():
    def main():
        params = start()
        for x in BATCHES:
            gradient = jax.grad(loss)(params, x)
            for rate in (8.0, 4.0, 2.0, 0.1):
                trial = jax.tree.map(lambda p, g, rate=rate: p - rate * g, params, gradient)
                if loss(trial, x) < loss(params, x):
                    break
            params = trial

    assert_silent(main)


def test_a_residual_that_is_read_only_after_training_gets_no_alarm():
    def main():
        params, x, y = start(), jnp.asarray(BATCHES[0]), jnp.ones(8)
        for _ in range(5):
            params = descended(params, x)
            residual = y - x @ params["w"]
        return residual

    assert_silent(main)


def test_the_residual_of_a_differential_equation_gets_no_alarm():
    def main():
        times, rate = jnp.linspace(0, 1, 9), jnp.float32(0.5)
        force = jnp.cos(times)
        for _ in range(5):
            residual = force - jax.vmap(jax.grad(lambda t, rate=rate: jnp.sin(rate * t)))(times)
            rate += 0.1
        return residual

    assert_silent(main)


def test_fresh_moments_for_each_task_get_no_alarm():
    def score(params, moments, x):
        updates, _ = ADAM.update(jax.grad(loss)(params, x), moments)
        return loss(optax.apply_updates(params, updates), x)

    state, jitted = (start(), ADAM.init(start())), jax.jit(score)
    assert_silent(lambda: [jitted(*state, x) for x in BATCHES])
    assert_silent(lambda: jax.jit(lambda *s: jax.lax.map(lambda x: score(*s, x), BATCHES))(*state))


def test_results_that_are_stored_in_rows_get_no_alarm():
    step = jax.jit(lambda params, x: (descended(params, x), loss(params, x)))

    def main():
        params, rows = start(), []
        for x in BATCHES:
            rows.append(row := {})
            row["adapted"], row["loss"] = step(params, x)

    assert_silent(main)


def test_timing_a_step_outside_jit_gets_no_alarm():
    def main():
        params, x = start(), jnp.asarray(BATCHES[0])
        timeit.timeit(lambda: descended(params, x), number=4)
        for _ in range(4):
            descended(params, x)

    assert_silent(main)
