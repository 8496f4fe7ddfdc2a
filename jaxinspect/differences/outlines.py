"""A graph's boxes, with what they do but not the lines that they came from."""

import re
from collections.abc import Hashable, Iterator, Sequence
from itertools import accumulate

from ..model import Graph, Node
from ..render.box import Box
from ..render.calls import call_labels
from ..render.grouping import group
from .alignment import Keys

_NUMBER = re.compile(r"\d+")


def stem_of(name: str) -> str:
    """Inserting `Dense_1` or `blocks[1]` renumbers those after it."""
    return _NUMBER.sub("#", name)


class Outline:
    """A backward pass follows from its forward pass, so it is left out, with what it saves."""

    def __init__(self, graph: Graph) -> None:
        self.graph, self.root = graph, group(graph)
        is_kept = [node.role != "residual" for node in graph.nodes]
        self._passes = list(_passes(self.root))
        for box in self._passes:
            is_kept[box.first : box.last + 1] = [False] * box.size
        self._kept_before = [0, *accumulate(is_kept)]
        self.nodes = [node for node in graph.nodes if is_kept[node.id]]
        self.ops = tuple([node.op for node in self.nodes])
        self.types = tuple(map(types_of, self.nodes))
        self.settings = tuple(map(settings_of, self.nodes))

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
    """A call's own types are left out: they vary with what it saves, and its body has the rest."""
    values = () if node.bodies else (*node.inputs, *node.outputs)
    return tuple([(value.type.shape, value.type.dtype) for value in values])


def settings_of(node: Node) -> tuple[str, ...]:
    if node.bodies:
        label, caption = call_labels(node)
        return (caption or label,)
    return (node.params, *[value.literal for value in node.inputs if value.literal])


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
            yield child, child.label + own * (not is_opaque(child))
