"""What the backward pass does for each box of the forward pass."""

import weakref
from itertools import accumulate
from typing import NamedTuple

from ..model import Graph
from .box import Box


class Derivative(NamedTuple):
    """The backward side of one box."""

    equations: int
    recomputed: int
    sums: int
    saved: int
    """The bytes that the box computes and the backward pass reads."""
    has_flow: bool


class Backward:
    """A box covers a range of node ids, so each answer is a difference of running totals."""

    def __init__(self, graph: Graph) -> None:
        columns = [[0] * len(graph.nodes) for _ in range(5)]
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

    def is_mirrored(self, box: Box) -> bool:
        """Whether a backward pass outside the box runs through it. It may take gradients itself."""
        return self._equations[box.last + 1] > self._equations[box.first]


_known: "weakref.WeakKeyDictionary[Graph, Backward]" = weakref.WeakKeyDictionary()


def backward_of(graph: Graph) -> Backward:
    if graph not in _known:
        _known[graph] = Backward(graph)
    return _known[graph]
