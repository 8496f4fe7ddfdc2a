"""A `with_sharding_constraint` that has no effect, though nothing says so."""

import math
from collections.abc import Iterator
from typing import Any

import jax

from ...jaxpr.bodies import walk
from ...model import Finding, Node, Value
from ...render import units
from .placement import LARGE_BYTES, Placement, along, described


def dropped_constraints(placement: Placement) -> Iterator[tuple[Finding, list[Value]]]:
    """Each finding, with the results of the program that it accounts for."""
    graph, jaxpr = placement.graph, placement.program.jaxpr
    assert jaxpr is not None
    returned = {x for node in graph.nodes for body in node.bodies for x in body.outputs}
    differentiated = {node.primal for node in graph.nodes}
    for node, path in zip(graph.nodes, walk(jaxpr, revisit=True), strict=False):
        if node.op != "sharding_constraint" or node.phase != "forward":
            continue
        [value], sharding = node.outputs, path[-1].params["sharding"]
        if value.nbytes < LARGE_BYTES or not isinstance(sharding, jax.sharding.NamedSharding):
            continue
        is_read = placement.flow.readers(value) or value in returned or value in graph.outputs
        if not (is_read or node.id in differentiated):
            yield from _discarded(placement, node, sharding)
        else:
            yield from _indivisible(placement, node, sharding)


def _splits(sharding: Any) -> list[tuple[int, tuple[str, ...], int]]:
    """Each dimension that it splits, along which axes, and into how many parts."""
    entries = [(x,) if isinstance(x, str) else x for x in sharding.spec]
    named = [(n, x) for n, x in enumerate(entries) if isinstance(x, tuple)]
    splits = [(n, x, math.prod(sharding.mesh.shape[name] for name in x)) for n, x in named]
    return [x for x in splits if x[2] > 1]


def _discarded(placement: Placement, node: Node, sharding: Any) -> Iterator[tuple[Finding, Any]]:
    [value] = node.inputs
    layout = placement.layouts.of(value)
    if layout and any(layout.parts[n] < parts for n, _, parts in _splits(sharding)):
        whole = "replicated on every device" if layout.is_replicated else "whole, on one device"
        state = str(layout) if layout.axes else whole
        sentences = (
            "The result of this sharding constraint is never used, so JAX drops it.",
            f"The program goes on with {described(value, placement.layouts.name_of(value))} as it "
            f"was: {state}.",
        )
        remedy = "Assign the result, as in `x = jax.lax.with_sharding_constraint(x, sharding)`."
        title = "A sharding constraint is dropped"
        yield placement.finding("discarded-constraint", node, title, sentences, remedy), []


def _indivisible(placement: Placement, node: Node, sharding: Any) -> Iterator[tuple[Finding, Any]]:
    """Inside a program XLA pads such an array, which is harmless. A result cannot be padded."""
    [value], outputs = node.outputs, placement.graph.outputs
    uneven = [x for x in _splits(sharding) if int(value.shape[x[0]]) % x[2]]
    if not uneven:
        return
    dimension, axes, parts = uneven[0]
    length, reached = int(value.shape[dimension]), placement.dependents([value])
    lost = [
        (x, result)
        for n, (x, result) in enumerate(zip(outputs, placement.layouts.results, strict=True))
        if x in reached
        and x.shape[dimension : dimension + 1] == (length,)
        and x.nbytes >= LARGE_BYTES
        and n not in placement.program.options.out_shardings
        and result.layout
        and result.layout.parts[dimension] < parts
    ]
    if not lost:
        return
    first, result = lost[0]
    assert result.layout
    state = "is replicated" if not result.layout.axes else f"is split only as {result.layout}"
    share = "a whole copy" if not result.layout.axes else units.size(result.nbytes)
    sentences = (
        f"This constraint splits dimension {dimension} along {along(axes)}, but its length, "
        f"{length}, does not divide by {parts}.",
        f"A result cannot be split unevenly, so the constraint is silently dropped there: "
        f"{described(first, result.name)} {state}, and every device holds {share}.",
    )
    padded = -(-length // parts) * parts
    remedy = f"Pad that dimension to {padded}, a multiple of {parts}, or split one that divides."
    title = "A sharding constraint is dropped"
    finding = placement.finding("indivisible-constraint", node, title, sentences, remedy)
    yield finding, [placement.flow.source(x) for x, _ in lost]
