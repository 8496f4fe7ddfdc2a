"""The interpreter repeats a program, and carries auxiliary outputs out of its control flow."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax import lax

from jaxinspect.jaxpr.interpreter import REBUILDABLE, bind, interpret, rebuild_control_flow


def with_sines(jaxpr, inputs):
    """The results, and the operand of the program's `sin`."""

    def rule(_position, eqn, operands):
        if eqn.primitive.name in REBUILDABLE:
            return rebuild_control_flow(eqn, lambda _, *rest: with_sines(*rest), operands, 4)
        aux = {0: operands[0]} if eqn.primitive.name == "sin" else {}
        return bind(eqn.primitive, operands, eqn.params), aux

    return interpret(jaxpr, inputs, rule)


def count_up(x):
    return lax.while_loop(lambda y: y[0] < x + 3, lambda y: (y[0] + 1, lax.sin(y[0])), (x, x))[1]


def reversed_scan(x):
    return lax.scan(lambda y, z: (y, lax.sin(z)), x, jnp.arange(3.0), reverse=True)[1]


PROGRAMS = {
    "call": (lambda x: jax.checkpoint(jax.jit(lambda y: lax.sin(y * 2)))(x), 2),
    "branch taken": (lambda x: lax.cond(x > 0, lax.sin, lax.cos, x), 1),
    "branch not taken": (lambda x: lax.cond(x < 0, lax.sin, lax.cos, x), 0),
    "reversed scan, by step": (reversed_scan, [2, 1, 0]),
    "while, padded with zeros": (count_up, [1, 2, 3, 0]),
}


@pytest.mark.parametrize("name", PROGRAMS)
def test_the_results_and_the_auxiliary_outputs(name):
    (function, expected), x = PROGRAMS[name], jnp.float32(1)
    jaxpr = jax.make_jaxpr(function)(x)
    [result], aux = jax.jit(lambda y: with_sines(jaxpr, [y]))(x)
    np.testing.assert_allclose(result, function(x), 1e-6)
    np.testing.assert_array_equal(aux[0], expected)
