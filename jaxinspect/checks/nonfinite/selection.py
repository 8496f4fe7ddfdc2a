"""Which bad runs to report: the first of each fault, and none that only inherits one."""

from collections import Counter, defaultdict
from collections.abc import Hashable, Iterable, Iterator
from contextlib import suppress
from typing import NamedTuple

import numpy as np

from ...execute.runs import Run
from ...model import Finding
from ...recorder.entries import RunEntry, Series, is_deleted, readable
from ...replay.plans import OutOfReachError
from ...replay.steps import Steps
from ..sentences import joined
from .elements import is_finite
from .report import cause_of
from .results import BadResult, taken_from

_MOST_RUNS = 3
"""The limit for one function. Each run must have other bad results than the earlier ones."""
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


def distinct_faults(
    steps: Steps, found: list[list[BadResult]], entries: list[RunEntry], spoiled: set[int]
) -> Iterator[tuple[list[BadResult], BadRuns]]:
    """Yield the first run of a function to fail in each way, with the counts of its bad runs.

    A run that takes an array in `spoiled` is skipped: it only inherits a reported fault.
    """
    whole = Counter(x.series for x in entries if has_results(x))
    counts: dict[Series, Counter[tuple[int, bool]]] = defaultdict(Counter)
    for results in found:
        counts[results[0].entry.series].update({x.way for x in results})
    latest = {results[0].entry.series: results for results in found}
    ways: dict[Hashable, set[Hashable]] = {}
    failed: set[Series] = set()
    # For a function that went bad for good, the arguments that were not finite by then.
    broken: dict[Series, set[int]] = {}
    for results, is_second_fault in _with_second_faults(found):
        entry, run, series = results[0].entry, results[0].run, results[0].entry.series
        has_lasted = any(_comes_of_bad_run(steps, entry, x) for x in failed)
        # Its own bad results may come back through NumPy, where the log cannot follow them.
        has_lasted |= series in broken and not _bad_inputs(run) <= broken[series]
        is_inherited = has_lasted or not spoiled.isdisjoint(identities(run.inputs))
        if is_inherited and not is_second_fault:
            spoiled.update(identities(run.outputs))
            continue
        way = frozenset((x.position, cause_of(x.number), x.is_handled) for x in results)
        # Each sort has its own limit. A fault that lasts may be that of another model.
        sort = results[0].may_be_meant, is_second_fault, entry.number > series.last_good
        known = ways.setdefault((series if entry.trace else entry, sort), set())
        if way not in known and len(known) < _MOST_RUNS:
            known.add(way)
            ends_in_nan = series.last_good < entry.number and _has_nan(latest[series])
            ends_in_nan = ends_in_nan or _feeds_a_nan(steps, entry, found)
            before, are_all_whole = len(spoiled), whole[series] == series.count
            if entry.trace:
                seen = counts[series] | series.seen.copy()  # The program may be running on.
                bad_runs = BadRuns(seen, are_all_whole, ends_in_nan)
            else:
                bad_runs = BadRuns(Counter({x.way for x in results}), are_all_whole)
            yield results, bad_runs
            if len(spoiled) > before and np.isnan(results[0].number):
                failed.add(series)
            if len(spoiled) > before and 0 <= series.last_good < entry.number:
                broken.setdefault(series, _bad_inputs(run))


def _has_nan(results: list[BadResult]) -> bool:
    return any(np.isnan(x.number) and not (x.is_handled or x.may_be_meant) for x in results)


def _feeds_a_nan(steps: Steps, entry: RunEntry, found: list[list[BadResult]]) -> bool:
    """True if the function's next run with a NaN takes what this run made."""
    alike = (x[0].entry for x in found if x[0].entry.series is entry.series and _has_nan(x))
    later = next((x for x in alike if x.number > entry.number), None)
    return later is not None and bool(taken_from(entry, later, steps))


def _comes_of_bad_run(steps: Steps, entry: RunEntry, failed: Series) -> bool:
    """True if a run takes a result of `failed` from after that function's last good run."""
    numbers, indices = steps.indices(failed)
    latest = -1 if entry.index is None else int(indices.searchsorted(entry.index)) - 1
    if entry.index is None or latest < 0 or numbers[latest] <= failed.last_good:
        return False
    with suppress(OutOfReachError):
        return any(steps.log.fed_by(entry.index, int(indices[latest])))
    return False


def _with_second_faults(found: list[list[BadResult]]) -> Iterator[tuple[list[BadResult], bool]]:
    """Mark the runs in which a scalar goes bad long after others did, and keep only such results.

    A metric that is NaN for want of data spoils no state, so it cannot be what spread to the loss.
    """
    first: dict[Series, int] = {}
    seen: dict[Series, set[int]] = defaultdict(set)
    for results in found:
        entry = results[0].entry
        is_late = entry.number > first.setdefault(entry.series, entry.number) + _SPREADS_WITHIN
        new = [x for x in results if x.position not in seen[entry.series]]
        seen[entry.series].update(x.position for x in results)
        is_second = is_late and any(x.is_always_read and not x.may_be_meant for x in new)
        yield (new, True) if is_second and entry.is_call else (results, False)


def identities(arrays: Iterable[object]) -> set[int]:
    return {id(x) for x in arrays if x is not None}


def _bad_inputs(run: Run) -> set[int]:
    return {n for n, x in readable(run.inputs) if not is_finite(x)}


def has_results(entry: RunEntry) -> bool:
    """True if every result that could hold a NaN is still available."""
    if not (entry.is_call and entry.function):
        return not entry.is_too_large
    results = entry.results()
    return not any(
        results[n] is None or is_deleted(results[n]) for n in entry.function.scalars.inexact
    )
