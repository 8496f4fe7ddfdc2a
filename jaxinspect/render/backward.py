"""What the backward pass does for each box of the forward pass."""

import sys
import weakref
from itertools import accumulate
from typing import NamedTuple

from ..model import Graph, Node, Value
from .box import Box


class Derivative(NamedTuple):
    """The backward side of one box."""

    equations: int
    recomputed: int
    sums: int
    saved: int
    """The bytes that the box computes and the backward pass reads."""
    has_flow: bool


class BackwardIndex:
    """Answers what the backward side of any box holds.

    A box covers a range of node ids, so each answer is a difference of running totals.
    """

    def __init__(self, graph: Graph) -> None:
        columns = self._columns = [[0] * len(graph.nodes) for _ in range(5)]
        equations, recomputed, sums, saved, flowing = columns
        for node in graph.nodes:
            if node.primal is not None:
                equations[node.primal] += 1
                recomputed[node.primal] += node.role == "recomputed"
                sums[node.primal] += node.role == "accumulation"
                equations[node.id] -= 1  # So a pass counts for nothing in a box that holds it too.
            for value in node.outputs:
                flowing[node.id] += value.has_gradient
        for residual in graph.residuals:
            if residual.node is not None:
                saved[residual.node] += residual.nbytes
        self._equations, self._recomputed, self._sums, self._saved, self._flowing = (
            [0, *accumulate(column)] for column in columns
        )
        self.given = {residual.value for residual in graph.residuals if residual.node is None}
        """The arguments and constants that the backward pass reads."""
        self.sums_up_to = _sums_up_to(graph.nodes, flowing)
        """For each sum of cotangents, the last forward node whose contribution it includes.

        It belongs to a box only if the box covers that node too.
        """

    def of(self, box: Box) -> Derivative:
        start, end = box.first, box.last + 1
        equations = max(self._equations[end] - self._equations[start], 0)
        return Derivative(
            equations,
            self._recomputed[end] - self._recomputed[start],
            self._sums[end] - self._sums[start],
            self._saved[end] - self._saved[start],
            equations > 0 or box.kind == "pass" or self._flowing[end] > self._flowing[start],
        )

    def per_node(self, start: int, end: int) -> tuple[tuple[int, ...], ...]:
        """The counts that `of` adds up, for each node in a range."""
        return tuple([tuple(column[start:end]) for column in self._columns])

    def is_mirrored(self, box: Box) -> bool:
        """Whether a backward pass outside the box runs through it. It may take gradients itself."""
        return self._equations[box.last + 1] > self._equations[box.first]


def _sums_up_to(nodes: list[Node], flowing: list[int]) -> dict[int, int]:
    sums = [x for x in nodes if x.op == "add_any" and x.primal is not None]
    last_use: dict[Value, int] = {}
    for node in nodes if sums else ():
        if node.phase == "forward" and flowing[node.id]:
            for value in node.inputs:
                last_use[value] = node.id
    found: dict[int, int] = {}

    def origin(cotangent: Value) -> int:
        maker = cotangent.producer
        primal = None if maker is None else found.get(maker, nodes[maker].primal)
        return sys.maxsize if primal is None else primal

    for node in sums:
        if node.accumulates is None:
            found[node.id] = max(map(origin, node.inputs))
        elif node.accumulates.producer is None:  # Else it is paired with that producer, as input.
            found[node.id] = last_use.get(node.accumulates, sys.maxsize)
    return found


_known: "weakref.WeakKeyDictionary[Graph, BackwardIndex]" = weakref.WeakKeyDictionary()


def backward_of(graph: Graph) -> BackwardIndex:
    if graph not in _known:
        _known[graph] = BackwardIndex(graph)
    return _known[graph]
