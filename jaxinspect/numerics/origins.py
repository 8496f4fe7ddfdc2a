"""For two sides of one graph: the operation that makes an error, and how.

The search goes backward from a result, so it never blames an error that is masked or harmless.
It follows whole arrays, by their sketches, for as long as they differ. From there it follows one
element, since cancellation can ruin a few small elements and leave the array's norm as it was.
"""

import math
from collections import defaultdict
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field, replace
from enum import StrEnum
from functools import cached_property
from typing import Any, NamedTuple

import jax.numpy as jnp
import numpy as np

from ..execute import allowance
from ..execute.loops import Carry, Loop
from ..model import Node, Value
from ..model.primitives import LOOPS
from ..model.progress import Progress, silent
from . import errors
from .errors import Index, eps_of, gap_between, number_error, on_host, tolerance_for
from .sides import Side, SideFrame
from .sweeps import Observation, Place, Sweep, ancestors

ADDITIONS = frozenset({"add", "sub", "add_any"})
SUMS = frozenset({
    "reduce_sum", "psum", "dot_general", "cumsum", "conv_general_dilated", "scatter-add",
})  # fmt: skip
_PRODUCTS = frozenset({"cumprod", "reduce_prod"})
_THRESHOLDS = frozenset({
    "lt", "le", "gt", "ge", "eq", "ne", "floor", "ceil", "round", "sign", "argmax", "argmin",
    "sort", "top_k",
})  # fmt: skip
_MOST_HOPS, _MOST_ORIGINS = 300, 6
_HOPS_INTO_ROUNDING = 4
_ROUNDING = 16
"""An error of up to this many spacings is ordinary."""
_LEAST_TERMS = 4
_JUMP = 30
"""By how much one operation must multiply an error, to be its cause."""
_LEAST_CACHE = 16 * 2**20


class Cause(StrEnum):
    CANCELLATION = "cancellation"
    AMPLIFIED = "amplified"
    ROUNDED = "rounded"
    ACCUMULATED = "accumulated"
    OVERFLOW = "overflow"
    UNDERFLOW = "underflow"
    WRAPPED = "wrapped"
    INEXACT = "inexact"
    THRESHOLD = "threshold"
    GROWTH = "growth"
    STEPS = "steps"
    ARGUMENT = "argument"
    NOISE = "noise"
    """The true value is zero, so any rounding is all of the computed one. It is no difference."""


class Reading(NamedTuple):
    """One element of a value, on both sides."""

    value: Value
    ours: complex
    theirs: complex

    @property
    def error(self) -> float:
        return number_error(self.ours, self.theirs)


@dataclass
class Hop:
    """What one operation does to the error of one element."""

    at: Observation
    index: Index
    result: Reading
    operands: list[Reading] = field(default_factory=list)
    inherited: float = 0.0
    """The relative error of the operand that the result's error comes from."""
    made: complex = 0.0
    """The part of the result's error that its operands do not account for."""
    is_made: bool = False
    """Whether that is most of it."""
    is_cancelling: bool = False
    """Whether its terms are far larger than their sum."""

    @property
    def factor(self) -> float:
        floor = eps_of(self.at.value.dtype) if self.at.value.type.is_inexact else errors.EPS64
        return self.result.error / max(0.0 if self.is_made else self.inherited, floor)


@dataclass
class Origin:
    cause: Cause
    hop: Hop
    error: float
    """That of the whole array."""
    through: list[Node]
    """The operations that carry the error on to the result."""
    rounded_at: Node | None = None
    """Where the rounding was done that this operation brings to light."""


class Pair:
    """Two sides of one run, each swept once from the frame at `place`."""

    def __init__(
        self,
        ours: Side,
        theirs: Side,
        wanted: Sequence[Value],
        progress: Progress = silent,
        place: Place = (),
    ) -> None:
        self.sides, self._progress = (ours, theirs), progress
        self.theirs = Sweep(theirs.frame(0).at(place), wanted, progress=progress)
        self.ours = Sweep(ours.frame(0).at(place), wanted, progress=progress)
        self._origins: dict[tuple[Observation, float], Origin] = {}

    def error(self, at: Observation) -> float | None:
        """An estimate. None if the other side took another branch, or fewer steps."""
        other = self.theirs.by_key.get(at.key)
        return at.sketches[0].distance(other.sketches[0]) if other else None

    def _has_parted(self, at: Observation, least: float = 0.0) -> bool:
        error = self.error(at)
        return error is None or error > max(tolerance_for(at.spacing), least)

    def is_noise(self, at: Observation) -> bool:
        """Whether the whole array is zero in truth."""
        other = self.theirs.by_key.get(at.key)
        if other is None or self.error(at) == math.inf or not at.value.type.is_inexact:
            return False
        return _is_noise(at.sketches[0].norm, other.sketches[0].norm, at.eps)

    @cached_property
    def _frames(self) -> list[SideFrame]:
        largest = max(x.value.nbytes for x in self.ours.observations)
        return [side.frame(max(_LEAST_CACHE, 4 * largest)) for side in self.sides]

    def arrays(self, place: Place, value: Value) -> list[Any]:
        return [frame.at(place).value(value) for frame in self._frames]

    def first_not_finite(self, result: Observation) -> list[Observation]:
        """Where a value's NaNs or infinities begin, of those that only one side has."""
        spoiled = dict.fromkeys(ancestors([result], lambda x, _: self.error(x) == math.inf))
        return [x for x in spoiled if spoiled.keys().isdisjoint(x.sources)][:_MOST_ORIGINS]

    def origin_of(self, result: Observation, least: float = 0.0) -> Origin:
        """Why a value differs. An error below `least` is passed over, if a larger one follows."""
        if not self._has_parted(result):
            return self._from_element(result, least, may_jump=True)
        least = least if self._has_parted(result, least) else 0.0
        parted = ancestors([result], lambda x, _: self._has_parted(x, least))
        paired = {x for x in parted if self.error(x) is not None}
        inherits: set[Observation] = set()
        for at in parted:
            if any(x in paired or x in inherits for x in at.sources):
                inherits.add(at)
        starts = [x for x in parted if x in paired and x not in inherits]
        real = [x for x in starts if not (x.node and x.node.op in SUMS and self.is_noise(x))]
        found = None
        for start in real[:_MOST_ORIGINS]:
            if (start, least) not in self._origins:
                self._origins[start, least] = self._from_element(start, least, may_jump=True)
            found = self._origins[start, least]
            if found.cause is not Cause.NOISE or self.error(result) == math.inf:
                return replace(found, through=[*found.through, *_between(start, parted)])
        if real and len(real) <= _MOST_ORIGINS and result not in real and not self.is_noise(result):
            return self._from_element(result, least, may_jump=False)
        if self.error(result) == math.inf:
            return self._from_element(starts[0], least, may_jump=False)
        return found or Origin(Cause.NOISE, Hop(starts[0], (), Reading(result.value, 0, 0)), 0, [])

    def _from_element(self, start: Observation, least: float, may_jump: bool) -> Origin:
        arrays = self.arrays(*start.key)
        hops: list[Hop] = []
        following: tuple[Observation, Index] | None = start, errors.worst_index(*arrays)
        rounding_hops = 0
        while following and len(hops) < _MOST_HOPS and rounding_hops < _HOPS_INTO_ROUNDING:
            at, index = following
            self._progress(f"Following the error back from {start.value}", None)
            through = [x.at.node for x in hops if x.at.node]
            if may_jump and hops and self._has_parted(at, least):
                found = self.origin_of(at, least)
                return replace(found, through=[*found.through, *through[::-1]])
            if at.node in self.ours.compiled_loops and not _passes_rounding(hops):
                found = self._in_long_loop(at, index, least)
                return replace(found, through=[*found.through, *through[::-1]])
            hop, following = self._hop(at, index)
            hops.append(hop)
            rounding_hops += _passes_rounding(hops)
        return self._judged(hops, least)

    def _hop(self, at: Observation, index: Index) -> tuple[Hop, tuple[Observation, Index] | None]:
        """One operation's part in an error, and the element of an operand to go on from."""
        ours, theirs = map(on_host, self.arrays(*at.key))
        result = Reading(at.value, ours[index].item(), theirs[index].item())
        hop, node = Hop(at, index, result, inherited=result.error), at.node
        if node is None or node in self.ours.compiled_loops:
            return hop, None
        if self._frames[0].at(at.place[: 2 * _depth(at)]).is_entered(node):
            return hop, self._copied_from(at, result)
        given = [self.arrays(at.place, x) for x in node.inputs]
        numbers = [(on_host(a), on_host(b)) for a, b in given]
        places = [_feeding(node, index, ours.shape, *pair) for pair in numbers]
        hop.operands = [
            Reading(x, a[i].item(), b[i].item())
            for x, (a, b), i in zip(node.inputs, numbers, places, strict=True)
            if a.size
        ]
        differing = [n for n, pair in enumerate(numbers) if not np.array_equal(*pair, True)]

        def theirs_with(chosen: Sequence[int], change: Any = lambda x: x) -> complex:
            """The other side's operation, with our operands in the chosen positions."""
            operands = [change(pair[n not in chosen]) for n, pair in enumerate(given)]
            side, eqn = self.sides[1], self._frames[1].at(at.place).equation(node)
            with side.computing():
                found = side.apply(eqn, operands)[node.outputs.index(at.value)]
            return (
                complex(on_host(found)[index]) if np.iscomplexobj(ours) else on_host(found)[index]
            )

        local = theirs_with(differing) if differing else result.theirs
        hop.made = result.ours - local
        hop.is_made = 2 * gap_between(result.ours, local) >= gap_between(result.ours, result.theirs)
        if node.op in SUMS and at.value.type.is_inexact:
            terms = theirs_with([], lambda x: abs(x) if eps_of(x.dtype) else x)
            hop.is_cancelling = abs(terms) > _JUMP * abs(result.theirs)
        hop.is_cancelling |= node.op == "one_minus_square"
        if hop.is_made or not differing:
            hop.inherited = max((errors.norm_error(*numbers[n]) for n in differing), default=0.0)
            return hop, None
        effects = [
            gap_between(theirs_with([n]), result.theirs) for n in differing[1:] and differing
        ]
        chosen = differing[int(np.argmax(effects)) if effects else 0]
        a, b = numbers[chosen]
        copy = None if a.shape == ours.shape and node.op not in _MOVES else _find(a, b, result)
        place = places[chosen] if copy is None else copy
        hop.inherited = number_error(a[place], b[place])
        if node.op in SUMS:  # One element that is near zero says nothing of all the terms.
            hop.inherited = min(hop.inherited, max(errors.error_of(a, b), result.error))
        source = at.operands[chosen]
        is_tie = _is_threshold(node) and not (source and self._has_parted(source))
        return hop, (source, place) if source and not is_tie else None

    def _copied_from(self, at: Observation, result: Reading) -> tuple[Observation, Index] | None:
        """The element inside a loop or a branch that became this one, or the row's own array."""
        paired = [x for x in at.sources if self.error(x)]
        for source in sorted(paired, key=lambda x: -(self.error(x) or 0))[:_MOST_ORIGINS]:
            ours, theirs = map(on_host, self.arrays(*source.key))
            if (index := _find(ours, theirs, result)) is not None:
                return source, index
        return None

    def _judged(self, hops: list[Hop], least: float) -> Origin:
        """The earliest operation on the element's way that multiplies its error."""
        jumps = [x for x in hops if x.at.node and x.operands and x.factor >= _JUMP]
        grave = [x for x in jumps if x.result.error > max(tolerance_for(x.at.eps), least)]
        hop = grave[-1] if grave else max(jumps, key=lambda x: x.factor, default=None)
        last, rounded_at = hops[-1], None
        if hop and not (grave or hop.factor**2 * hop.at.eps > hops[0].result.error):
            hop = None  # It makes less than half of the digits' loss.
        if hop and last.at.value in self.sides[0].run.graph.inputs:
            return self._origin(Cause.ARGUMENT, last, hops, hop.at.node)
        if hop is None:
            return self._gradual(hops)
        cause = _cause_of(hop)
        if last.is_made and last is not hop and cause is not Cause.NOISE:
            rounded_at = last.at.node
            if _is_narrowing(last):
                return self._origin(Cause.ROUNDED, last, hops, hop.at.node)
        return self._origin(cause, hop, hops, rounded_at)

    def _gradual(self, hops: list[Hop], steps: int = 1) -> Origin:
        """An error that no one operation makes. `hops` may stand for so many steps of a loop."""
        first = hops[0]
        if first.at.node and first.at.node.op == "while" and len(hops) == 1:
            return self._origin(Cause.STEPS, first, hops, None)
        lines: dict[Any, list[Hop]] = defaultdict(list)
        for hop in hops:
            if hop.at.node and hop.at.node.op in ADDITIONS and hop.result.theirs:
                lines[hop.at.node.location].append(hop)
        for group in lines.values():
            drift = steps * abs(sum(x.made / x.result.theirs for x in group))
            is_enough = len(group) * steps >= _LEAST_TERMS and drift >= first.result.error / 4
            shares = (abs(x.made) >= min(abs(y.ours) for y in x.operands) / 100 for x in group)
            if is_enough and any(shares):
                return self._origin(Cause.ACCUMULATED, group[0], hops, None)
        # A long product multiplies the rounding of its factors by their number.
        product = next((x.at.node for x in hops if x.at.node and x.at.node.op in _PRODUCTS), None)
        last = hops[-1]
        is_rounding = last.at.node and (last.at.node.op in ADDITIONS or _is_narrowing(last))
        if product and last.is_made and is_rounding and steps == 1:
            return self._origin(Cause.ROUNDED, last, hops, product)
        own = next((x for x in hops if x.operands and x.inherited < x.result.error), first)
        return self._origin(Cause.GROWTH if own.at.node else Cause.ARGUMENT, own, hops, None)

    def _origin(self, cause: Cause, hop: Hop, hops: list[Hop], other: Node | None) -> Origin:
        later = hops[: next(n for n, x in enumerate(hops) if x is hop)]
        through = [x.at.node for x in reversed(later) if x.at.node]
        return Origin(cause, hop, errors.error_of(*self.arrays(*hop.at.key)), through, other)

    def _in_long_loop(self, at: Observation, index: Index, least: float) -> Origin:
        """Bisect to the step at which the carry parts, and search that step."""
        node = at.node
        assert node
        with self.sides[0].computing():
            ours = self._frames[0].at(at.place).loop(node)
        with self.sides[1].computing():
            theirs = self._frames[1].at(at.place).loop(node)
        body, position = node.bodies[-1], node.outputs.index(at.value)
        stop, tolerance = min(ours.length, theirs.length), max(tolerance_for(at.eps), least)
        if is_stacked := position >= len(body.carries):
            a, b = (on_host(x.outputs[position]) for x in (ours, theirs))
            gaps = np.abs(a - b).reshape(len(a), -1).max(1)
            bad = np.flatnonzero(~(gaps <= tolerance * np.abs(b).reshape(len(b), -1).max(1)))
            stop = min(map(ours.row_of, bad.tolist()), default=ours.row_of(index[0]))

        def worst(step: int) -> tuple[float, int]:
            carries = _carry(self.sides[0], ours, step), _carry(self.sides[1], theirs, step)
            found = map(errors.error_of, *carries)
            return max(((x, n) for n, x in enumerate(found)), default=(0.0, 0))

        def step_pair(limit: float) -> tuple["Pair", int]:
            low, high = 0, stop
            while high - low > 1:
                middle = (low + high) // 2
                low, high = (low, middle) if worst(middle)[0] > limit else (middle, high)
            wanted = [body.outputs[worst(high)[1]]]
            return Pair(*self.sides, wanted, self._progress, (*at.place, node.id, low)), low

        final = worst(stop)[0]
        if final > tolerance:
            pair, _ = step_pair(tolerance)
        elif is_stacked:
            place = (*at.place, node.id, stop)
            pair = Pair(*self.sides, [body.outputs[position]], self._progress, place)
        else:
            hop, _ = self._hop(at, index)
            cause = Cause.GROWTH if ours.length == theirs.length else Cause.STEPS
            return self._origin(cause, hop, [hop], None)
        [result] = pair.ours.results
        assert result
        found = pair.origin_of(result, least)
        if found.cause not in (Cause.GROWTH, Cause.ARGUMENT):
            return found
        # A sum that loses its terms shows most plainly late in the loop.
        late, step = step_pair(max(min(final, 2.0) / 2, tolerance))
        [result] = late.ours.results
        assert result
        later = late._gradual([*late._hops(result)], step + 1)
        if later.cause is Cause.ACCUMULATED and later.hop.at.node is not found.hop.at.node:
            return later
        is_sum = later.cause is Cause.ACCUMULATED
        return replace(found, cause=Cause.ACCUMULATED if is_sum else Cause.GROWTH)

    def _hops(self, start: Observation) -> Iterator[Hop]:
        following: tuple[Observation, Index] | None
        following = start, errors.worst_index(*self.arrays(*start.key))
        while following:
            hop, following = self._hop(*following)
            yield hop


_MOVES = frozenset({"transpose", "rev", "gather", "sort", "pad", "scatter", "dynamic_update_slice"})
"""Those that can give their operand's shape, with its elements in other places."""


def _carry(side: Side, loop: Loop, step: int) -> Carry:
    allowance.check()
    with side.computing():
        return loop.carry_at(step)


def _depth(at: Observation) -> int:
    """How many frames lie around its node. A row is observed inside the loop that it belongs to."""
    is_row = at.node is not None and at.node.op in LOOPS and at.value not in at.node.outputs
    return len(at.place) // 2 - is_row


def _between(start: Observation, parted: Sequence[Observation]) -> list[Node]:
    reached = {start}
    for at in parted:
        if not reached.isdisjoint(at.sources):
            reached.add(at)
    return [*dict.fromkeys(x.node for x in parted if x in reached and x.node and x is not start)]


def _passes_rounding(hops: Sequence[Hop]) -> bool:
    """Whether the search has come to an error that ordinary rounding explains."""
    eps = hops[-1].at.spacing if hops else 0.0
    return bool(hops) and hops[-1].inherited <= min(_ROUNDING * eps, tolerance_for(eps) / 4)


def _feeding(node: Node, index: Index, shape: Index, a: np.ndarray, b: np.ndarray) -> Index:
    """The element of an operand that most bears on one of the result."""
    if not a.size:
        return ()
    is_aligned = a.ndim == len(shape) and all(
        x in (1, y) for x, y in zip(a.shape, shape, strict=True)
    )
    if is_aligned and node.op not in SUMS and not node.op.startswith("cum"):
        return tuple(i if size > 1 else 0 for i, size in zip(index, a.shape, strict=True))
    if np.array_equal(a, b, equal_nan=True):
        return tuple(map(int, np.unravel_index(np.argmax(np.abs(a)), a.shape)))
    return errors.worst_index(a, b)


def _find(a: np.ndarray, b: np.ndarray, wanted: Reading) -> Index | None:
    """Where two arrays hold just these two numbers."""

    def holds(x: np.ndarray, number: complex) -> Any:
        return x == number if number == number else np.isnan(x)

    places = np.flatnonzero(holds(a, wanted.ours) & holds(b, wanted.theirs))
    return tuple(map(int, np.unravel_index(places[0], a.shape))) if places.size else None


def _is_noise(ours: float, theirs: float, eps: float) -> bool:
    """Whether float64's value is as near to zero, for its spacing, as ours is for its own."""
    return eps > errors.EPS64 and theirs < ours * 1000 * errors.EPS64 / eps


def _is_threshold(node: Node) -> bool:
    is_truncation = node.op == "convert_element_type" and node.inputs[0].type.is_inexact
    return node.op in _THRESHOLDS or (is_truncation and not node.outputs[0].type.is_inexact)


def _is_narrowing(hop: Hop) -> bool:
    node = hop.at.node
    if node is None or node.op not in ("convert_element_type", "reduce_precision", "iota"):
        return False
    return hop.at.value.type.is_inexact and (
        eps_of(hop.at.value.dtype) > errors.EPS32 or not all(x.type.is_inexact for x in node.inputs)
    )


def _cause_of(hop: Hop) -> Cause:
    node, (value, ours, theirs) = hop.at.node, hop.result
    assert node
    if not hop.is_made and _is_threshold(node):
        return Cause.THRESHOLD
    if not value.type.is_inexact:
        return Cause.WRAPPED if hop.is_made else Cause.AMPLIFIED
    limits, local = jnp.finfo(value.dtype), ours - hop.made
    if hop.is_made and not np.isfinite(ours) and not abs(theirs) <= float(limits.max):
        return Cause.OVERFLOW
    has_flushed_terms = ours == 0 and node.op in SUMS and not hop.is_cancelling
    if hop.is_made and 0 < abs(local) < float(limits.tiny) * (_JUMP if has_flushed_terms else 1):
        return Cause.UNDERFLOW
    if (node.op in ADDITIONS and not hop.is_made) or hop.is_cancelling:
        is_noise = _is_noise(abs(ours), abs(theirs), hop.at.eps)
        return Cause.NOISE if is_noise else Cause.CANCELLATION
    if hop.is_made:
        return Cause.ACCUMULATED if node.op in SUMS else Cause.INEXACT
    return Cause.AMPLIFIED
