"""The table connects each body to its equation as JAX does."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax import lax
from jax.experimental import pallas

import jaxinspect as ji
from jaxinspect.jaxpr.bodies import LoopLayout, bodies_of, links_of, walk
from jaxinspect.jaxpr.jaxprs import open_jaxpr
from jaxinspect.model.primitives import HIGHER_ORDER, TRANSPARENT, links_of_node

# Each has a shape of its own, so an input that is fed the wrong operand has the wrong type.
ARGUMENTS = jnp.ones(2), jnp.ones(3), jnp.ones(4)


def mixed(a, b, c):
    return a * b.sum() * c.sum()


def custom_vjp(a, b, c):
    function = jax.custom_vjp(mixed)
    function.defvjp(lambda *xs: (mixed(*xs), xs), lambda xs, _: xs)
    return function(a, b, c)


def custom_jvp(a, b, c):
    function = jax.custom_jvp(mixed)
    function.defjvp(lambda xs, dots: (mixed(*xs), dots[0]))
    return function(a, b, c)


def while_loop(a, b, c):
    return lax.while_loop(lambda x: x.sum() < b.sum(), lambda x: x * c.sum(), a)


def linear_solve(a, b, c):
    return lax.custom_linear_solve(lambda x: x * b[0], a, lambda _, x: x / c[0], symmetric=True)


PROGRAMS = {
    "jit": lambda *xs: jax.jit(mixed)(*xs),
    "remat2": jax.checkpoint(mixed),
    "custom_jvp_call": custom_jvp,
    "custom_vjp_call": custom_vjp,
    "custom_vmap_call": lambda *xs: jax.custom_batching.sequential_vmap(mixed)(*xs),
    "composite": lax.composite(mixed, name="my.mixed"),
    "accelerate": lambda *xs: ji.accelerate(mixed)(*xs),
    "cond": lambda a, b, c: lax.cond(a[0] > 0, lambda: b.sum(), lambda: c.sum()),
    "while": while_loop,
    "custom_linear_solve": linear_solve,
}


def equation_of(name, function):
    jaxpr = jax.make_jaxpr(function)(*ARGUMENTS)
    return next(path[-1] for path in walk(jaxpr) if path[-1].primitive.name == name)


def shapes(atoms):
    return [x.aval.shape for x in atoms]


@pytest.mark.parametrize("name", PROGRAMS)
def test_each_input_is_fed_an_operand_of_its_type(name):
    eqn = equation_of(name, PROGRAMS[name])
    assert {key for key, _ in bodies_of(eqn)} <= set(HIGHER_ORDER[name].params)
    links = links_of(eqn)
    for link in links:
        assert shapes(link.inputs(eqn.invars, None)) == shapes(open_jaxpr(link.body).invars)
    if name in TRANSPARENT:
        assert shapes(open_jaxpr(links[-1].body).outvars) == shapes(eqn.outvars)


@pytest.mark.parametrize("name", PROGRAMS)
def test_a_graph_is_connected_as_its_jaxpr_is(name):
    eqn = equation_of(name, PROGRAMS[name])
    node = next(x for x in ji.inspect(PROGRAMS[name], *ARGUMENTS).graph.nodes if x.op == name)
    assert [x[1:] for x in links_of_node(node)] == [x[1:] for x in links_of(eqn)]


def test_a_scan_is_split_into_constants_carry_and_rows():
    eqn = equation_of("scan", lambda a, b, c: lax.scan(lambda x, y: (x * y * b[0], y), a, c))
    parts = LoopLayout.of(eqn).split(eqn.invars)
    assert [*map(shapes, parts)] == [[], [(3,)], [(2,)], [(4,)]]


def test_the_test_of_a_while_comes_first_whatever_the_order_of_its_parameters():
    eqn = equation_of("while", while_loop)
    for each in (eqn, eqn.replace(params=dict(reversed(eqn.params.items())))):
        assert [key for key, _ in bodies_of(each)] == ["cond_jaxpr", "body_jaxpr"]
        parts = LoopLayout.of(each).split(each.invars)
        assert [*map(shapes, parts)] == [[(3,)], [(4,)], [(2,)], []]


def test_the_inputs_of_a_kernel_are_named_after_the_arrays_that_they_refer_to():
    def kernel(x_ref, y_ref, out_ref):
        out_ref[...] = x_ref[...] + y_ref[...]

    def add(left, right):
        shape = jax.ShapeDtypeStruct(left.shape, left.dtype)
        return pallas.pallas_call(kernel, out_shape=shape, interpret=True)(left, right)

    graph = ji.inspect(add, np.ones(4, "float32"), np.ones(4, "float32")).graph
    [node] = [x for x in graph.nodes if x.op == "pallas_call"]
    assert [x.name for x in node.bodies[0].inputs[:2]] == ["left", "right"]


def test_a_shared_body_is_walked_once_unless_each_use_is_asked_for():
    sine = jax.jit(lambda x: lax.sin(x))
    jaxpr = jax.make_jaxpr(lambda x: sine(sine(x)))(ARGUMENTS[0])
    assert [x[-1].primitive.name for x in walk(jaxpr)] == ["jit", "sin", "jit"]
    assert [x[-1].primitive.name for x in walk(jaxpr, revisit=True)] == ["jit", "sin"] * 2
