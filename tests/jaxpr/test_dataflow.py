"""Both directions of dataflow find the same dependences, in a jaxpr and in its graph."""

import jax
import jax.numpy as jnp
import pytest
from jax import lax

import jaxinspect as ji
from jaxinspect.jaxpr.dataflow import (
    GRAPH,
    ForwardAnalysis,
    Reachability,
    backward_slice,
    mark_dependents,
)

ARGUMENTS = [jnp.float32(x) for x in (1, 2, 3, 4)]


def shift(state):
    """Its last element takes three steps to reach the first."""
    return (*state[1:], state[-1])


def nested_loops(a, b, c, d):
    def step(state, _):
        return lax.fori_loop(0, 2, lambda _, x: shift(x), state), None

    return lax.scan(step, (a, b, c), length=2)[0]


def while_loop(a, b, c, d):
    return lax.while_loop(lambda x: x[0] < d, lambda x: (x[0] + 1, x[1] * c), (a, b))


def scan_rows(a, b, c, d):
    carry, rows = lax.scan(lambda x, y: (x + y, c), a, jnp.stack([b, b]))
    return carry, rows


# For each result, the arguments that it depends on.
PROGRAMS = {
    "call": (lambda a, b, c, d: jax.jit(lambda x, y, _: (y, x + y))(a, b, c), ["b", "ab"]),
    "remat": (lambda a, b, c, d: jax.checkpoint(lambda x, y: (y * 2, x * 2))(a, b), ["b", "a"]),
    "cond": (lambda a, b, c, d: lax.cond(a > 0, lambda: (b, d), lambda: (c, -d)), ["abc", "ad"]),
    "scan": (
        lambda *xs: lax.scan(lambda x, _: (shift(x), None), xs, length=5)[0],
        ["abcd", "bcd", "cd", "d"],
    ),
    "rows of a scan": (scan_rows, ["ab", "c"]),
    "nested loops": (nested_loops, ["abc", "bc", "c"]),
    "while": (while_loop, ["ad", "abcd"]),
    "opaque": (lambda a, b, c, d: [jnp.full(2, a).at[0].add(b)], ["ab"]),
}


class Reached(Reachability, ForwardAnalysis):
    pass


def letters(flags):
    return "".join(letter for letter, flag in zip("abcd", flags, strict=True) if flag)


@pytest.mark.parametrize("name", PROGRAMS)
def test_forward_in_a_jaxpr(name):
    function, expected = PROGRAMS[name]
    jaxpr = jax.make_jaxpr(function)(*ARGUMENTS)
    reached = [Reached().run(jaxpr, [i == source for i in range(4)]) for source in range(4)]
    assert [*map(letters, zip(*reached, strict=True))] == expected


@pytest.mark.parametrize("name", PROGRAMS)
def test_backward_in_a_jaxpr(name):
    function, expected = PROGRAMS[name]
    jaxpr = jax.make_jaxpr(function)(*ARGUMENTS).jaxpr
    slices = [backward_slice(jaxpr.eqns, [x], looks_inside=True) for x in jaxpr.outvars]
    assert [letters(var in x.inputs for var in jaxpr.invars) for x in slices] == expected


@pytest.mark.parametrize("name", PROGRAMS)
def test_both_ways_in_a_graph(name):
    function, expected = PROGRAMS[name]
    body = ji.inspect(function, *ARGUMENTS).graph.body
    reached = [{value} for value in body.inputs]
    for marked in reached:
        mark_dependents(body, marked)
    assert [letters(x in marked for marked in reached) for x in body.outputs] == expected
    slices = [backward_slice(body.nodes, [x], ir=GRAPH, looks_inside=True) for x in body.outputs]
    assert [letters(value in x.inputs for value in body.inputs) for x in slices] == expected


def test_a_slice_that_is_to_be_run_has_every_operand_of_its_equations():
    jaxpr = jax.make_jaxpr(PROGRAMS["call"][0])(*ARGUMENTS).jaxpr
    assert backward_slice(jaxpr.eqns, jaxpr.outvars[1:]) == ([0], jaxpr.invars[:3])


def test_a_source_inside_a_loop_reaches_the_results():
    def function(a, b):
        return lax.scan(lambda x, _: ((x[1], lax.iota("float32", 1)[0]), None), (a, b), length=2)[0]

    graph = ji.inspect(function, *ARGUMENTS[:2]).graph
    marked = {node.outputs[0] for node in graph.nodes if node.op == "iota"}
    mark_dependents(graph.body, marked, nested_sources=True)
    assert marked.issuperset(graph.outputs)
    assert marked.isdisjoint(graph.inputs)
