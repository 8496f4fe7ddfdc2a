"""Which bad runs to report: the first of each fault, and none that only inherits one."""

from collections import Counter, defaultdict
from collections.abc import Hashable, Iterator
from typing import NamedTuple

import numpy as np

from ...execute.runs import Runs
from ...model import Finding
from ...recorder.entries import ResultKey, RunEntry, Series, Way, is_deleted
from ...replay.steps import Steps
from ..sentences import joined
from .inheritance import Inheritance
from .results import BadResult, bad_results
from .strands import Strand

_MOST_RUNS = 3
"""The limit for one strand. Each run must have other bad results than the earlier ones."""
_SPREADS_WITHIN = 4
"""The steps in which a NaN in a state reaches the scalars that it will spoil."""


class BadRuns(NamedTuple):
    """The runs of one function that had a bad result."""

    counts: Counter[Way]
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
        self._inheritance = Inheritance(self._steps, self._by_strand)
        self.reported = self._inheritance.add
        self.came_back = self._inheritance.came_back

    def __iter__(self) -> Iterator[tuple[list[BadResult], BadRuns]]:
        ways: dict[Hashable, set[Hashable]] = defaultdict(set)
        for results, is_second_fault in _with_second_faults(self._steps, self.found):
            if not (results := results if is_second_fault else self._inheritance.without(results)):
                continue
            first = results[0]
            way = frozenset((x.way, x.is_handled) for x in results)
            # Each sort has its own limit. A fault that lasts may be that of another model.
            sort = first.may_be_meant, is_second_fault, first.is_lasting
            known = ways[first.strand if first.entry.trace else first.entry, sort]
            if way not in known and len(known) < _MOST_RUNS:
                known.add(way)
                yield results, self._bad_runs(results)

    def ends_badly(self, series: Series) -> bool:
        """True if a function went bad for good, and in more than an aside."""
        asides = {y for x in self._by_strand if x.is_aside and x.series is series for y in x.asides}
        return series.last_good_among(lambda x: x not in asides) < series.last_bad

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


def _with_second_faults(
    steps: Steps, found: list[list[BadResult]]
) -> Iterator[tuple[list[BadResult], bool]]:
    """Mark the runs in which a scalar goes bad long after others did, and keep only such results.

    What had spread to it would have done so sooner.
    """
    latest: dict[Series, int] = {}
    seen: dict[Series, set[ResultKey]] = defaultdict(set)
    for results in found:
        entry, series = results[0].entry, results[0].entry.series
        is_late = False
        if new := [x for x in results if x.key not in seen[series]]:
            spread_by = latest.get(series, entry.number) + _SPREADS_WITHIN
            # Another executable of the function may not have had this result at all.
            own = steps.rows(entry.function).steps if entry.function else np.zeros(0)
            is_late = bool(((spread_by <= own) & (own < entry.number)).any())
            latest[series] = entry.number
        seen[series].update(x.key for x in new)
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
