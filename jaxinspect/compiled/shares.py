"""Sums the time of operations by node, phase, line and box, and lays out the last run in time."""

import itertools
from collections import defaultdict
from collections.abc import Callable, Hashable, Iterable
from dataclasses import replace
from typing import TypeVar

from ..model import Graph, Location, Node
from ..model.primitives import CONTROL_FLOW
from ..model.timings import Share, Span
from ..render.box import Box
from ..render.grouping import group
from .attribution import Measured

K = TypeVar("K", bound=Hashable)
_NAMED_KINDS = ("function", "module", "library", "scope")


def _shares(
    measured: list[Measured],
    graph: Graph,
    keys_of: Callable[[Node], Iterable[K]],
    describe: Callable[[K], tuple[str, Location | None]],
) -> list[Share]:
    """The time of each key, slowest first. A node counts towards every one of its keys."""
    seconds: dict[K, dict[int, float]] = defaultdict(lambda: defaultdict(float))
    shared: dict[K, float] = defaultdict(float)
    for each in measured:
        members: dict[K, list[int]] = defaultdict(list)
        for node, part in each.seconds_by_node.items():
            for key in keys_of(graph.nodes[node]):
                seconds[key][node] += part
                members[key].append(node)
        for key, nodes in members.items():
            if len(nodes) < len(each.seconds_by_node):
                shared[key] += sum(each.seconds_by_node[node] for node in nodes)
    found = []
    for key, parts in seconds.items():
        name, location = describe(key)
        backward = sum(x for node, x in parts.items() if graph.nodes[node].phase == "backward")
        slowest = max(parts, key=parts.__getitem__)
        found.append(Share(name, sum(parts.values()), backward, shared[key], slowest, location))
    return sorted(found, key=lambda share: -share.seconds)


def by_node(measured: list[Measured]) -> dict[int, float]:
    """The time of each node, slowest first."""
    totals: dict[int, float] = defaultdict(float)
    for each in measured:
        for node, seconds in each.seconds_by_node.items():
            totals[node] += seconds
    return dict(sorted(totals.items(), key=lambda item: -item[1]))


def by_phase(measured: list[Measured], graph: Graph) -> dict[str, float]:
    phases = _shares(measured, graph, lambda x: [x.phase], lambda x: (x, None))
    return {share.name: share.seconds for share in phases}


def by_line(measured: list[Measured], graph: Graph) -> list[Share]:
    return _shares(measured, graph, lambda x: [x.location], lambda x: (str(x or "inside JAX"), x))


class Boxes:
    """A box takes in the boxes inside it, its repeats, and the backward pass of all those."""

    def __init__(self, graph: Graph) -> None:
        self._names: dict[int, tuple[str, ...]] = {}
        self.locations: dict[str, Location | None] = {}
        self._visit(group(graph), ())

    def around(self, node: Node) -> tuple[str, ...]:
        return self._names.get(node.id if node.primal is None else node.primal, ())

    def _visit(self, box: Box, path: tuple[str, ...]) -> None:
        if box.node:
            self._names[box.node.id] = path
        for child in box.children:
            is_control = child.node and child.node.op in CONTROL_FLOW
            is_jit = child.node and child.children and child.kind != "operation"
            if child.kind in _NAMED_KINDS or is_control or is_jit:
                name = " › ".join([*path[-1:], child.stem or child.label])
                self.locations.setdefault(name, child.location)
                self._visit(child, (*path, name))
            else:
                self._visit(child, path)


def by_box(measured: list[Measured], graph: Graph, boxes: Boxes) -> list[Share]:
    return _shares(measured, graph, boxes.around, lambda name: (name, boxes.locations[name]))


def spans_of(measured: list[Measured], graph: Graph) -> list[Span]:
    """The last run's events as spans, each named after its slowest node."""
    origin = min((event.start_ns for x in measured for event in x.last_run), default=0.0)
    spans = []
    for each in measured:
        nodes = [graph.nodes[node] for node in each.operation.nodes[:1]]
        label = "".join(f"{node.op} at {node.location or 'no line'}" for node in nodes)
        spans += [
            Span(x.operation, x.track, (x.start_ns - origin) / 1e9, x.duration_ns / 1e9, label)
            for x in each.last_run
        ]
    return _nested(sorted(spans, key=lambda span: (span.start, -span.seconds)))


def _nested(spans: list[Span]) -> list[Span]:
    """Put the spans on lanes where they nest.

    A viewer needs a track's spans to nest. One that would straddle another gets a new lane.
    """
    open_ends: dict[str, list[float]] = defaultdict(list)
    placed = []
    for span in spans:
        end = span.start + span.seconds
        for lane in itertools.count(1):
            track = span.track if lane == 1 else f"{span.track}, lane {lane}"
            ends = open_ends[track]
            while ends and ends[-1] <= span.start:
                ends.pop()
            if not ends or end <= ends[-1]:
                break
        ends.append(end)
        placed.append(replace(span, track=track))
    return placed
