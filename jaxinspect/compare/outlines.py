"""A graph's boxes, with what they do but not the lines that they came from."""

import re
from collections.abc import Hashable, Iterator, Sequence
from itertools import accumulate

from ..model import Graph, Node
from ..model.primitives import CONTROL_FLOW
from ..render.box import Box
from ..render.grouping import group
from .dataflow import Dataflow
from .sequences import Keys
from .settings import Settings, settings_of

ADJUSTMENTS = ("convert_element_type", "broadcast_in_dim")
"""An operation on other types may do more of these, or fewer."""
_NUMBER = re.compile(r"\d+")


def stem_of(name: str) -> str:
    """The name without its numbers.

    Inserting `Dense_1` or `blocks[1]` renumbers those after it.
    """
    return _NUMBER.sub("#", name)


class BoxedGraph:
    """A graph's boxes and forward nodes, in the form that alignment needs.

    A backward pass follows from its forward pass, so it is left out, with what it saves.
    """

    def __init__(self, graph: Graph, with_digests: bool) -> None:
        self.graph, self.root, self.with_digests = graph, group(graph), with_digests
        self.flow = Dataflow(graph, with_digests)
        # The box of a plain gradient is its forward pass alone.
        is_kept = [node.role != "residual" and node.id <= self.root.last for node in graph.nodes]
        self._has_backward = any(node.phase == "backward" for node in graph.nodes)
        self._passes = list(_passes(self.root))
        for box in self._passes:
            is_kept[box.first : box.last + 1] = [False] * box.size
        self._kept_before = [0, *accumulate(is_kept)]
        self.nodes = [node for node in graph.nodes if is_kept[node.id]]
        self.ops = tuple([node.op for node in self.nodes])
        self.types = tuple(map(types_of, self.nodes))
        self.settings = tuple(map(self._settings_of, self.nodes))

    def _settings_of(self, node: Node) -> Settings:
        settings = settings_of(node, self.with_digests)
        if node.op in CONTROL_FLOW and not self._has_backward:  # Else it returns what it saves too.
            return *settings, ("results", str(len(node.outputs)))
        return settings

    def span(self, *boxes: Box) -> slice:
        """Where the nodes of neighbouring boxes are in `nodes`, and in the tuples beside it."""
        return slice(self._kept_before[boxes[0].first], self._kept_before[boxes[-1].last + 1])

    def size(self, box: Box) -> int:
        return self._kept_before[box.last + 1] - self._kept_before[box.first]

    def is_update(self, box: Box) -> bool:
        """Whether it comes after every backward pass, as an optimiser's work does."""
        return bool(self._passes) and box.first > self._passes[-1].last

    def members(self, box: Box) -> list[tuple[Box, str]]:
        """A box's children with their names, as they were before equal ones were folded."""
        return [member for member in _unfolded(box, "") if self.size(member[0])]

    def contents(self, boxes: Sequence[Box]) -> Hashable:
        span = self.span(*boxes)
        return self.ops[span], self.types[span], self.settings[span]

    def keys(self, box: Box) -> Keys:
        name, line = stem_of(box.stem or box.label), box.location and box.location.text
        return name, (name, line), hash(self.ops[self.span(box)]), hash(self.contents([box]))


def types_of(node: Node) -> Hashable:
    """The shapes and dtypes of a node's operands and results.

    A call's own types are left out: they vary with what it saves, and its body has the rest.
    """
    values = () if node.bodies else (*node.inputs, *node.outputs)
    return tuple([(value.type.shape, value.type.dtype) for value in values])


def is_opaque(box: Box) -> bool:
    """Whether it is one operation to the user, such as `softmax`."""
    is_jnp = box.kind == "operation" and all(x.location == box.location for x in box.children)
    return is_jnp or not box.children


def _passes(box: Box) -> Iterator[Box]:
    for child in box.children:
        if child.kind == "pass":
            yield child
        elif child.children:
            yield from _passes(child)


def _unfolded(box: Box, suffix: str) -> Iterator[tuple[Box, str]]:
    for number, child in enumerate(box.children):
        own = f" #{number}" if box.kind == "repeat" and not child.stem else suffix
        if child.kind in ("repeat", "part"):
            yield from _unfolded(child, own)
        else:
            yield child, child.label + ("" if is_opaque(child) else own)
