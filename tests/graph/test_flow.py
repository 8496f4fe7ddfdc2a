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


def recurrent(add):
    def loss(w, xs, bias, first):
        def step(carry, x):
            h, clock = carry
            return (jnp.tanh(add(add(h * w, x), bias) + clock), clock + 1), None

        return jax.lax.scan(step, (first, jnp.zeros(())), xs)[0][0].sum()

    return loss


def add_twice(a, b):
    return jax.lax.scan(lambda a, _: (a + b, None), a, length=2)[0]


def add_in_a_branch(a, b):
    return jax.lax.cond(a[0] > 0, jnp.add, lambda a, _: a, a, b)


def loop_inputs(graph):
    """Whether w, x, bias, h and clock have a gradient in the loop's body."""
    [body] = next(node for node in graph.nodes if node.op == "scan").bodies
    named = {x.name: x for x in body.inputs}
    carried = [x for _, x in body.carries]
    return [x.has_gradient for x in (named["w"], named["xs"], named["bias"], *carried)]


ADDITIONS = [jnp.add, jax.jit(lambda a, b: a + b), add_twice, add_in_a_branch]
ARGUMENTS = [jax.ShapeDtypeStruct(x, "float32") for x in [(3,), (5, 3), (3,), (3,)]]


@pytest.mark.parametrize("add", ADDITIONS)
@pytest.mark.parametrize("argnums", [(0,), (0, 1), (0, 2, 3), (0, 1, 2, 3)])
def test_data_that_is_only_added_in_a_loop_has_no_gradient(argnums, add):
    loss = recurrent(add)
    inferred = ji.inspect(jax.grad(loss, argnums), *ARGUMENTS).graph
    known = ji.inspect(loss, *ARGUMENTS).adjoint(argnums).graph
    for graph in (inferred, known):
        assert [x.has_gradient for x in graph.inputs[:4]] == [n in argnums for n in range(4)]
        assert loop_inputs(graph) == [True, 1 in argnums, 2 in argnums, True, False]


def test_a_bias_in_a_loop_has_its_gradient_beside_a_hoisted_weight():
    def loss(w, bias):
        def step(h, _):
            return jnp.tanh(h * jnp.exp(w) * w + bias), None

        return jax.lax.scan(step, jnp.ones(3), length=4)[0].sum()

    graph = ji.inspect(jax.grad(loss, (0, 1)), jnp.ones(3), jnp.ones(3)).graph
    assert [x.has_gradient for x in graph.inputs] == [True, True]
