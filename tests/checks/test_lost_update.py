"""New arrays and states that are thrown away, beside programs that only look so."""

import equinox as eqx
import jax
import jax.numpy as jnp
import optax
import pytest
from diagnosing import assert_silent, found
from flax import nnx

BATCHES = [jnp.full((4, 3), n / 4) for n in range(1, 6)]
ADAM = optax.adam(0.1)


def loss(w, x):
    return jnp.mean((x @ w - 1) ** 2)


@jax.jit
def descend(w, x):
    value, slope = jax.value_and_grad(loss)(w, x)
    return w - 0.1 * slope, value


@jax.jit
def adam_step(w, moments, x):
    updates, moments = ADAM.update(jax.grad(loss)(w, x), moments)
    return optax.apply_updates(w, updates), moments


def test_an_update_under_jit_that_is_dropped_and_its_remedy():
    @jax.jit
    def pin(grid):
        grid.at[0].set(1.0)  # <- here
        return grid * 2

    finding = found(lambda: pin(jnp.zeros(4)), "lost-update", "in place", replay=False)
    assert "`grid = grid.at[0].set(1.0)`" in finding.remedy

    @jax.jit
    def mended(grid):
        grid = grid.at[0].set(1.0)
        return grid * 2

    assert_silent(lambda: mended(jnp.zeros(4)))


def test_an_update_that_shares_its_line_with_other_statements():
    # fmt: off
    def dropped(x):
        y = x * 2; y.at[0].set(1.0); return y  # noqa: E702 # <- here

    def kept(x):
        y = x.at[0].set(1.0); return y * 2  # noqa: E702
    # fmt: on

    found(lambda: jax.jit(dropped)(jnp.zeros(4)), "lost-update", "in place", replay=False)
    assert_silent(lambda: jax.jit(kept)(jnp.zeros(4)))


def test_an_update_that_is_assigned_and_never_read():
    def main():
        counts = jnp.zeros(4)
        bumped = counts.at[jnp.array([1, 2])].add(1)  # <- here  # noqa: F841
        return counts

    found(main, "lost-update", "`bumped`")


def test_an_update_that_each_pass_overwrites():
    def main():
        empty = jnp.zeros(4)
        for n in range(4):
            filled = empty.at[n].set(n + 1.0)  # <- here
        return filled

    found(main, "lost-update", "only the last")


def test_a_helper_whose_result_is_dropped_is_blamed_at_its_call():
    def put(table, n):
        return table.at[n].set(1.0)

    def main():
        table = jnp.zeros(4)
        put(table, 2)  # <- here
        return table

    found(main, "lost-update")


def test_parameters_that_never_go_back_into_the_step():
    def main():
        w = jnp.zeros(3)
        for x in BATCHES:
            new_w, value = descend(w, x)  # <- here
        return new_w, value

    assert found(main, "lost-update", "`w`", "5 calls").cause == "not-passed-on"


def test_an_optimisers_state_that_never_goes_back():
    def main():
        w = jnp.zeros(3)
        moments = ADAM.init(w)
        for x in BATCHES:
            w, _ = adam_step(w, moments, x)  # <- here
        return w

    found(main, "lost-update", "`moments")


def test_an_equinox_model_that_the_step_updates_and_does_not_return():
    @eqx.filter_jit
    def step(model, x):
        value, slope = eqx.filter_value_and_grad(lambda m: jnp.mean(jax.vmap(m)(x) ** 2))(model)
        eqx.apply_updates(model, jax.tree.map(lambda g: -0.1 * g, slope))  # <- here
        return model, value

    def main():
        model = eqx.nn.Linear(3, 2, key=jax.random.key(0))
        for x in BATCHES:
            model, _ = step(model, x)

    assert found(main, "lost-update", "does not return").cause == "not-returned"


def test_moments_that_are_dropped_where_another_function_takes_the_gradient():
    slope_of = jax.jit(jax.grad(loss))

    @jax.jit
    def forgetful(w, moments, slope):
        updates, _new_moments = ADAM.update(slope, moments)  # <- here
        return optax.apply_updates(w, updates), moments

    @jax.jit
    def right(w, moments, slope):
        updates, moments = ADAM.update(slope, moments)
        return optax.apply_updates(w, updates), moments

    def train(apply):
        w, moments = jnp.zeros(3), ADAM.init(jnp.zeros(3))
        for x in BATCHES:
            w, moments = apply(w, moments, slope_of(w, x))

    assert found(lambda: train(forgetful), "lost-update", "`moments[0]`").cause == "not-returned"
    assert_silent(lambda: train(right))


@pytest.mark.parametrize(
    "optimizer",
    [
        optax.MultiSteps(ADAM, 2),
        optax.inject_hyperparams(optax.adamw)(optax.constant_schedule(0.1)),
    ],
    ids=["accumulated", "injected"],
)
def test_an_nnx_optimizer_that_updates_a_scalar_in_place(optimizer):
    @nnx.jit
    def step(model, optimizer, x):
        optimizer.update(model, nnx.grad(lambda m: loss(m.scale * m.w[...], x))(model))

    def main():
        model = nnx.Dict(w=nnx.Param(jnp.ones(3)), scale=nnx.Param(jnp.float32(2)))
        state = nnx.Optimizer(model, optimizer, wrt=nnx.Param)
        for x in BATCHES:
            step(model, state, x)

    assert_silent(main)


def test_a_state_that_is_returned_in_another_form_is_not_lost():
    @jax.jit
    def step(w, moments, x):
        updates, _ = ADAM.update(slope := jax.grad(loss)(w, x), moments)
        renewed = jax.tree.map(lambda x: jnp.sin(slope.sum() + x).astype(x.dtype), moments)
        return optax.apply_updates(w, updates), jax.tree.map(abs, renewed)

    def main():
        state = jnp.zeros(3), ADAM.init(jnp.zeros(3))
        for x in BATCHES:
            state = step(*state, x)

    assert_silent(main)


def test_a_function_that_only_measures_the_update_which_another_makes():
    slope_of = jax.jit(jax.grad(loss))

    @jax.jit
    def size_of_update(moments, slope):
        updates, _ = ADAM.update(slope, moments)
        return jnp.linalg.norm(updates)

    def main():
        w, moments = jnp.zeros(3), ADAM.init(jnp.zeros(3))
        for x in BATCHES:
            size_of_update(moments, slope_of(w, x))
            w, moments = adam_step(w, moments, x)

    assert_silent(main)


def test_updates_that_are_kept_get_no_alarm():
    def main():
        base = jnp.zeros(4)
        rows = [base.at[n].set(1.0) for n in range(4)]
        for n in range(4):
            nudged = base.at[n].add(1e-3)
            rows.append(nudged)
        for n in range(4):
            base = base.at[n].set(1.0)
        return rows, jax.grad(lambda x: x[1] * x.at[0].set(0.0).sum())(base)

    assert_silent(main)


def test_timing_an_update_gets_no_alarm():
    def main():
        base = jnp.zeros(4)
        for n in range(4):
            nudged = base.at[n].add(1.0)
        nudged.block_until_ready()

    assert_silent(main)


def test_timing_a_step_or_evaluating_with_it_gets_no_alarm():
    def main():
        w = jnp.zeros(3)
        for _ in range(5):
            descend(w, BATCHES[0])
        for _ in range(5):
            jax.block_until_ready(descend(w, BATCHES[0]))
        values = []
        for x in BATCHES:
            _, value = descend(w, x)
            values.append(value)

    assert_silent(main)


def test_a_step_from_one_start_for_each_task_gets_no_alarm():
    def main():
        start, values = jnp.zeros(3), []
        for x in BATCHES:
            adapted, _ = descend(start, x)
            values.append(loss(adapted, x))

    assert_silent(main)


def test_a_moving_average_of_fixed_weights_gets_no_alarm():
    def main():
        blend = jax.jit(lambda average, w: optax.incremental_update(w, average, 0.1))
        average, w = jnp.zeros(3), jnp.ones(3)
        for _ in range(5):
            average = blend(average, w)

    assert_silent(main)
