"""NaN or infinity in a result: seen without a replay, and traced to its line by one.

`results` finds the bad results. `search` follows one element back through a run, by way of
`elements`, and `runs` carries that search into earlier runs. `report` turns the root cause into a
finding, with the wording of `causes`.
"""

from collections import Counter, defaultdict
from collections.abc import Hashable, Iterable, Iterator
from contextlib import suppress
from dataclasses import replace
from types import CodeType
from typing import NamedTuple

import numpy as np

from ...execute.runs import NEEDS_ALL_RANKS, NotReplayableError, Run
from ...hooks import calls
from ...hooks.active_traces import ActiveTrace, trace_opened
from ...hooks.events import handles
from ...hooks.origins import Origin
from ...jaxpr import jaxprs
from ...model import Finding, Location
from ...model.findings import SEVERITIES, Severity
from ...model.progress import Progress
from ...pysource.functions import code_of
from ...recorder.entries import RunEntry, Series, is_deleted, readable
from ...replay.plans import OutOfReachError
from ..check import Check, Evidence, Outcome, Unchecked
from ..locations import loop_steps_of
from ..sentences import joined
from .elements import is_finite
from .report import cause_of, extent, judge, noun_of
from .results import (
    BadResult,
    bad_results,
    is_guarded,
    is_intended,
    is_reduced_from_data,
    may_be_given,
)
from .runs import RunSearch
from .shards import first_nan_in_shards

_MOST_SEARCHES = 6
"""The limit for one run, whose other bad results mostly share a root cause with these."""
_HANDLED = "The program masks it, or skips that step."
_LOST = "not-replayable"
_MOST_RUNS = 3
"""The limit for one function. Each run must have other bad results than the earlier ones."""
_SPREADS_WITHIN = 4
"""The steps in which a NaN in a state reaches the scalars that it will spoil."""


class _BadRuns(NamedTuple):
    """The runs of one function that had a bad result."""

    counts: Counter[tuple[int, bool]]
    """At least so many for each `BadResult.way`."""
    are_all_whole: bool
    ends_in_nan: bool = False
    """Whether none was finite again, and the last that was kept has a NaN."""

    def tell(self, finding: Finding, result: BadResult) -> None:
        """Tell a finding how often its result was bad in that way, and what came of it."""
        is_exact = self.are_all_whole or (result.is_always_read and not result.entry.series.unread)
        finding.count, finding.is_lower_bound = self.counts[result.way], not is_exact
        if finding.severity == "warning" and self.ends_in_nan and np.isinf(result.number):
            finding.severity = "error"
            finding.message = joined(finding.message, "Later steps give NaN.")


class Nonfinite(Check):
    kind = "nonfinite"

    def __init__(self, evidence: Evidence) -> None:
        super().__init__(evidence)
        self._batch_sizes: dict[CodeType | None, int] = {}
        self._bad: set[Series] = set()
        """The functions that have a bad run among those that were kept."""
        self._replayed: set[Series] = set()
        """The functions whose last results a replay has shown to be finite."""

    @handles(trace_opened)
    def on_trace_opened(self, _active: ActiveTrace, origin: Origin) -> None:
        if (
            origin.kind == "vmap"
            and origin.is_users
            and (size := calls.axis_size_of_opening_vmap())
        ):
            self._batch_sizes[code_of(origin.function)] = size

    def findings(self) -> Iterator[Outcome]:
        spoiled: set[int] = set()
        entries, reported = self.runs.steps.kept, set()
        for found, bad_runs in self._distinct(entries, spoiled):
            if not (results := [x for x in found if not is_intended(x)]):
                continue
            first = min(results, key=lambda x: _severity_of(x) == "note")
            finding = _seen(first, bad_runs)
            # Each finding counts all the runs of its function, so two alike would count them twice.
            key = first.entry.series if first.entry.trace else first.entry, first.way
            if (key, finding.severity) not in reported:
                reported.add((key, finding.severity))
                yield finding
            spoiled.update(_identities(first.run.outputs) if finding.severity != "note" else ())
        yield from self._without_runs()
        yield from self._unchecked(entries)

    def diagnose(self, progress: Progress) -> Iterator[Outcome]:
        spoiled: set[int] = set()
        entries = self._with_lost_results(progress)
        replay, reported = RunSearch(self.runs, entries, progress), set()
        has_nan, notes = False, dict[Location | None, Finding]()
        for results, bad_runs in self._distinct(entries, spoiled):
            progress(f"Following {noun_of(results[0].number)} back from {results[0].name}", None)
            for finding in self._explain(results, bad_runs, replay, has_nan):
                has_nan |= (finding.severity, finding.cause) == ("error", "nan")
                if finding.severity == "note":
                    notes.setdefault(finding.location, finding)
                    continue
                spoiled.update(_identities(results[0].run.outputs))
                if finding.location not in reported:
                    reported.add(finding.location)
                    yield finding
        # A line that is at fault needs no note that it may be harmless.
        yield from (x for at, x in notes.items() if at not in reported or x.cause == _LOST)
        yield from self._without_runs()
        yield from self._unchecked(entries)

    def _without_runs(self) -> Iterator[Finding]:
        """Report the functions that returned a bad value in runs too large to keep."""
        reported = set(self._bad)
        if self.runs.call_buffer.log.is_shared and not reported:
            for finding in first_nan_in_shards(self.runs):
                if finding.trace and (series := self.runs.series_of(finding.trace)):
                    reported.add(series)
                yield finding
        for series in [*self.runs.call_buffer.functions.series.values()]:
            if series.first_bad and series.functions and series not in reported:
                yield _only_read(series, *series.first_bad)

    def _with_lost_results(self, progress: Progress) -> list[RunEntry]:
        """Return the kept runs, replaying each function's last call if its results were dropped."""
        steps = self.runs.steps
        entries = [*steps.kept]
        for series in self.runs.call_buffer.functions.series.values():
            with suppress(OutOfReachError):
                if not (series.count and any(x.kernel for x in series.functions)):
                    continue
                last = steps.at(series, series.count - 1)
                if _has_results(last) or (
                    series.bad_runs and not is_guarded(self.runs.run_of(last).graph)
                ):
                    continue
                whole = steps.with_results(last, progress)
                # Only a bad one is worth the memory. A good one has been looked at all the same.
                if any(bad_results(self.runs, [whole])):
                    entries = [x for x in entries if x is not last] + [whole]
                else:
                    self._replayed.add(series)
        return entries

    def _distinct(
        self, entries: list[RunEntry], spoiled: set[int]
    ) -> Iterator[tuple[list[BadResult], _BadRuns]]:
        """Yield the first run of a function to fail in each way, with the counts of its bad runs.

        A run that takes an array in `spoiled` is skipped: it only inherits a reported fault.
        """
        found = list(bad_results(self.runs, entries))
        whole = Counter(x.series for x in entries if _has_results(x))
        counts: dict[Series, Counter[tuple[int, bool]]] = defaultdict(Counter)
        for results in found:
            counts[results[0].entry.series].update({x.way for x in results})
        latest = {results[0].entry.series: results for results in found}
        self._bad = set(counts)
        ways: dict[Hashable, set[Hashable]] = {}
        failed: set[Series] = set()
        # For a function that went bad for good, the arguments that were not finite by then.
        broken: dict[Series, set[int]] = {}
        for results, is_second_fault in _with_second_faults(found):
            entry, run, series = results[0].entry, results[0].run, results[0].entry.series
            has_lasted = any(self._comes_of_bad_run(entry, x) for x in failed)
            # Its own bad results may come back through NumPy, where the log cannot follow them.
            has_lasted |= series in broken and not _bad_inputs(run) <= broken[series]
            is_inherited = has_lasted or not spoiled.isdisjoint(_identities(run.inputs))
            if is_inherited and not is_second_fault:
                spoiled.update(_identities(run.outputs))
                continue
            way = frozenset((x.position, cause_of(x.number), x.is_handled) for x in results)
            # Each sort has its own limit. A fault that lasts may be that of another model.
            sort = results[0].may_be_meant, is_second_fault, entry.number > series.last_good
            known = ways.setdefault((series if entry.trace else entry, sort), set())
            if way not in known and len(known) < _MOST_RUNS:
                known.add(way)
                ends_in_nan = series.last_good < entry.number and any(
                    np.isnan(x.number) and not x.is_handled for x in latest[series]
                )
                before, are_all_whole = len(spoiled), whole[series] == series.count
                if entry.trace:
                    bad_runs = _BadRuns(counts[series] | series.seen, are_all_whole, ends_in_nan)
                else:
                    bad_runs = _BadRuns(Counter({x.way for x in results}), are_all_whole)
                yield results, bad_runs
                if len(spoiled) > before and np.isnan(results[0].number):
                    failed.add(series)
                if len(spoiled) > before and 0 <= series.last_good < entry.number:
                    broken.setdefault(series, _bad_inputs(run))

    def _comes_of_bad_run(self, entry: RunEntry, failed: Series) -> bool:
        """True if a run takes a result of `failed` from after that function's last good run."""
        steps = self.runs.steps
        numbers, indices = steps.indices(failed)
        latest = -1 if entry.index is None else int(indices.searchsorted(entry.index)) - 1
        if entry.index is None or latest < 0 or numbers[latest] <= failed.last_good:
            return False
        with suppress(OutOfReachError):
            return any(steps.log.fed_by(entry.index, int(indices[latest])))
        return False

    def _unchecked(self, entries: list[RunEntry]) -> Iterator[Unchecked]:
        call_buffer, whole = (
            self.runs.call_buffer,
            Counter(x.series for x in entries if _has_results(x)),
        )
        unread, partly = call_buffer.ignored + self.runs.steps.unfinished, 0
        for series in [*call_buffer.functions.series.values()]:
            unread += series.unread
            partly += max(series.partly_read - whole[series] - (series in self._replayed), 0)
        yield Unchecked("the results of", unread)
        yield Unchecked("the array results of", partly)

    def _explain(
        self, results: list[BadResult], bad_runs: _BadRuns, replay: RunSearch, has_nan: bool
    ) -> Iterator[Finding]:
        """`has_nan` says whether a NaN of an earlier run has been reported as an error."""
        for result in results[:_MOST_SEARCHES]:
            try:
                provenance = replay.provenance_of(result, self._batch_sizes)
            except NotReplayableError as error:
                if has_nan and replay.takes_nan(result.entry):  # It only carries that NaN on.
                    return
                yield replace(_seen(result, bad_runs), remedy=error.remedy)
                title = f"The {noun_of(result.number)} could not be traced to its line"
                at = result.run.location
                note = Finding(self.kind, "note", at, title, error.problem, error.remedy)
                yield replace(note, cause=_LOST)
                return
            if finding := judge(provenance, bad_runs.counts[result.way]):
                bad_runs.tell(finding, result)
                if result.is_handled:
                    finding.severity, finding.message = "note", joined(finding.message, _HANDLED)
                origin = provenance.source.ref.outermost
                if finding.trace and origin.run.trace is finding.trace:
                    finding.step, finding.loop_steps = (
                        origin.run.number,
                        loop_steps_of(origin.frame),
                    )
                if origin.run.is_rewritten:
                    finding.node, finding.path, finding.loop_steps = None, (), {}
                yield finding
                if finding.severity == "error":
                    return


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


def _identities(arrays: Iterable[object]) -> set[int]:
    return {id(x) for x in arrays if x is not None}


def _bad_inputs(run: Run) -> set[int]:
    return {n for n, x in readable(run.inputs) if not is_finite(x)}


def _has_results(entry: RunEntry) -> bool:
    """True if every result that could hold a NaN is still available."""
    if not (entry.is_call and entry.function):
        return not entry.is_too_large
    results = entry.results()
    return not any(
        results[n] is None or is_deleted(results[n]) for n in entry.function.scalars.inexact
    )


def _severity_of(result: BadResult) -> Severity:
    """Before a replay has found its cause."""
    is_nan = np.isnan(result.number)
    if result.is_handled:
        return "note"
    if not may_be_given(result):
        return "error" if is_nan else "warning"
    return "warning" if is_nan and is_reduced_from_data(result) else "note"


def _seen(result: BadResult, bad_runs: _BadRuns) -> Finding:
    """Report a bad result without its root cause."""
    severity = _severity_of(result)
    run, noun, value = result.run, noun_of(result.number), result.value
    node = None if value.producer is None else run.graph.nodes[value.producer]
    message = f"There is {'a' if np.isnan(result.number) else 'an'} {noun} in {result.name}"
    message += extent(result.array, result.index)
    if run.trace and result.entry.series.count > 1:
        message += f", first seen at step {run.number}"
    if result.is_handled:
        message += f". {_HANDLED}"
    elif severity == "note":
        message += ". It may be intended: an input or a constant can have held it."
    else:
        message += ". An input held one too." if may_be_given(result) else "."
    finding = Finding(
        Nonfinite.kind,
        severity,
        run.location or (node.location if node else None),
        f"{noun[0].upper()}{noun[1:]} in {result.name}",
        message,
        NEEDS_ALL_RANKS
        if run.is_shared
        else "Press Diagnose, or call diagnose() on the recording, to find the line that made it.",
        node.phase if node else None,
        run.trace,
        node.id if node else None,
        step=run.number if run.trace else None,
        loop_steps=_first_bad_row(result),
        cause=cause_of(result.number),
        subject=result.name.subject,
    )
    bad_runs.tell(finding, result)
    return finding


def _only_read(series: Series, step: int, has_nan: bool) -> Finding:
    """Report a function whose bad result was seen, but whose run was not kept."""
    function, noun = series.functions[0], "NaN" if has_nan else "infinity"
    trace, has_recovered = function.trace, series.last_good > series.last_bad
    title = f"{noun[0].upper()}{noun[1:]} in a result of `{trace.name}`"
    message = (
        f"There is {noun} in a result of `{trace.name}`, first seen at step {step}. That call's "
        "arrays were too large to keep within max_bytes."
    )
    program = f"recording.program({trace.name!r}, step={step})"
    program += ".adjoint(with_result=True)" if trace.kind == "grad" else ""
    remedy = (
        f"Find the line with `{program}.diagnose()`, or raise max_bytes in jaxinspect.record()."
    )
    if function.kernel and function.kernel.is_shared:
        message = f"There is {noun} in this rank's shards of a result, first seen at step {step}."
        remedy = NEEDS_ALL_RANKS
    # One level lower for an infinity, and one lower if later calls were finite again.
    severity = SEVERITIES[(not has_nan) + has_recovered]
    finding = Finding(
        Nonfinite.kind, severity, function.location or trace.location, title, message, remedy
    )
    finding.cause, finding.subject = "nan" if has_nan else "infinity", trace.name
    return replace(finding, trace=trace, step=step, count=series.bad_runs, is_lower_bound=True)


def _first_bad_row(result: BadResult) -> dict[int, int]:
    """Read the first bad step of a scan from its stacked output, without a replay."""
    producer, graph = result.value.producer, result.run.graph
    loop = None if producer is None else graph.nodes[producer]
    if not (loop and loop.op == "scan" and result.index and result.value in loop.outputs):
        return {}
    if loop.outputs.index(result.value) < len(loop.bodies[0].carries):
        return {}
    is_bad = ~np.isfinite(result.array).reshape(len(result.array), -1).all(1)
    eqn = jaxprs.open_jaxpr(result.run.jaxpr).eqns[graph.body.nodes.index(loop)]
    return {loop.id: int(np.argmax(is_bad[::-1] if eqn.params["reverse"] else is_bad))}
