"""Finds which node of one graph corresponds to which of another.

Boxes are matched by what they do, level by level, so an inserted layer shifts nothing after it.
"""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import Literal

from ..model import Graph, Node
from ..render.box import Box
from ..render.scene import describe
from .changes import likeness
from .outlines import ADJUSTMENTS, BoxedGraph, is_opaque
from .sequences import Pair, align, gaps

Members = Sequence[tuple[Box, str]]

LEAST_LIKENESS = 0.5
"""The share of operations that two functions with other names must have in common to be matched."""


@dataclass(frozen=True)
class Match:
    """Neighbouring boxes of the first graph, and those in their place in the second."""

    kind: Literal["equal", "similar", "regrouped", "unrelated"]
    """The first two are of one box each. "regrouped" is the same operations in other functions.
    Either side of "unrelated" may be empty."""
    before: list[Box]
    after: list[Box]
    name: str = ""
    """That of the one box in the second graph, numbered if it is one of several equal ones."""


class Alignment:
    """How two graphs correspond, as matches of boxes and as pairs of nodes."""

    def __init__(self, before: Graph, after: Graph) -> None:
        with_digests = before.has_digests and after.has_digests
        self.before, self.after = BoxedGraph(before, with_digests), BoxedGraph(after, with_digests)
        self._matches: dict[tuple[Box, Box], list[Match]] = {}

    @cached_property
    def pairs(self) -> list[tuple[Node, Node]]:
        """The nodes that correspond, in order. They do the same operation, perhaps on other types.

        Nodes of a backward pass are among them only if the graphs have the same operations.
        """
        before, after = self.before, self.after
        if [x.op for x in before.graph.nodes] == [x.op for x in after.graph.nodes]:
            return list(zip(before.graph.nodes, after.graph.nodes, strict=True))
        if before.ops == after.ops:
            return list(zip(before.nodes, after.nodes, strict=True))
        places = self._places_inside(before.root, after.root)
        return [(before.nodes[i], after.nodes[j]) for i, j in places]

    def matches_inside(self, old: Box, new: Box) -> list[Match]:
        """How the children of two corresponding boxes match, in order."""
        if (old, new) not in self._matches:
            members = self.before.members(old), self.after.members(new)
            self._matches[old, new] = list(self._match_members(*members))
        return self._matches[old, new]

    def places_in_operation(self, old: Box, new: Box) -> list[Pair] | None:
        """Pairs the nodes of two boxes such as `softmax`, by their indices in `BoxedGraph.nodes`.

        None if they do other operations, beyond the conversions that other types call for.
        """
        before, after = self.before, self.after
        a, b = before.span(old), after.span(new)
        was, now = list(range(a.start, a.stop)), list(range(b.start, b.stop))
        is_retyped = has_other_inputs(old, new) or has_other_result(old, new)
        if is_retyped and before.ops[a] != after.ops[b]:
            was = [i for i in was if before.ops[i] not in ADJUSTMENTS]
            now = [j for j in now if after.ops[j] not in ADJUSTMENTS]
        is_same = [before.ops[i] for i in was] == [after.ops[j] for j in now]
        return list(zip(was, now, strict=True)) if is_same else None

    def _places_inside(self, old: Box, new: Box) -> Iterator[Pair]:
        for match in self.matches_inside(old, new):
            if match.kind == "unrelated":
                continue
            a, b = self.before.span(*match.before), self.after.span(*match.after)
            one, other = match.before[0], match.after[0]
            if match.kind != "similar":
                yield from zip(range(a.start, a.stop), range(b.start, b.stop), strict=True)
            elif (is_opaque(one) or is_opaque(other)) and (
                places := self.places_in_operation(one, other)
            ):
                yield from places
            elif one.children and other.children:
                if one.node and other.node:  # A call or a loop, whose children are its body.
                    yield a.start, b.start
                yield from self._places_inside(one, other)

    def _match_members(self, old: Members, new: Members) -> Iterator[Match]:
        keys = [self.before.keys(x) for x, _ in old], [self.after.keys(x) for x, _ in new]
        pairs = align(*keys)
        between = gaps(pairs, (len(old), len(new)))
        for (gone, come), pair in zip(between, [*pairs, None], strict=True):
            yield from self._match_gap(old[gone], new[come])
            if pair:
                (one, _), (other, name) = old[pair[0]], new[pair[1]]
                is_equal = keys[0][pair[0]][-1] == keys[1][pair[1]][-1]
                yield Match("equal" if is_equal else "similar", [one], [other], name)

    def _match_gap(self, gone: Members, come: Members) -> Iterator[Match]:
        """Matches the boxes between two pairs, which share neither a name nor their contents."""
        old, new = [box for box, _ in gone], [box for box, _ in come]
        if old and new and self.before.contents(old) == self.after.contents(new):
            yield Match("regrouped", old, new)
            return
        was = self.before.ops[self.before.span(*old)] if old else ()
        now = self.after.ops[self.after.span(*new)] if new else ()
        is_alike = likeness(was, now) >= LEAST_LIKENESS
        if is_alike and len(old) == len(new) and not any(map(is_opaque, old + new)):
            for one, (other, name) in zip(old, come, strict=True):  # Renamed, and edited too.
                yield Match("similar", [one], [other], name)
        elif is_alike and _is_one_function(old):  # Moved out of a function, and edited too.
            yield from self._match_members(self.before.members(old[0]), come)
        elif is_alike and _is_one_function(new):
            yield from self._match_members(gone, self.after.members(new[0]))
        elif old or new:
            yield Match("unrelated", old, new)


def has_other_inputs(old: Box, new: Box) -> bool:
    was, now = ([(x.shape, x.dtype, x.type.weak) for x in box.inputs] for box in (old, new))
    return was != now


def has_other_result(old: Box, new: Box) -> bool:
    """Whether both have a result, and the first is of another type."""
    was, now = old.outputs[:1], new.outputs[:1]
    return bool(was and now) and describe(was) != describe(now)


def _is_one_function(boxes: Sequence[Box]) -> bool:
    return len(boxes) == 1 and boxes[0].kind in ("function", "scope") and not boxes[0].node
