"""A rewrite reaches every nested jaxpr, and copies no more than it must."""

import gc
import weakref

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax import lax

import jaxinspect as ji
from jaxinspect.jaxpr.bodies import walk
from jaxinspect.jaxpr.jaxprs import evaluate
from jaxinspect.jaxpr.rewriter import with_constants
from jaxinspect.jaxpr.side_effects import strip_effects

HOLDERS = {
    "jit": lambda f, x: jax.jit(f)(x),
    "remat": lambda f, x: jax.checkpoint(f)(x),
    "cond": lambda f, x: lax.cond(x[0] >= 0, f, jnp.cos, x),
    "scan": lambda f, x: lax.scan(lambda y, _: (f(y), None), x, length=2)[0],
    "test of a while": lambda f, x: lax.while_loop(lambda y: f(y).sum() < 99, lambda y: y + 9, x),
    "linear solve": lambda f, x: lax.custom_linear_solve(lambda y: y * 2, x, lambda _, y: f(y)),
    "accelerate": lambda f, x: ji.accelerate(f)(x),
    "accelerate elsewhere": lambda f, x: ji.accelerate(f, dev=jax.devices()[-1])(x),
}


@pytest.mark.parametrize("name", HOLDERS)
def test_a_nested_callback_does_not_run_again(name, x):
    calls = []

    def half(y):
        jax.debug.callback(lambda: calls.append(1))
        return y / 2

    jaxpr = jax.make_jaxpr(lambda y: HOLDERS[name](half, y))(x)
    stripped = strip_effects(jaxpr)
    [result] = jax.block_until_ready(evaluate(stripped, [x]))
    jax.effects_barrier()
    assert not calls
    assert not stripped.effects
    np.testing.assert_array_equal(result, evaluate(jaxpr, [x])[0])
    jax.effects_barrier()
    assert calls


@pytest.mark.parametrize("name", HOLDERS)
def test_a_jaxpr_with_nothing_to_rewrite_is_not_copied(name, x):
    jaxpr = jax.make_jaxpr(lambda y: HOLDERS[name](lambda z: z / 2, y))(x)
    assert strip_effects(jaxpr) is jaxpr


def test_a_shared_body_stays_shared(x):
    noisy = jax.jit(lambda y: (jax.debug.print("{}", y), y * 2)[1])
    stripped = strip_effects(jax.make_jaxpr(lambda y: noisy(noisy(y)))(x))
    assert [path[-1].primitive.name for path in walk(stripped)] == ["jit", "mul", "jit"]


def test_a_rewrite_does_not_keep_its_jaxpr_alive(x):
    jaxpr = jax.make_jaxpr(lambda y: jax.debug.print("{}", y))(x)
    jaxpr = jaxpr.replace(jaxpr=jaxpr.jaxpr.replace())  # One that JAX's caches do not hold.
    strip_effects(jaxpr)
    reference = weakref.ref(jaxpr)
    del jaxpr
    gc.collect()
    assert reference() is None


def test_constants_are_replaced_inside_calls():
    table = np.arange(3, dtype="float32")
    jaxpr = jax.make_jaxpr(lambda y: jax.jit(lambda z: z + table)(y))(table)
    doubled = with_constants(jaxpr, lambda array: np.asarray(array) * 2)
    np.testing.assert_array_equal(evaluate(doubled, [table])[0], table * 3)
    np.testing.assert_array_equal(evaluate(jaxpr, [table])[0], table * 2)
