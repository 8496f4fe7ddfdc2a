"""For two different graphs: the first value of one that the other never computes.

Values are matched by their contents, so names, order, loops and helper functions do not matter.
Only a value that leads to a differing result, with no matched value on the way, can be blamed.
"""

import math
from collections import defaultdict
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np

from ..model import Location, Node
from .errors import Sketch, sketch_of
from .sweeps import Observation, Sweep, ancestors

IN_ORDER, SORTED = 0, 1
NEAR = 0.5
"""A value that is further than this from all of the other side's has no counterpart."""
_SLIGHT = 0.1
_NEIGHBOURS = 24
_EXACT = 1e-11
_INHERITED = 30
"""An operand accounts for an error of up to this many times its own."""


def both_sketches(array: Any) -> tuple[Sketch, ...]:
    """In order, then sorted. A sketcher may give more such pairs, for parts of the array."""
    return sketch_of(array), sketch_of(array, is_sorted=True)


class Match(NamedTuple):
    distance: float
    other: Observation | None


class _Shelf:
    """Sketches of one size and kind, sorted by one projection, so that near ones lie together."""

    def __init__(self, entries: Sequence[tuple[Sketch, Observation]]) -> None:
        self._axis = np.linspace(1, 2, len(entries[0][0].sums))
        sums = np.array([x.sums for x, _ in entries])
        order = np.argsort(sums @ self._axis, kind="stable")
        self._sums, self._keys = sums[order], (sums @ self._axis)[order]
        self._norms = np.array([x.norm for x, _ in entries])[order]
        self._owners = [entries[n][1] for n in order]

    def nearest(self, sketch: Sketch) -> Match:
        middle = int(self._keys.searchsorted(sketch.sums @ self._axis))
        near = slice(max(middle - _NEIGHBOURS, 0), middle + _NEIGHBOURS)
        gaps = np.linalg.norm(self._sums[near] - sketch.sums, axis=1)
        distances = gaps / np.maximum(self._norms[near], max(sketch.norm, 1e-300))
        best = int(np.argmin(distances))
        return Match(float(distances[best]), self._owners[near.start + best])


class Catalogue:
    """The values of one side, to be looked up by their contents."""

    def __init__(self, observations: Sequence[Observation]) -> None:
        self._observations = observations
        groups: dict[Any, list[tuple[Sketch, Observation]]] = defaultdict(list)
        for at in observations:
            for number, sketch in enumerate(at.sketches):
                groups[number % 2, sketch.size, sketch.holes].append((sketch, at))
        self._shelves = {key: _Shelf(entries) for key, entries in groups.items()}

    def nearest(self, sketches: Sequence[Sketch], kind: int, guess: int | None = None) -> Match:
        """`guess` is the number of an observation that may be the counterpart."""
        found = [Match(math.inf, None)]
        for sketch in sketches[kind::2]:
            for at in self._observations[guess : guess + 2] if guess is not None else ():
                found += [Match(sketch.distance(x), at) for x in at.sketches[kind::2]]
            if shelf := self._shelves.get((kind, sketch.size, sketch.holes)):
                found.append(shelf.nearest(sketch))
        return min(found, key=lambda x: x.distance)


class Matches:
    """For each value of one side, the nearest of the other's."""

    def __init__(self, ours: Sweep, theirs: Sweep, tolerance: float) -> None:
        self._catalogue, self.tolerance = Catalogue(theirs.observations), tolerance
        self._observations = ours.observations
        self._found: dict[tuple[Observation, int], Match] = {}
        guess = 0
        for at in ours.observations:
            match = self._found[at, IN_ORDER] = self._catalogue.nearest(
                at.sketches, IN_ORDER, guess
            )
            is_next = match.other is not None and match.distance < NEAR and not at.is_constant
            guess = match.other.number + 1 if is_next and match.other else guess + 1

    def of(self, at: Observation, kind: int = IN_ORDER) -> Match:
        if (at, kind) not in self._found:
            self._found[at, kind] = self._catalogue.nearest(at.sketches, kind)
        return self._found[at, kind]

    def distance(self, at: Observation, kind: int) -> float:
        in_order = self.of(at).distance
        return in_order if in_order <= _EXACT else min(in_order, self.of(at, kind).distance)

    def unmatched(self, results: Iterable[Observation], kind: int) -> list[Observation]:
        """The results, and the values without a match that they come of."""

        def has_parted(source: Observation, reader: Observation) -> bool:
            passed_on = max(self.distance(reader, kind) / _INHERITED, _EXACT)
            return self.distance(source, kind) > min(self.tolerance, passed_on)

        return ancestors(results, has_parted)

    def suspects(
        self, unmatched: Sequence[Observation], results: Sequence[Observation]
    ) -> list[Observation]:
        """Those of the unmatched values that can be the first to differ.

        A backward pass reads values from all over the forward pass, among them those of lines that
        are only written in another way. So a forward value must lead to an unmatched end of its
        own pass.
        """
        if all(map(_is_forward, unmatched)):
            return list(unmatched)
        read = {x for at in self._observations if _is_forward(at) for x in at.sources}
        within = set(unmatched)
        # The last values of a loss are ends too, though its gradient does not read them.
        ends = [
            x
            for x in self._observations
            if _is_forward(x) and (x in results or x not in read)
            if x in within or self.distance(x, SORTED) > self.tolerance
        ]
        forward = [x for x in self.unmatched(ends, SORTED) if x in within]
        return [*forward, *(x for x in unmatched if x.node and x.node.phase == "backward")] or [
            *unmatched
        ]


@dataclass
class Fork:
    """Where two programs part."""

    ours: Observation
    theirs: Observation | None
    location: Location | None
    """Of our side. If the other does one thing more, the line that lacks it."""
    is_missing: bool = False
    """Whether the other side does an operation on `ours` that this one does not."""
    is_reordered: bool = False
    """Whether the other side has the same elements in another order."""


def fork_of(
    ours: Matches, theirs: Matches, results: Sequence[Observation], others: Sequence[Observation]
) -> Fork:
    """`results` and `others` are the results that differ, on each side."""
    mine, yours = ours.unmatched(results, SORTED), theirs.unmatched(others, SORTED)
    first = _first_computed(ours.suspects(mine, results))
    twin = _twin_of(first, ours, theirs.suspects(yours, others), set(mine))
    first = _undone_before(first, twin, ours) or first
    # A layout matters only once an operation gives other numbers for it.
    moved = _misfed(first, twin, ours)
    if moved or (ours.distance(first, SORTED) <= ours.tolerance and _is_reordered(first, ours)):
        chain = ancestors(moved or [first], lambda x, _: _is_reordered(x, ours))
        start = _first_computed(chain)
        if start.node:
            other = ours.of(start, SORTED).other if _is_reordered(start, ours) else twin
            return Fork(start, other, _location(start), is_reordered=True)
    if missing := _missing_before(first, twin, theirs, yours):
        return missing
    # An operation that only this side does is measured against the value that it changes a little.
    distance, nearest = ours.of(first)
    if twin and _op(twin) != _op(first) and distance < _SLIGHT:
        is_far = min(map(twin.sketches[IN_ORDER].distance, first.sketches[::2])) > NEAR
        if is_far:
            return Fork(first, nearest, _location(first))
    unmatched = set(mine)
    # The same operation on both sides passes the blame to the constant or argument that differs.
    while twin and first.node and _op(twin) == _op(first):
        pairs = zip(first.operands, twin.operands, strict=False)
        behind = next(((x, y) for x, y in pairs if x in unmatched and y), None)
        if behind is None or behind[0] is None:
            break
        first, twin = behind[0], behind[1]
    return Fork(first, twin, _location(first))


def _is_forward(at: Observation) -> bool:
    return at.node is None or (at.node.phase == "forward" and at.node.role != "residual")


def _op(at: Observation) -> str:
    return at.node.op if at.node else ""


def _location(at: Observation) -> Location | None:
    return at.node.location if at.node else None


def _first_computed(found: Sequence[Observation]) -> Observation:
    """The first that comes of an argument. Constants and weights can be laid out in any way."""
    computed = (x for x in found if x.node and not x.is_constant and not _is_row(x))
    return next(computed, next((x for x in found if x.node), found[0]))


def _is_row(at: Observation) -> bool:
    return at.node is not None and at.value not in at.node.outputs


def _are_equal(one: Observation, other: Observation, tolerance: float, kind: int = SORTED) -> bool:
    pairs = ((x, y) for x in one.sketches[kind::2] for y in other.sketches[kind::2])
    return any(x.distance(y) <= tolerance for x, y in pairs)


def _twin_of(
    first: Observation, matches: Matches, yours: Sequence[Observation], mine: set[Observation]
) -> Observation | None:
    """The other side's first unmatched operation on the same operands, or else its first."""
    shared = [x for x in first.sources if x not in mine and not x.is_constant]
    computed = [x for x in yours if x.node and not x.is_constant and not _is_row(x)]
    for other in computed[:200]:
        if any(_are_equal(x, y, matches.tolerance) for x in shared for y in other.sources):
            return other
    return next(iter(computed or yours), None)


def _undone_before(
    first: Observation, twin: Observation | None, matches: Matches
) -> Observation | None:
    """An earlier operation on the twin's very operands, whose change a later line undid in part."""
    theirs = [x for x in twin.sources if not x.is_constant] if twin else []
    if len(theirs) < 2:
        return None
    for at in reversed(ancestors([first], lambda *_: True)):
        if len(at.sources) == len(theirs) and matches.distance(at, SORTED) > matches.tolerance:
            pairs = zip(at.sources, theirs, strict=True)
            if all(_are_equal(x, y, matches.tolerance) for x, y in pairs):
                return at
    return None


def _is_reordered(at: Observation, matches: Matches) -> bool:
    return matches.distance(at, SORTED) <= matches.tolerance < matches.of(at).distance


def _misfed(first: Observation, twin: Observation | None, matches: Matches) -> list[Observation]:
    """If both do one operation on the same elements, the operands that are in another order."""
    if not (twin and first.node and twin.node) or _signature(first.node) != _signature(twin.node):
        return []
    pairs = [*zip(first.sources, twin.sources, strict=False)]
    if not all(_are_equal(x, y, matches.tolerance) for x, y in pairs):
        return []
    return [x for x, y in pairs if not _are_equal(x, y, matches.tolerance, IN_ORDER)]


def _signature(node: Node) -> tuple[Any, ...]:
    return node.op, node.params, [x.literal or x.shape for x in node.inputs]


def _missing_before(
    first: Observation, twin: Observation | None, back: Matches, yours: Sequence[Observation]
) -> Fork | None:
    """If the other side does something more to a value that both have: the line that lacks it."""
    if not (twin and twin.node and first.node):
        return None
    for theirs in twin.sources:
        distance, ours = back.of(theirs)
        if not (ours and ours.node and theirs.node) or distance > back.tolerance:
            continue
        pairs = zip(_stack_of(theirs.node), _stack_of(ours.node), strict=False)
        line = next((y for x, y in pairs if x == twin.node.location), None)
        # What it gives is more like that value than like our next one.
        gaps = [min(map(twin.sketches[IN_ORDER].distance, x.sketches[::2])) for x in (ours, first)]
        # And our next one is no smaller a change to it, which would make that the extra one.
        ours_changes = first.sketches[IN_ORDER].distance(ours.sketches[IN_ORDER])
        is_small = gaps[0] < min(gaps[1], ours_changes, NEAR)
        if line and (is_small or _comes_later(first.node, twin, yours)):
            return Fork(ours, twin, line, is_missing=True)
    return None


def _comes_later(node: Node, twin: Observation, yours: Sequence[Observation]) -> bool:
    """Whether the other side does our operation on the result of the twin's line."""
    assert twin.node
    after = {twin}
    for other in yours if _signature(node) != _signature(twin.node) else ():
        if other is twin or after.isdisjoint(other.sources) or other.node is None:
            continue
        if other.node.location == twin.node.location:
            after.add(other)
        elif _signature(other.node) == _signature(node):
            return True
    return False


def _stack_of(node: Node) -> list[Location | None]:
    """Its line, then the lines that called its function."""
    lines, call = [node.location], node.call
    while call.parent:
        lines.append(call.location)
        call = call.parent
    return [*dict.fromkeys(lines)]
