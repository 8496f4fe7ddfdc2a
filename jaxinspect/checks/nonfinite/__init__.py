"""NaN or infinity in a result: seen without a replay, and traced to its line by one.

`results` finds the bad results, and `selection` picks those to report. With no replay, `given`
tells which may be meant, and `first_sight` words them. `search` follows one element back through a
run, by way of `elements`, and `runs` carries that search into earlier runs. `report` turns the
root cause into a finding, with the wording of `causes`.
"""

from collections import Counter
from collections.abc import Iterator
from contextlib import suppress
from dataclasses import replace
from types import CodeType

from ...execute.runs import NotReplayableError
from ...hooks import calls
from ...hooks.active_traces import ActiveTrace, trace_opened
from ...hooks.events import handles
from ...hooks.origins import Origin
from ...model import Finding, Location
from ...model.progress import Progress
from ...pysource.functions import code_of
from ...recorder.entries import RunEntry, Series
from ...replay.plans import OutOfReachError
from ..check import Check, Evidence, Outcome, Unchecked
from ..locations import loop_steps_of
from ..sentences import joined
from .first_sight import HANDLED, KIND, at_first_sight, only_read, severity_of
from .given import is_intended
from .report import judge, noun_of
from .results import BadResult, bad_results, is_guarded
from .runs import RunSearch
from .selection import BadRuns, distinct_faults, has_results, identities
from .shards import first_nan_in_shards

_MOST_SEARCHES = 6
"""The limit for one run, whose other bad results mostly share a root cause with these."""
_LOST = "not-replayable"


class Nonfinite(Check):
    kind = KIND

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
            first = min(results, key=lambda x: severity_of(x) == "note")
            finding = at_first_sight(first, bad_runs)
            # Each finding counts all the runs of its function, so two alike would count them twice.
            key = first.entry.series if first.entry.trace else first.entry, first.way
            if (key, finding.severity) not in reported:
                reported.add((key, finding.severity))
                yield finding
            spoiled.update(identities(first.run.outputs) if finding.severity != "note" else ())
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
                spoiled.update(identities(results[0].run.outputs))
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
                yield only_read(series, *series.first_bad)

    def _with_lost_results(self, progress: Progress) -> list[RunEntry]:
        """Return the kept runs, replaying each function's last call if its results were dropped."""
        steps = self.runs.steps
        entries = [*steps.kept]
        for series in self.runs.call_buffer.functions.series.values():
            with suppress(OutOfReachError):
                if not (series.count and any(x.kernel for x in series.functions)):
                    continue
                last = steps.at(series, series.count - 1)
                if has_results(last) or (
                    series.first_bad and not is_guarded(self.runs.run_of(last).graph)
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
    ) -> Iterator[tuple[list[BadResult], BadRuns]]:
        found = [*bad_results(self.runs, entries)]
        self._bad = {results[0].entry.series for results in found}
        return distinct_faults(self.runs.steps, found, entries, spoiled)

    def _unchecked(self, entries: list[RunEntry]) -> Iterator[Unchecked]:
        call_buffer, whole = (
            self.runs.call_buffer,
            Counter(x.series for x in entries if has_results(x)),
        )
        unread, partly = call_buffer.ignored + self.runs.steps.unfinished, 0
        for series in [*call_buffer.functions.series.values()]:
            unread += series.unread
            partly += max(series.partly_read - whole[series] - (series in self._replayed), 0)
        yield Unchecked("the results of", unread)
        yield Unchecked("the array results of", partly)

    def _explain(
        self, results: list[BadResult], bad_runs: BadRuns, replay: RunSearch, has_nan: bool
    ) -> Iterator[Finding]:
        """`has_nan` says whether a NaN of an earlier run has been reported as an error."""
        for result in results[:_MOST_SEARCHES]:
            try:
                provenance = replay.provenance_of(result, self._batch_sizes)
            except NotReplayableError as error:
                if has_nan and replay.takes_nan(result.entry):  # It only carries that NaN on.
                    return
                yield replace(at_first_sight(result, bad_runs), remedy=error.remedy)
                title = f"The {noun_of(result.number)} could not be traced to its line"
                at = result.run.location
                note = Finding(self.kind, "note", at, title, error.problem, error.remedy)
                yield replace(note, cause=_LOST)
                return
            if finding := judge(provenance, bad_runs.counts[result.way]):
                bad_runs.tell(finding, result)
                if result.is_handled:
                    finding.severity, finding.message = "note", joined(finding.message, HANDLED)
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
