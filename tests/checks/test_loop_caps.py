"""Loops and solvers that give up, beside those that converge or only count."""

import diffrax
import jax
import jax.numpy as jnp
import optax
import optimistix
import pytest
from diagnosing import assert_silent, found
from jax import lax

from jaxinspect.jaxpr.bodies import bodies_of, walk
from jaxinspect.jaxpr.side_effects import strip_effects


def halve_until_small(start, cap):
    def goes_on(carry):
        return (jnp.abs(carry[0]) > 1e-6) & (carry[1] < cap)

    return goes_on, lambda carry: (carry[0] / 2, carry[1] + 1), (start, 0)


@pytest.mark.parametrize("transform", [lambda f: f, jax.jit], ids=["eager", "jit"])
def test_a_loop_that_ends_at_its_cap(transform):
    def solve(start):
        return lax.while_loop(*halve_until_small(start, 7))  # <- here

    finding = found(lambda: transform(solve)(jnp.array(1.0)), "divergence", "7 steps")
    assert finding.cause == "loop-cap"


def test_one_lane_of_a_mapped_loop_that_ends_at_its_cap():
    def solve(start):
        return lax.while_loop(*halve_until_small(start, 25))  # <- here

    found(lambda: jax.jit(jax.vmap(solve))(jnp.array([1.0, 1e9])), "divergence", "25 steps")


@pytest.mark.parametrize("checks", [False, True])
@pytest.mark.parametrize("each", [jax.vmap, lambda f: lambda x: lax.map(f, x)], ids=["vmap", "map"])
def test_one_shard_whose_loop_ends_at_its_cap(mesh, each, checks):
    def solve(start):
        return lax.while_loop(*halve_until_small(start, 25))[0]  # <- here

    specs = {"in_specs": jax.P("i"), "out_specs": jax.P("i"), "check_vma": checks}
    mapped = jax.jit(jax.shard_map(each(solve), mesh=mesh, **specs))
    finding = found(lambda: mapped(jnp.array([1.0, 1.0, 1.0, 1e9])), "divergence", "25 steps")
    assert finding.count == 1
    assert "the loops in" not in assert_silent(lambda: mapped(jnp.ones(4))).unchecked


def test_a_higher_cap_mends_it():
    assert_silent(lambda: lax.while_loop(*halve_until_small(jnp.array(1.0), 50)))


def test_a_loop_that_converges_on_its_last_step_gets_no_alarm():
    assert_silent(lambda: lax.while_loop(*halve_until_small(jnp.array(1.0), 20)))


@pytest.mark.parametrize("least", [1, 3, 30])
@pytest.mark.parametrize("is_negated", [False, True])
def test_a_loop_with_a_least_number_of_steps_is_judged_by_its_error(least, is_negated):
    def solve(start, cap):
        def goes_on(carry):
            error, step = jnp.abs(carry[0]), carry[1]
            if is_negated:
                return ~jnp.logical_or(step >= cap, (step >= least) & (error <= 1e-6))
            return (step < least) | ((step < cap) & (error > 1e-6))

        return lax.while_loop(goes_on, lambda c: (c[0] / 2, c[1] + 1), (start, 0))  # <- here

    assert_silent(lambda: solve(jnp.array(1.0), 50))
    found(lambda: solve(jnp.array(1e9), 35), "divergence", "35 steps")


def test_loops_that_count_or_wait_for_an_escape_or_a_token_get_no_alarm():
    def main():
        lax.fori_loop(0, jnp.array(9), lambda _, x: x * 0.5, 1.0)
        lax.while_loop(
            lambda c: (jnp.abs(c[0]) < 2.0) & (c[1] < 30),
            lambda c: (c[0] ** 2 - 0.5, c[1] + 1),
            (jnp.array(0.0), 0),
        )
        lax.while_loop(
            lambda c: (c[0] != 0) & (c[1] < 8),
            lambda c: (c[0] * 3 % 7, c[1] + 1),
            (jnp.array(1), 0),
        )

    assert_silent(main)


def test_a_diffrax_solve_that_gives_up_without_throwing():
    term = diffrax.ODETerm(lambda t, y, _: -y)

    def main():
        args = term, diffrax.Euler(), 0.0, 1.0, 0.01, jnp.array(1.0)
        return diffrax.diffeqsolve(*args, max_steps=16, throw=False).stats  # <- here

    found(main, "divergence", "16 steps")


def test_an_optimistix_solve_that_gives_up_without_throwing():
    def solve(steps):
        args = lambda y, _: jnp.cos(y), optimistix.FixedPointIteration(1e-5, 1e-5), jnp.array(3.0)
        return optimistix.fixed_point(*args, max_steps=steps, throw=False).value  # <- here

    found(lambda: solve(4), "divergence", "4 steps")
    assert_silent(lambda: solve(200))


def test_a_line_search_that_prints_in_its_branches_is_checked_without_its_prints():
    optimiser = optax.lbfgs(linesearch=optax.scale_by_zoom_linesearch(5, verbose=True))

    @jax.jit
    def step(w):
        loss = lambda w: (w**2).sum()  # noqa: E731
        value, slope = jax.value_and_grad(loss)(w)
        return optimiser.update(
            slope, optimiser.init(w), w, value=value, grad=slope, value_fn=loss
        )[0]

    stripped = strip_effects(jax.make_jaxpr(step)(jnp.ones(3)))
    assert not any(body.effects for *_, eqn in walk(stripped) for _, body in bodies_of(eqn))
    assert_silent(lambda: step(jnp.ones(3)))


def test_a_solve_that_saves_its_steps_is_replayed_with_equinoxs_own_primitives():
    term, saved = diffrax.ODETerm(lambda t, y, _: -y), diffrax.SaveAt(ts=jnp.linspace(0, 1, 5))
    solve = jax.jit(
        lambda y: diffrax.diffeqsolve(term, diffrax.Euler(), 0, 1, 0.25, y, saveat=saved).ys
    )
    assert_silent(lambda: solve(1.0))


def test_an_escape_that_an_inner_loop_reports_is_no_test_of_convergence():
    """A sampler doubles its path like this, until it diverges or is long enough."""

    def double(carry):
        def leap(inner):
            energy = inner[0] + 0.01
            return energy, energy > 1000.0, inner[2] + 1

        goes_on = lambda inner: ~inner[1] & (inner[2] < 2 ** carry[2])  # noqa: E731
        energy, has_diverged, _ = lax.while_loop(goes_on, leap, (carry[0], False, 0))
        return energy, has_diverged, carry[2] + 1

    assert_silent(lambda: lax.while_loop(lambda c: ~c[1] & (c[2] < 3), double, (0.0, False, 0)))
