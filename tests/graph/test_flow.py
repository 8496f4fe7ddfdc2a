"""Which inputs of a recorded gradient are taken to have one."""

import jax
import jax.numpy as jnp
import pytest

import jaxinspect as ji


@pytest.mark.parametrize(("argnums", "expected"), [(0, [True, False]), ((0, 1), [True, True])])
def test_data_that_a_nested_jit_centres_has_no_gradient(argnums, expected):
    def loss(w, x):
        return jnp.tanh((x / x.std(1, keepdims=True)) @ w).sum()

    with ji.record() as recording:
        jax.jit(jax.grad(loss, argnums))(jnp.ones((3, 2)), jnp.arange(12.0).reshape(4, 3))

    assert [x.has_gradient for x in recording.traces[0].graph.inputs] == expected
