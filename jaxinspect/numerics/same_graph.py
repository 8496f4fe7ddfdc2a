"""Compares a program with itself: in float64, one operation at a time, or on another device."""

import math
import re
from collections.abc import Callable, Iterator, Sequence
from functools import cached_property
from typing import Any, NamedTuple

import numpy as np

from ..execute.frames import UnavailableError
from ..execute.runs import Run
from ..model import Node, Value
from ..model.partings import ComparedResult, ComparedRun, Parting
from ..model.progress import Progress
from ..pysource.sites import at_user
from ..render.partings import error_text
from ..runtime.devices import label_of
from . import conditioning, errors, fusion, products, reports, shards
from .errors import tolerance_for
from .float64 import Float64, narrowed
from .origins import Cause, Origin, Pair
from .outcomes import BothValues, Candidate, Outcome, Steps, node_of, observed, value_at
from .sides import OnOneDevice, Side
from .sweeps import Observation, Sweep

_MOST_SEARCHES = 24
_ROUNDINGS = frozenset({"floor", "ceil", "round", "convert_element_type"})


class Difference(NamedTuple):
    """A result that differs by more than its tolerance."""

    row: ComparedResult
    position: int
    at: Observation
    ours: Any
    theirs: Any


class _Comparer:
    def __init__(self, candidate: Candidate, against: str, progress: Progress) -> None:
        self.candidate, self.run, self.progress = candidate, candidate.run, progress
        self.own = Side(self.run)
        self.data = ComparedRun(self.run.name, against, 0.0)

    @cached_property
    def exact(self) -> Pair:
        """The program beside its float64 form, which tells a difference from mere noise."""
        wide = Float64(self.run, keeps_digits=self.data.against == "float64")
        return Pair(self.own, wide, self.run.graph.outputs, self.progress)

    def differences(
        self, sweep: Sweep, ours: Sequence[Any], theirs: Sequence[Any]
    ) -> list[Difference]:
        """Add a row for each result, and give those that differ, in the order of the run."""
        self.candidate.note_gaps(sweep.arrays, sweep)
        found: list[Difference] = []
        for position, (name, at) in enumerate(
            zip(self.candidate.names, sweep.results, strict=True)
        ):
            a, b = ours[position], theirs[position]
            if a is None or any(isinstance(x, UnavailableError) for x in (a, b)):
                continue
            found += self.judged(name, position, at, a, b)
        return sorted(found, key=lambda x: x.at.number)

    def judged(
        self, name: str, position: int, at: Observation | None, ours: Any, theirs: Any
    ) -> Iterator[Difference]:
        error, tolerance = errors.error_of(ours, theirs), tolerance_for(at.eps if at else 0)
        self.data.results.append(row := ComparedResult(name, error, False, node_of(at)))
        self.data.tolerance = max(self.data.tolerance, tolerance)
        is_whole = at is not None and not at.value.type.is_inexact
        if at and error > (0 if is_whole else tolerance):
            yield Difference(row, position, at, ours, theirs)

    def settle(
        self, found: Sequence[Difference], locate: Callable[[Difference], Parting | None]
    ) -> None:
        """Mark the results that rounding does not explain, and keep the earliest parting."""
        excused = self._ill_conditioned(found)
        partings: list[Parting] = []
        for number, difference in enumerate(found):
            if partings and number >= _MOST_SEARCHES:
                difference.row.differs = not (
                    difference.at.value in excused or self.is_noise(difference, is_quick=True)
                )
                continue
            parting = locate(difference)
            op = "" if not parting or parting.node is None else self._op(parting.node)
            if parting and (difference.at.value not in excused or op in _ROUNDINGS):
                difference.row.differs = True
                partings.append(parting)
        self.data.first = min(partings, key=_position, default=None)
        if passed := [x.row for x in found if not x.row.differs]:
            worst = max(passed, key=lambda x: x.error)
            self.candidate.notes.append(
                f"Rounding also explains {error_text(worst.error)} in `{worst.name}`: its "
                "true value is zero, or changes as much when the arguments are rounded."
            )

    def _op(self, number: int) -> str:
        return self.run.graph.nodes[number].op

    def _ill_conditioned(self, found: Sequence[Difference]) -> set[Value]:
        """The results whose small errors are no more than rounding the arguments gives."""
        small = [
            x
            for x in found
            if x.position >= 0 and x.at.value.type.is_inexact
            if x.row.error < min(100 * tolerance_for(x.at.eps), 0.5)
        ]
        if not small:
            return set()
        outputs, wide = self.run.graph.outputs, self.exact.sides[1]
        assert isinstance(wide, Float64)
        true = {
            outputs[x.position]: (self.exact.theirs.arrays[x.position], x.row.error) for x in small
        }
        left = conditioning.unexplained(wide, true)
        return {x.at.value for x in small if outputs[x.position] not in left}

    def is_noise(self, difference: Difference, is_quick: bool = False) -> bool:
        """Whether both sides give only rounding, of a value that is zero in truth."""
        at = self.exact.ours.by_key.get(difference.at.key)
        if at is None or difference.row.error == math.inf or not at.value.type.is_inexact:
            return False
        has_zeros = not all(errors.on_host(x).any() for x in (difference.ours, difference.theirs))
        if has_zeros and self.data.against != "float64":
            return False
        if self.exact.is_noise(at) and at.node and at.node.phase == "backward":
            return True
        exact = self.exact.theirs.arrays[difference.position]
        if is_quick or difference.position < 0:
            return False
        if errors.error_of(difference.theirs, exact) == 0 and self.data.against != "float64":
            return False
        return self.exact.origin_of(at).cause is Cause.NOISE

    def against_side(self, pair: Pair, words: Callable[[Origin], str]) -> Outcome:
        graph = self.run.graph
        theirs = list(pair.theirs.arrays)
        if isinstance(pair.sides[1], Float64):
            theirs = [*map(_as_held, theirs, pair.ours.arrays, pair.ours.results)]
        found = self.differences(pair.ours, self.candidate.results(pair.ours.arrays), theirs)
        found += self._before_callbacks(pair)
        if not self.data.results:
            raise self.candidate.nothing_to_compare(pair.ours.arrays)

        def locate(difference: Difference) -> Parting | None:
            if self.is_noise(difference):
                return None
            stepped = pair.ours.arrays[difference.position]
            is_stepped = difference.position < 0 or (
                errors.error_of(stepped, difference.theirs) >= difference.row.error / 10
            )
            if not is_stepped:
                return self.fused(difference._replace(theirs=stepped))
            origin = pair.origin_of(difference.at)
            if origin.cause is Cause.NOISE and difference.row.error < math.inf:
                return None
            return reports.parting_of(graph, origin, words(origin))

        self.settle(found, locate)
        self.data.errors = reports.errors_by_node(
            pair.ours.observations, lambda x: None if pair.is_noise(x) else pair.error(x)
        )
        sweep, sides = pair.ours, pair.sides
        sweep.arrays = []

        def values_of(number: int, steps: Steps) -> BothValues:
            key = observed(graph, sweep, number, steps).key
            return BothValues(*(value_at(side, *key) for side in sides))

        return self.candidate.outcome(self.data, values_of)

    def _before_callbacks(self, pair: Pair) -> Iterator[Difference]:
        """Where results need a callback, compare what goes into it."""
        if not any(isinstance(x, UnavailableError) for x in pair.ours.arrays):
            return
        read = {x for at in pair.ours.observations for x in at.sources} | {*pair.ours.results}
        last = [x for x in pair.ours.observations if x.node and x not in read]
        for at in [x for x in last if pair.error(x) is not None][:_MOST_SEARCHES]:
            assert at.node
            yield from self.judged(
                f"{at.node.op} at {at.node.location}", -1, at, *pair.arrays(*at.key)
            )

    @cached_property
    def _fusion(self) -> fusion.Search:
        return fusion.Search(self.run, self.own, self.progress)

    def fused(self, difference: Difference) -> Parting:
        return self._fusion.parting(difference.position, difference.ours, difference.theirs)

    def against_eager(self) -> Outcome:
        graph, self.candidate.is_jitted = self.run.graph, True
        sweep = Sweep(self.own.frame(0), graph.outputs, progress=self.progress)
        found = self.differences(sweep, self.candidate.real, sweep.arrays)
        if not self.data.results:
            raise self.candidate.nothing_to_compare(sweep.arrays)
        located: list[Parting] = []

        def locate(difference: Difference) -> Parting | None:
            if self.is_noise(difference):
                return None
            located.extend([] if located else [self.fused(difference)])  # Each search compiles.
            return located[0]

        self.settle(found, locate)
        self.data.errors = self._fusion.errors(sweep)
        self.data.errors |= {
            x.node: x.error
            for x in self.data.results
            if x.node is not None and (x.differs or x.error <= self.data.tolerance)
        }
        if (first := self.data.first) and first.node is not None:
            self.data.errors[first.node] = first.error
        sweep.arrays, search, own = [], self._fusion, self.own

        def values_of(number: int, steps: Steps) -> BothValues:
            key = observed(graph, sweep, number, steps).key
            return BothValues(search.compiled_value(*key), value_at(own, *key))

        return self.candidate.outcome(self.data, values_of)


def _position(parting: Parting) -> tuple[int, ...]:
    """Sorts in the order of the run."""
    steps = [x for pair in parting.loop_steps.items() for x in pair]
    return *steps, -1 if parting.node is None else parting.node


def _as_held(exact: Any, ours: Any, at: Observation | None) -> Any:
    """A true value too small for its dtype counts as zero, unless a gradient has underflowed."""
    if at is None or isinstance(exact, UnavailableError):
        return exact
    is_lost = at.node and (at.node.phase == "backward" or not np.any(errors.on_host(ours)))
    return exact if is_lost else narrowed(exact, ours.dtype)


def against_float64(candidate: Candidate, progress: Progress) -> Outcome:
    comparer = _Comparer(candidate, "float64", progress)
    pair = comparer.exact
    wide = pair.sides[1]
    assert isinstance(wide, Float64)
    for name in wide.narrow:
        node = next((x for x in candidate.run.graph.nodes if x.op == name), None)
        candidate.notes.append(
            f"`{name}`{f' at {node.location}' if node else ''} has no float64 form, so both sides "
            "ran it in its own dtype. What it loses itself was not compared."
        )
    if max((x.eps for x in pair.ours.observations), default=0) == errors.EPS64:
        candidate.notes.append("The program is in float64 already, so the other side is no finer.")
    return comparer.against_side(pair, reports.explanation)


def against_eager(candidate: Candidate, progress: Progress) -> Outcome:
    return _Comparer(candidate, "eager", progress).against_eager()


def against_device(candidate: Candidate, device: Any, against: str, progress: Progress) -> Outcome:
    comparer, candidate.is_jitted = _Comparer(candidate, against, progress), True
    run, label = candidate.run, label_of(device)
    there = products.SPACINGS.get(device.platform, 0.0)
    comparer.own.product_spacing = max(comparer.own.product_spacing, there)
    if there and products.any_rounded(run):
        candidate.notes.append(products.NOTE)
    try:
        pair = Pair(comparer.own, OnOneDevice(run, device), run.graph.outputs, progress)
    except (NotImplementedError, ValueError) as error:
        if (kernel := _kernel_behind(error, run)) is None:
            raise
        raise ValueError(
            f"{at_user()}{reports.operation(kernel)} at {kernel.location} cannot run on {label}. "
            "Compare with a version of the function that does without it, such as one that passes "
            f'implementation="xla" or interpret=True. JAX said: {str(error).splitlines()[0]}'
        ) from None

    def words(origin: Origin) -> str:
        hop, node = origin.hop, origin.hop.at.node
        if not (node and hop.is_made):
            return reports.explanation(origin, label)
        ours, theirs = reports.texts_of(hop.result)
        return (
            f"On the same operands, {reports.operation(node)} gives {ours}"
            f"{reports.element(hop.index)}, where {label} gives {theirs}."
        )

    outcome = comparer.against_side(pair, words)
    if candidate.run is not candidate.original:
        outcome.data.notes.append(f"On {label}, the body of a `shard_map` runs for each shard.")
    if parting := shards.first_disagreement(candidate.original):
        outcome.data.first = parting
    return outcome


def _kernel_behind(error: Exception, run: Run) -> Node | None:
    """The operation that a device has no way to compile, if that is what JAX complains of."""
    named = re.findall(r"primitive '(\w+)' not found", text := str(error))
    named += ["pallas_call"] * ("interpret mode" in text)
    return next((x for x in run.graph.nodes if x.op.removesuffix("_wrapper") in named), None)
