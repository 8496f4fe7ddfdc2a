"""Finds the nodes that read other values than they did.

Nodes go by their places in an outline. The place after the last stands for the graph's results.
"""

from collections.abc import Hashable, Iterable, Iterator, Sequence

from ..model import Value
from .outlines import Outline
from .ports import arguments_of, paired

Span = tuple[slice, slice]
"""Nodes that correspond one to one, before and after."""


def rewired(before: Outline, after: Outline) -> set[int]:
    """For graphs with the same operations in the same order, where every operand can be told."""
    pairs = zip(_sources(before), _sources(after), strict=True)
    return {place for place, (old, new) in enumerate(pairs) if old != new}


def _sources(outline: Outline) -> list[tuple[Hashable, ...]]:
    graph, nodes = outline.graph, outline.nodes
    bodies = [graph.body, *(body for node in nodes for body in node.bodies)]
    sources: dict[Value, Hashable] = {
        value: place for body in bodies for place, value in enumerate(body.inputs)
    }
    for number, node in enumerate(nodes):
        sources |= {value: (number, place) for place, value in enumerate(node.outputs)}
    reads = [sum((body.outputs for body in x.bodies), x.inputs) for x in nodes]
    return [tuple(map(sources.get, x)) for x in [*reads, graph.outputs]]


def swapped(before: Outline, after: Outline, spans: Iterable[Span]) -> set[int]:
    """For any other graphs: where two values have changed places.

    One value in place of another proves nothing there. It may come of an insertion, or of an
    inserted layer being taken for its equal neighbour.
    """
    places = [pair for a, b in spans for pair in zip(_range(a), _range(b), strict=True)]
    old_ports, new_ports = arguments_of(before.graph), arguments_of(after.graph)
    twins = {old_ports[i][1]: new_ports[j][1] for i, j in paired(old_ports, new_ports)}
    for i, j in places:
        twins.update(zip(before.nodes[i].outputs, after.nodes[j].outputs, strict=False))
    old_reads, new_reads = _reads(before), _reads(after)
    moves: dict[tuple[Hashable, Hashable], list[int]] = {}
    for i, j in [*places, (len(before.nodes), len(after.nodes))]:
        if len(old_reads[i]) == len(new_reads[j]):
            for old, new in zip(old_reads[i], new_reads[j], strict=True):
                was, now = old.literal or twins.get(old), new.literal or new
                if was is not None and was != now and not (old.literal and new.literal):
                    moves.setdefault((was, now), []).append(j)
    return {place for (was, now), found in moves.items() if (now, was) in moves for place in found}


def _range(span: slice) -> range:
    return range(span.start, span.stop)


def _reads(outline: Outline) -> list[Sequence[Value]]:
    """It sees through calls, which take what they close over in the order of its first use."""
    passed: dict[Value, Value] = {}

    def outside(values: Iterable[Value]) -> Iterator[Value]:
        return (passed.get(value, value) for value in values)

    reads: list[Sequence[Value]] = []
    for node in outline.nodes:
        operands = list(outside(node.inputs))
        for body in node.bodies:
            passed.update(zip(reversed(body.inputs), reversed(operands), strict=False))
        reads.append(() if node.bodies else operands)
    return [*reads, outline.graph.outputs]
