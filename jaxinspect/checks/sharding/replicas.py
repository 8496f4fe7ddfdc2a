"""A large argument or result is whole on every device, while its neighbours are split."""

import re
from collections.abc import Container, Iterator, Mapping, Sequence
from typing import Any

from ...compiled.layouts import CONSTRAINTS, ELEMENTWISE, PRODUCTS, VIEWS
from ...model import Finding, Location, Node, Value
from ...model.findings import Severity
from ...render import units
from .placement import LARGE_BYTES, Placement, described

_LAST_KEY = re.compile(r"(\[[^\[\]]*\]|\.\w+)$")
_COMPARABLE = 16
"""An array this many times smaller than another, such as a bias, is no neighbour of it."""


def whole_arguments(
    placement: Placement, put_at: Mapping[tuple[Any, str], Location | None]
) -> Iterator[Finding]:
    """`put_at` has the line that replicated an array, by its shape and dtype."""
    flow, inputs = placement.flow, placement.graph.inputs
    names = dict(zip(inputs, placement.program.input_names, strict=True))
    read = [x for node in placement.graph.nodes for x in node.inputs]
    differentiated = {flow.source(x) for x in read if x.has_gradient}
    trained = [x for x in inputs if x in differentiated]
    weights = trained or [x for x in inputs if _products_of(placement, x)]
    for position, (value, given) in enumerate(
        zip(inputs, placement.layouts.arguments, strict=True)
    ):
        is_chosen = position in placement.program.options.in_shardings
        if not (is_chosen and given.layout and given.layout.is_replicated):
            continue
        if value.nbytes < LARGE_BYTES or not (readers := flow.readers(value)):
            continue
        severity: Severity = "warning"
        twins = [x for x in trained if x.shape == value.shape and placement.is_split(x)]
        is_pointwise = all(x.op in ELEMENTWISE | CONSTRAINTS for x in readers)
        if value in weights:
            tree = _tree_of(names[value])
            kin = [x for x in weights if trained or _tree_of(names[x]) == tree]
            kin = [x for x in kin if not _meet(placement, x, value)]
            if not (neighbour := _split_neighbour(placement, value, kin)):
                continue
            reason = f"Most arrays beside it are split, such as `{names[neighbour]}`"
            reason += f" as {placement.layouts.of(neighbour)}."
        elif twins and is_pointwise:
            reason = f"The parameter `{names[twins[0]]}`, which has its shape, is split as "
            reason += f"{placement.layouts.of(twins[0])}."
        elif is_pointwise and all(_reads_a_part(placement, x, value) for x in readers):
            reason, severity = "Each device reads only its own part of it.", "note"
        else:
            continue
        count = len(given.layout.blocks)
        sentences = (
            f"The argument {described(value, given.name)} is replicated: each of {count} devices "
            f"holds a whole copy, where a split would leave {units.size(value.nbytes / count)}.",
            reason,
        )
        remedy = "Give it a `PartitionSpec` that names a mesh axis, where it is placed."
        title = "A large argument is replicated"
        finding = placement.finding("whole-argument", None, title, sentences, remedy, severity)
        if at := put_at.get((value.shape, value.dtype)):
            finding.related = {"call": placement.call} if placement.call else {}
            finding.location = at
        yield finding


def _tree_of(path: str) -> str:
    return re.split(r"[.\[]", path)[0]


def _products_of(placement: Placement, value: Value) -> list[Node]:
    """The products and lookups that read an array, or a view of it."""
    found = []
    for node in placement.flow.readers(value):
        if node.op in PRODUCTS or (node.op == "gather" and value.type.is_inexact):
            found.append(node)
        elif node.op in VIEWS:
            found += _products_of(placement, node.outputs[0])
    return found


def _meet(placement: Placement, one: Value, other: Value) -> bool:
    """Whether they are multiplied together, as a batch and a weight are."""
    return not {*_products_of(placement, one)}.isdisjoint(_products_of(placement, other))


def _split_neighbour(placement: Placement, value: Value, kin: Sequence[Value]) -> Value | None:
    """One that shows `value` to be the odd one out: of its shape, or the largest and no larger."""
    others = [x for x in kin if x is not value and x.nbytes * _COMPARABLE >= value.nbytes]
    others = others or [x for x in kin if x is not value and len(x.shape) > 1]
    split = sorted(filter(placement.is_split, others), key=lambda x: -x.nbytes)
    if 2 * len(split) <= len(others):
        return None
    twin = next((x for x in split if x.shape == value.shape), None)
    return twin or (split[0] if value.nbytes >= split[0].nbytes else None)


def _reads_a_part(placement: Placement, node: Node, value: Value) -> bool:
    return node.outputs[0].shape == value.shape and placement.is_split(node.outputs[0])


def whole_results(placement: Placement, explained: Container[Value]) -> Iterator[Finding]:
    """Results that are made from nothing split, so that XLA has no reason to split them."""
    graph, flow, split = placement.graph, placement.flow, placement.split_arguments
    pairs = [*zip(graph.outputs, placement.layouts.results, strict=True)]
    whole = [
        (x, result)
        for n, (x, result) in enumerate(pairs)
        if x.nbytes >= LARGE_BYTES
        and result.layout
        and not result.layout.axes
        and n not in placement.program.options.out_shardings
        and flow.source(x) not in explained
    ]
    large = (x for x in graph.inputs if x in split or x.nbytes >= LARGE_BYTES)
    derived = placement.dependents(large) if whole else set()
    for value, result in whole:
        node = flow.producer(value)
        if value in derived or node is None or node.op in CONSTRAINTS:
            continue
        if any(x.shape == value.shape and x not in split for x in graph.inputs):
            continue
        folder = _LAST_KEY.sub("", result.name)
        kin = [x for x, y in pairs if _LAST_KEY.sub("", y.name).startswith(folder)]
        if twin := next((x for x in split if x.shape == value.shape), None):
            reason = f"The argument `{twin.name}`, which has its shape, is split."
        elif _split_neighbour(placement, value, kin):
            reason = "Most results beside it are split."
        else:
            continue
        count = len(placement.layouts.devices)
        where = f"replicated, with a copy on each of {count} devices"
        sentences = (
            f"The result {described(value, result.name)} comes out whole, "
            f"{where if count > 1 else 'on one device, neither split nor replicated'}.",
            reason,
            "Shardings follow the flow of data, and this is made from no array that is split.",
        )
        remedy = f"Pass `out_shardings` to the `jax.jit` of `{placement.program.name}`."
        title = "A large result is not split"
        yield placement.finding("whole-result", node, title, sentences, remedy)
