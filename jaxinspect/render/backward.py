"""What the backward pass does for each box of the forward pass."""

from bisect import bisect_left, bisect_right
from dataclasses import dataclass
from itertools import accumulate

from ..model import Graph, Node
from .box import Box


@dataclass(frozen=True, slots=True)
class Derivative:
    """The backward side of one box."""

    nodes: list[Node]
    saved: int
    """The bytes that the box computes and the backward pass reads."""
    has_flow: bool

    @property
    def recomputed(self) -> int:
        return sum(node.role == "recomputed" for node in self.nodes)

    @property
    def sums(self) -> int:
        return sum(node.role == "accumulation" for node in self.nodes)


class Backward:
    """A box covers a range of node ids, so each question is a search in a sorted list."""

    def __init__(self, graph: Graph) -> None:
        paired = sorted((node.primal, node.id) for node in graph.nodes if node.primal is not None)
        self._primals = [primal for primal, _ in paired]
        self._nodes = [graph.nodes[number] for _, number in paired]
        made = sorted((x.node, x.nbytes) for x in graph.residuals if x.node is not None)
        self._makers = [node for node, _ in made]
        self._totals = [0, *accumulate(nbytes for _, nbytes in made)]
        self._passes = [node.id for node in graph.nodes if node.phase == "backward"]
        self._flowing = [x.id for x in graph.nodes if any(y.has_gradient for y in x.outputs)]
        self.given = {residual.value for residual in graph.residuals if residual.node is None}
        """The arguments and constants that the backward pass reads."""

    def of(self, box: Box) -> Derivative:
        start, end = _span(self._primals, box)
        first, last = _span(self._makers, box)
        has_flow = end > start or _count(self._flowing, box) > 0
        return Derivative(
            self._nodes[start:end], self._totals[last] - self._totals[first], has_flow
        )

    def is_mirrored(self, box: Box) -> bool:
        """Whether a box lies wholly within a forward pass that has a backward one."""
        return _count(self._primals, box) > 0 and not _count(self._passes, box)


def _span(ids: list[int], box: Box) -> tuple[int, int]:
    return bisect_left(ids, box.first), bisect_right(ids, box.last)


def _count(ids: list[int], box: Box) -> int:
    start, end = _span(ids, box)
    return end - start
