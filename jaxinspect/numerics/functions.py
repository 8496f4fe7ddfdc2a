"""Compares a program with another that is written differently, and meant to be equal.

Both are evaluated in float64, where rounding cannot hide a small change or pass for one. If they
agree there and not as they really run, then one of them loses digits, and that one is searched.
"""

import math
from collections.abc import Callable, Sequence
from functools import cached_property
from typing import Any, NamedTuple

import numpy as np

from ..execute.frames import UnavailableError
from ..model import Value
from ..model.partings import ComparedResult, ComparedRun, Operand, Parting
from ..model.primitives import LOOPS
from ..model.progress import Progress
from . import conditioning, errors, reports
from .errors import on_host, tolerance_for
from .float64 import Float64
from .matching import NEAR, Fork, Matches, both_sketches, fork_of
from .origins import Cause, Pair, Reading
from .outcomes import BothValues, Candidate, Outcome, Steps, node_of, observed, value_at
from .sides import Side
from .sweeps import Observation, Place, Sketcher, Sweep, ancestors

_CONSTANTS = 4
"""Constants that are spelt differently, as in `x / 3` and `x * (1 / 3)`, differ by a spacing."""
_MARGIN = 4
_MOST_SEARCHES = 12


class _Evaluated:
    """One of the two programs, in float64 and as it really runs."""

    def __init__(self, candidate: Candidate, sketcher: Sketcher, progress: Progress) -> None:
        self.candidate, self.run, self.sketcher = candidate, candidate.run, sketcher
        self._progress = progress
        self.wide = Float64(self.run)
        self.sweep = self.swept((), self.run.graph.outputs)
        stepped = self.sweep.arrays
        if any(x is None for x in candidate.real):
            stepped = Side(self.run).frame(0).values(self.run.graph.outputs)
        self.real = candidate.results(stepped)

    def swept(self, place: Place, wanted: Sequence[Value]) -> Sweep:
        return Sweep(self.wide.frame(0).at(place), wanted, self.sketcher, self._progress)

    @cached_property
    def rounding(self) -> Pair:
        return Pair(Side(self.run), self.wide, self.run.graph.outputs, self._progress)


class _Results(NamedTuple):
    """A result of each program, by position."""

    row: ComparedResult
    ours: int
    theirs: int


class FunctionComparer:
    def __init__(
        self, ours: Candidate, theirs: Candidate, against: str, progress: Progress
    ) -> None:
        self.candidate, self._other, self._progress = ours, theirs, progress
        self.data = ComparedRun(ours.run.name, against, 0.0)
        self._twins: dict[Observation, Observation | None] = {}

    def outcome(self, sketcher: Sketcher = both_sketches, view: Any = None) -> Outcome:
        """`view` gives the part of one of our results that the other program computes."""
        self._view: Callable[[int, Any], Any] = view or (lambda _, array: array)
        self._ours = ours = _Evaluated(self.candidate, sketcher, self._progress)
        self._theirs = theirs = _Evaluated(self._other, both_sketches, self._progress)
        self.candidate.note_gaps(ours.sweep.arrays, ours.sweep)
        self._other.note_gaps(theirs.sweep.arrays, theirs.sweep)
        self.candidate.notes += self._other.notes
        eps = max((x.eps for side in (ours, theirs) for x in side.sweep.observations), default=0)
        pairs, mismatch = self._paired()
        judged = [(x, self._judge(x)) for x in pairs]
        if not (judged or mismatch):
            raise self.candidate.nothing_to_compare([*ours.sweep.arrays, *theirs.sweep.arrays])
        self._closeness = _CONSTANTS * min(max(eps, errors.EPS64 * 1e4), errors.EPS32)
        matches = Matches(ours.sweep, theirs.sweep, self._closeness)
        if changed := [x for x, verdict in judged if verdict == "changed"]:
            self.data.first = self._changed(changed, matches)
        elif rounded := [x for x, verdict in judged if verdict == "rounded"]:
            self.data.first = self._rounded(rounded)
        if mismatch:
            self.candidate.notes.insert(0, mismatch)
            self.data.first = self.data.first or Parting("structure", mismatch, math.nan)
        counterparts = {
            x: y for x in ours.sweep.observations if (y := matches.of(x)).distance < NEAR
        }
        self.data.errors = reports.errors_by_node(counterparts, lambda x: counterparts[x].distance)
        if (first := self.data.first) and first.node is not None and first.error == first.error:
            self.data.errors[first.node] = first.error
        others = {x: y.other for x, y in counterparts.items()} | self._twins
        graph, sweep, sides = ours.run.graph, ours.sweep, (ours.wide, theirs.wide)
        sweep.arrays = []

        def values_of(number: int, steps: Steps) -> BothValues:
            at = observed(graph, sweep, number, steps)
            array, other = value_at(sides[0], *at.key), others.get(at)
            return BothValues(array, other and _shaped(value_at(sides[1], *other.key), array))

        return self.candidate.outcome(self.data, values_of)

    def _paired(self) -> tuple[list[_Results], str]:
        """The results that can be compared, and a sentence about any that only one side has."""
        mine, yours = list(self.candidate.names), list(self._other.names)
        positions = {name: n for n, name in enumerate(yours)}
        pairs = [(n, positions[x]) for n, x in enumerate(mine) if x in positions]
        mismatch = ""
        if set(mine) != set(yours):
            odd = [f"only this side has `{x}`" for x in mine if x not in positions][:1]
            odd += [f"only the other has `{x}`" for x in yours if x not in mine][:1]
            mismatch = f"The results differ in structure: {', and '.join(odd)}."
            if not pairs and len(mine) == len(yours):
                pairs = [(n, n) for n in range(len(mine))]
                mismatch += " They were compared in the order of their leaves."
            elif not pairs:
                pairs = _nearest_pairs(self._ours.real, self._theirs.real)
                mismatch += " Each was compared with the nearest of its shape, if there is one."
        found = []
        for a, b in pairs:
            arrays = self._ours.real[a], self._theirs.real[b]
            if not any(isinstance(x, UnavailableError) for x in arrays):
                row = ComparedResult(mine[a], math.nan, False, node_of(self._ours.sweep.results[a]))
                self.data.results.append(row)
                found.append(_Results(row, a, b))
        return found, mismatch

    def _arrays(self, pair: _Results) -> tuple[Any, Any, Any, Any]:
        """Ours and theirs as they really are, then in float64."""
        ours, theirs = self._ours, self._theirs
        real, exact = (self._view(pair.ours, x[pair.ours]) for x in (ours.real, ours.sweep.arrays))
        return real, theirs.real[pair.theirs], exact, theirs.sweep.arrays[pair.theirs]

    def _judge(self, pair: _Results) -> str:
        """Give "changed" if they differ in exact arithmetic, "rounded" if only as they run."""
        a, b, exact_a, exact_b = self._arrays(pair)
        row = pair.row
        if np.shape(a) != np.shape(b):
            row.differs = True
            self.candidate.notes.append(
                f"`{row.name}` has the shape {np.shape(a)}, and {np.shape(b)} on the other side."
            )
            return "changed"
        row.error = errors.error_of(a, b)
        eps = [x.eps if x else 0.0 for x in self._observed(pair)]
        held = [errors.eps_of(x.dtype) for x in (a, b) if hasattr(x, "dtype")]
        tolerance = tolerance_for(max(min(eps), *held, 0.0))
        self.data.tolerance = max(self.data.tolerance, tolerance)
        if not row.error:
            return ""
        noise = max(errors.error_of(a, exact_a), errors.error_of(b, exact_b))
        change = errors.error_of(exact_a, exact_b)
        if change > max(_MARGIN * noise, _CONSTANTS * max(eps), 1e-10) or change == math.inf:
            row.differs = True
            return "changed"
        return "rounded" if row.error > tolerance else ""

    def _observed(self, pair: _Results) -> tuple[Observation | None, Observation | None]:
        return self._ours.sweep.results[pair.ours], self._theirs.sweep.results[pair.theirs]

    def _changed(self, pairs: Sequence[_Results], matches: Matches) -> Parting:
        mine, yours = ([*filter(None, x)] for x in zip(*map(self._observed, pairs), strict=True))
        if not mine:
            return Parting("different", f"`{pairs[0].row.name}` is a constant.", pairs[0].row.error)
        back = Matches(self._theirs.sweep, self._ours.sweep, self._closeness)
        fork = fork_of(matches, back, mine, yours)
        while inner := self._in_long_loops(fork):
            fork = inner
        self._twins = {} if fork.is_missing else {fork.ours: fork.theirs}
        return self._parting(fork, pairs[0].row)

    def _in_long_loops(self, fork: Fork) -> Fork | None:
        """Where both sides part in a compiled loop, bisect to the step, and match inside it."""
        sides, ends = (self._ours, self._theirs), (fork.ours, fork.theirs)
        nodes = [x.node for x in ends if x and x.node and x.node.op in LOOPS]
        if len(nodes) < 2 or fork.theirs is None or fork.is_missing:
            return None
        places = fork.ours.place, fork.theirs.place
        if any(
            x.value not in y.outputs for x, y in zip((fork.ours, fork.theirs), nodes, strict=True)
        ):
            return None
        with self._ours.wide.computing():
            triples = zip(sides, places, nodes, strict=True)
            loops = [x.wide.frame(0).at(place).loop(node) for x, place, node in triples]

            def has_parted(step: int) -> bool:
                ours, theirs = ([*map(errors.sketch_of, x.carry_at(step))] for x in loops)
                return any(all(x.distance(y) > self._closeness for y in theirs) for x in ours)

            low, high = 0, min(x.length for x in loops)
            if not high or has_parted(0):
                return None
            if not has_parted(high):  # Then only what the steps give out differs.
                a, b = (
                    value_at(x.wide, *y.key)
                    for x, y in zip(sides, (fork.ours, fork.theirs), strict=True)
                )
                if (
                    fork.ours.value in nodes[0].outputs[: len(loops[0].carried)]
                    or a.shape != b.shape
                ):
                    return None
                rows = np.abs(on_host(a) - on_host(b)).reshape(len(a), -1).max(1)
                bad = np.flatnonzero(~(rows <= self._closeness * np.abs(on_host(b)).max()))
                low = high = min(map(loops[0].row_of, bad.tolist()), default=0)
            while high - low > 1:
                middle = (low + high) // 2
                low, high = (low, middle) if has_parted(middle) else (middle, high)
        ours, theirs = (
            x.swept((*place, node.id, low), node.bodies[-1].outputs)
            for x, place, node in zip(sides, places, nodes, strict=True)
        )
        there, back = Matches(ours, theirs, self._closeness), Matches(theirs, ours, self._closeness)
        mine = [x for x in ours.results if x and there.of(x).distance > self._closeness]
        yours = [x for x in theirs.results if x and back.of(x).distance > self._closeness]
        return fork_of(there, back, mine, yours) if mine else None

    def _parting(self, fork: Fork, row: ComparedResult) -> Parting:
        graph, at, twin = self._ours.run.graph, fork.ours, fork.theirs
        ours = on_host(value_at(self._ours.wide, *at.key))
        theirs = _shaped(on_host(value_at(self._theirs.wide, *twin.key)), ours) if twin else None
        error, gives = math.nan, ""
        if theirs is not None and theirs.shape == ours.shape and ours.size:
            error, index = errors.error_of(ours, theirs), errors.worst_index(ours, theirs)
            texts = reports.texts_of(Reading(at.value, ours[index].item(), theirs[index].item()))
            its = f"its {reports.operation(twin.node)}" if twin and twin.node else "that"
            gives = f" Here it is {texts[0]}{reports.element(index)}, where {its} has {texts[1]}."
        op = reports.operation(at.node) if at.node else f"`{at.value.name or 'A captured array'}`"
        cause, message = (
            "different",
            f"{op} gives a value that the other side never computes.{gives}",
        )
        if at.node is None:
            cause, message = "argument", f"{op} is not among the arrays of the other side.{gives}"
        elif fork.is_reordered and math.isnan(row.error):
            cause, message = "shape", f"{op} gives the shape {at.value.shape}."
        elif fork.is_reordered:
            message = f"{op} gives the elements that the other side has, in another order.{gives}"
        elif fork.is_missing and twin and twin.node:
            more = reports.operation(twin.node)
            message = (
                f"Both compute this {op}, and then only the other side applies {more} to it.{gives}"
            )
        elif math.isnan(row.error) and not error:
            cause, message = "shape", f"{op} gives the same numbers in the shape {at.value.shape}."
        parting = reports.parting_at(graph, at.node, at.place, cause, message, error)
        parting.location = fork.location
        parting.other_location = twin.node.location if twin and twin.node else None
        if at.node and twin and twin.node and not fork.is_missing and at.node.op == twin.node.op:
            parting.operands = self._operands(at, twin)
        return parting

    def _operands(self, at: Observation, twin: Observation) -> list[Operand]:
        assert at.node
        assert twin.node
        readings = []
        for mine, yours in zip(at.node.inputs, twin.node.inputs, strict=False):
            if at.value not in at.node.outputs or twin.value not in twin.node.outputs:
                break
            a = on_host(value_at(self._ours.wide, at.place, mine))
            b = _shaped(on_host(value_at(self._theirs.wide, twin.place, yours)), a)
            if a.shape == b.shape and a.size:
                index = errors.worst_index(a, b)
                readings.append(Reading(mine, a[index].item(), b[index].item()))
        return reports.operands_of(self._ours.run.graph, readings)

    def _rounded(self, pairs: Sequence[_Results]) -> Parting | None:
        """They are equal in exact arithmetic. Search the side that is further from that."""
        found: Parting | None = None
        for number, pair in enumerate(pairs):
            a, b, exact_a, exact_b = self._arrays(pair)
            is_ours = errors.error_of(a, exact_a) >= errors.error_of(b, exact_b)
            side, position = (self._ours, pair.ours) if is_ours else (self._theirs, pair.theirs)
            at = side.rounding.ours.results[position]
            if at is None or (found and number >= _MOST_SEARCHES and side.rounding.is_noise(at)):
                continue
            parting = found if found and number >= _MOST_SEARCHES else self._lost_in(side, at, pair)
            if parting:
                pair.row.differs = True
                if not is_ours and parting is not found:
                    parting.message += f" This line is on the other side, in `{side.run.name}`."
                    parting.node = None
                found = found or parting
        return found

    def _lost_in(self, side: _Evaluated, at: Observation, pair: _Results) -> Parting | None:
        graph, equal = side.run.graph, "In exact arithmetic the two are equal."
        finest = min(x.eps if x else 0.0 for x in self._observed(pair))
        if at.eps > finest and pair.row.error <= tolerance_for(at.eps):
            first = ancestors([at], lambda x, _: x.eps > finest)[0]
            assert first.node
            message = (
                f"{equal} From {reports.operation(first.node)} on, one computes in "
                f"{first.value.dtype}, whose ordinary rounding explains the difference."
            )
            error = side.rounding.error(first) or 0.0
            return reports.parting_at(graph, first.node, first.place, "rounded", message, error)
        origin = side.rounding.origin_of(at)
        if origin.cause is Cause.NOISE and pair.row.error < math.inf:
            return None
        if pair.row.error < min(100 * tolerance_for(at.eps), 0.5) and at.value.type.is_inexact:
            position = side.rounding.ours.results.index(at)
            true = {graph.outputs[position]: (side.sweep.arrays[position], pair.row.error)}
            if not conditioning.unexplained(side.wide, true):
                return None
        return reports.parting_of(graph, origin, f"{equal} {reports.explanation(origin)}")


def _nearest_pairs(ours: Sequence[Any], theirs: Sequence[Any]) -> list[tuple[int, int]]:
    """By position, each array of the shorter list with the nearest of its shape in the other."""
    if len(ours) > len(theirs):
        return [(a, b) for b, a in _nearest_pairs(theirs, ours)]
    sketches = [*map(errors.sketch_of, theirs)]
    pairs = []
    for position, array in enumerate(ours):
        sketch = errors.sketch_of(array)
        alike = [n for n, x in enumerate(theirs) if np.shape(x) == np.shape(array)]
        if alike:
            pairs.append((position, min((sketch.distance(sketches[n]), n) for n in alike)[1]))
    return pairs


def _shaped(theirs: Any, ours: Any) -> Any:
    """With our shape, if it has as many elements."""
    return theirs.reshape(ours.shape) if theirs.size == ours.size else theirs
