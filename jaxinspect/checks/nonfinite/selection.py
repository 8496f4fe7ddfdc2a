"""Which bad runs to report: the first of each fault, and none that only inherits one."""

from collections import Counter, defaultdict
from collections.abc import Hashable, Iterator
from contextlib import suppress
from typing import NamedTuple

import numpy as np

from ...execute.runs import Runs
from ...model import Finding
from ...recorder.entries import RunEntry, Series, is_deleted
from ...replay.plans import OutOfReachError
from ..sentences import joined
from .report import cause_of
from .results import BadResult, bad_results
from .strands import Strand, bad_inputs, results_of

_MOST_RUNS = 3
"""The limit for one strand. Each run must have other bad results than the earlier ones."""
_SPREADS_WITHIN = 4
"""The steps in which a NaN in a state reaches the scalars that it will spoil."""


class BadRuns(NamedTuple):
    """The runs of one function that had a bad result."""

    counts: Counter[tuple[int, bool]]
    """At least so many for each `BadResult.way`."""
    are_all_whole: bool
    ends_in_nan: bool = False
    """Whether a later run has a NaN that comes of this one, or that lasts."""

    def tell(self, finding: Finding, result: BadResult) -> None:
        """Tell a finding how often its result was bad in that way, and what came of it."""
        is_exact = self.are_all_whole or (result.is_always_read and not result.entry.series.unread)
        finding.count, finding.is_lower_bound = self.counts[result.way], not is_exact
        if finding.severity == "warning" and self.ends_in_nan and np.isinf(result.number):
            finding.severity = "error"
            finding.message = joined(finding.message, "Later steps give NaN.")


class Faults:
    """Iterating gives the first run of a strand to fail in each way, with its bad runs' counts.

    Once a fault is `reported`, the results that only inherit it are left out.
    """

    def __init__(self, runs: Runs, entries: list[RunEntry]) -> None:
        self.found = [*bad_results(runs, entries)]
        self._steps = runs.steps
        self._whole = Counter(x.series for x in entries if has_results(x))
        self._by_strand: dict[Strand, dict[int, list[BadResult]]] = defaultdict(dict)
        for results in self.found:
            self._by_strand[results[0].strand][results[0].entry.number] = results
        self._spoiled: set[int] = set()
        """The `id` of each array that a reported fault may have reached."""
        self._failed: set[Strand] = set()
        self._broken: dict[Series, set[int]] = {}
        """For a function that went bad for good, the arguments that were not finite by then."""

    def __iter__(self) -> Iterator[tuple[list[BadResult], BadRuns]]:
        ways: dict[Hashable, set[Hashable]] = defaultdict(set)
        for results, is_second_fault in _with_second_faults(self.found):
            if not (results := results if is_second_fault else self._not_inherited(results)):
                continue
            first = results[0]
            way = frozenset((x.position, cause_of(x.number), x.is_handled) for x in results)
            # Each sort has its own limit. A fault that lasts may be that of another model.
            sort = first.may_be_meant, is_second_fault, first.is_lasting
            known = ways[first.strand if first.entry.trace else first.entry, sort]
            if way not in known and len(known) < _MOST_RUNS:
                known.add(way)
                yield results, self._bad_runs(results)

    def reported(self, result: BadResult, finding: Finding) -> None:
        run, strand = result.run, result.strand
        outputs = (x for n, x in enumerate(run.outputs) if n not in strand.others)
        self._spoiled.update(id(x) for x in outputs if x is not None)
        if np.isnan(result.number) or finding.severity == "error":
            self._failed.add(strand)
        if result.is_lasting and strand.last_good >= 0 and not strand.is_aside:
            self._broken.setdefault(strand.series, bad_inputs(run))

    def ends_badly(self, series: Series) -> bool:
        """True if a function went bad for good, and in more than an aside."""
        asides = (x for x in self.found if x[0].strand.is_aside and x[0].entry.series is series)
        return series.last_good_without({y.position for x in asides for y in x}) < series.last_bad

    def _not_inherited(self, results: list[BadResult]) -> list[BadResult]:
        entry, run, strand = results[0].entry, results[0].run, results[0].strand
        taken = {n for n, x in enumerate(run.inputs) if id(x) in self._spoiled}
        taken.update(n for x in self._failed for n in self._taken_since_failure(results[0], x))
        if entry.series in self._broken:  # Its results may come back by NumPy, unseen by the log.
            taken |= bad_inputs(run) - self._broken[entry.series]
        if not taken:
            return results
        # A value can also get through by way of a mutable array.
        reached = {*range(len(run.outputs))}
        if not (run.jaxpr.effects or run.graph.dropped):
            reached = results_of(run, [*filter(None, (run.input_values[n] for n in taken))])
        self._spoiled.update(id(x) for n in reached if (x := run.outputs[n]) is not None)
        inherited = (x for x in results if x.position in reached)
        if entry.trace and any(x.is_lasting and np.isnan(x.number) for x in inherited):
            self._failed.add(strand)
        return [x for x in results if x.position not in reached]

    def _taken_since_failure(self, result: BadResult, failed: Strand) -> list[int]:
        """Return the inputs of a run that come of a strand's latest run, if that was bad."""
        entry, run = result.entry, result.run
        numbers, indices = self._steps.indices(failed.series)
        latest = -1 if entry.index is None else int(indices.searchsorted(entry.index)) - 1
        if entry.index is None or latest < 0 or not self._was_bad(failed, int(numbers[latest])):
            return []
        with suppress(OutOfReachError):
            index = int(indices[latest])
            count = len(self._steps.log.operation(index).results)
            positions = [n for n in range(count) if n not in failed.others]
            fed = self._steps.log.fed_by(entry.index, index, positions)
            if entry.is_call and count:
                return [n for n, is_fed in enumerate(fed) if is_fed]
            if any(fed):  # Outside jit, the log does not say which array that is.
                return [*bad_inputs(run)] if failed.others else [*range(len(run.inputs))]
        return []

    def _was_bad(self, strand: Strand, number: int) -> bool:
        return number > strand.last_good or number in self._by_strand[strand]

    def _bad_runs(self, results: list[BadResult]) -> BadRuns:
        first, series = results[0], results[0].entry.series
        are_all_whole = self._whole[series] == series.count
        if not first.entry.trace:
            return BadRuns(Counter({x.way for x in results}), are_all_whole)
        own = (x for x in self.found if x[0].entry.series is series)
        counts = Counter(way for x in own for way in {y.way for y in x})
        alike = [*self._by_strand[first.strand].values()]
        ends_in_nan = first.is_lasting and _has_nan(alike[-1])
        later = (x for x in alike if x[0].entry.number > first.entry.number)
        if not ends_in_nan and (with_nan := next(filter(_has_nan, later), None)):
            ends_in_nan = bool(self._steps.taken_from(first.entry, with_nan[0].entry))
        # The program may be running on.
        return BadRuns(counts | series.seen.copy(), are_all_whole, ends_in_nan)


def _has_nan(results: list[BadResult]) -> bool:
    return any(np.isnan(x.number) and not (x.is_handled or x.may_be_meant) for x in results)


def _with_second_faults(found: list[list[BadResult]]) -> Iterator[tuple[list[BadResult], bool]]:
    """Mark the runs in which a scalar goes bad long after others did, and keep only such results.

    What had spread to it would have done so sooner.
    """
    latest: dict[Series, int] = {}
    seen: dict[Series, set[int]] = defaultdict(set)
    for results in found:
        entry, series = results[0].entry, results[0].entry.series
        is_late = entry.number > latest.get(series, entry.number) + _SPREADS_WITHIN
        if new := [x for x in results if x.position not in seen[series]]:
            latest[series] = entry.number
        seen[series].update(x.position for x in new)
        is_second = is_late and any(x.is_always_read and not x.may_be_meant for x in new)
        yield (new, True) if is_second and entry.is_call else (results, False)


def has_results(entry: RunEntry) -> bool:
    """True if every result that could hold a NaN is still available."""
    if not (entry.is_call and entry.function):
        return not entry.is_too_large
    results = entry.results()
    return not any(
        results[n] is None or is_deleted(results[n]) for n in entry.function.scalars.inexact
    )
