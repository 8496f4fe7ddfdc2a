"""NaN or infinity in a result: seen without a replay, and traced to its line by one.

`results` finds the bad results, `strands` tells apart the unrelated ones, and `selection` picks
those to report, less what `inheritance` explains. With no replay, `given` tells which may be meant,
and `first_sight` words them.

`search` follows one element back through a run, by way of `elements`, and `runs` carries that
search into earlier runs. `report` turns the root cause into a finding, in the words of `causes`.
`choices` starts such a search from a NaN that no result shows.
"""

from collections import Counter
from collections.abc import Hashable, Iterator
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
from ...recorder.entries import RunEntry, Series, readable
from ...replay.plans import OutOfReachError
from ..check import Check, Evidence, Outcome, Unchecked
from ..sentences import joined
from .choices import ChoiceTaps, nans_in_choices
from .elements import is_finite
from .first_sight import HANDLED, KIND, at_first_sight, only_read, severity_of
from .given import is_intended
from .report import judge, noun_of
from .results import BadResult, is_guarded
from .runs import RunSearch
from .selection import BadRuns, Faults, has_results
from .shards import first_nan_in_shards

_MOST_SEARCHES = 6
"""The limit for one run, whose other bad results mostly share a root cause with these."""
_LOST = "not-replayable"


class Nonfinite(Check):
    kind = KIND

    def __init__(self, evidence: Evidence) -> None:
        super().__init__(evidence)
        self._batch_sizes: dict[CodeType | None, int] = {}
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
        entries = self.runs.steps.kept
        faults, found = Faults(self.runs, entries), dict[Hashable, tuple[bool, Finding]]()
        for results, bad_runs in faults:
            if not (results := [x for x in results if not is_intended(x)]):
                continue
            first = min(results, key=lambda x: severity_of(x) == "note")
            finding = at_first_sight(first, bad_runs)
            # Each finding counts all the runs of its function, so two alike would count them twice.
            key = first.entry.series if first.entry.trace else first.entry, first.way
            found.setdefault((key, finding.severity), (first.strand.is_aside, finding))
            if finding.severity != "note":
                faults.reported(first, finding)
        yield from (finding for _, finding in sorted(found.values(), key=lambda x: x[0]))
        yield from self._without_runs(faults)
        yield from self._unchecked(entries)

    def diagnose(self, progress: Progress) -> Iterator[Outcome]:
        entries, faults = self._with_lost_results(progress)
        found: set[Location | None] = set()
        asides: dict[Location | None, Finding] = {}
        notes: dict[Location | None, Finding] = {}
        for result, finding in self._explained(entries, faults, progress):
            at, is_grave = finding.location, not result.strand.is_aside
            if finding.severity == "note":
                notes.setdefault(at, finding)
            elif at not in found:
                found.add(at)
                if is_grave:
                    yield finding
                else:
                    asides[at] = finding
            # Code outside jit that only adds up an aside makes it no graver.
            elif at in asides and is_grave and result.entry.trace:
                yield asides.pop(at)
        yield from asides.values()
        # A line that is at fault needs no note that it may be harmless.
        yield from (x for at, x in notes.items() if at not in found or x.cause == _LOST)
        yield from (unkept := [*self._without_runs(faults)])
        if not (found or unkept):
            taps = ChoiceTaps(self.sites)
            hidden = nans_in_choices(self.runs, taps, self._batch_sizes, progress)
            by_line = {x.location: x for x in hidden if x.location not in notes}
            yield from self.with_coverage("scores of choices", taps, by_line.values())
            yield from self.unread_note("scores of choices", taps)
        yield from self._unchecked(entries)

    def _explained(
        self, entries: list[RunEntry], faults: Faults, progress: Progress
    ) -> Iterator[tuple[BadResult, Finding]]:
        replay, has_nan = RunSearch(self.runs, entries, progress), False
        for results, bad_runs in faults:
            progress(f"Following {noun_of(results[0].number)} back from {results[0].name}", None)
            for finding in self._explain(results, bad_runs, faults, replay, has_nan):
                has_nan |= (finding.severity, finding.cause) == ("error", "nan")
                if finding.severity != "note":
                    faults.reported(results[0], finding)
                yield results[0], finding

    def _without_runs(self, faults: Faults) -> Iterator[Finding]:
        """Report the functions that returned a bad value in runs too large to keep."""
        reported = {results[0].entry.series for results in faults.found}
        if self.runs.call_buffer.log.is_shared and not reported:
            for finding in first_nan_in_shards(self.runs):
                if finding.trace and (series := self.runs.series_of(finding.trace)):
                    reported.add(series)
                yield finding
        for series in [*self.runs.call_buffer.functions.series.values()]:
            if series.first_bad and series.functions and series not in reported:
                yield only_read(series, *series.first_bad)

    def _with_lost_results(self, progress: Progress) -> tuple[list[RunEntry], Faults]:
        """Return the kept runs, replaying each function's last call if its results were dropped."""
        steps = self.runs.steps
        entries, faults = steps.kept, Faults(self.runs, steps.kept)
        for series in self.runs.call_buffer.functions.series.values():
            with suppress(OutOfReachError):
                if not (series.count and any(x.kernel for x in series.functions)):
                    continue
                last = steps.at(series, series.count - 1)
                if has_results(last) or (
                    faults.ends_badly(series) and not is_guarded(self.runs.run_of(last).graph)
                ):
                    continue
                whole = steps.with_results(last, progress)
                # Only a bad one is worth the memory. A good one has been looked at all the same.
                if not all(is_finite(x) for _, x in readable(whole.results())):
                    entries = [x for x in entries if x is not last] + [whole]
                else:
                    self._replayed.add(series)
        return entries, faults if entries is steps.kept else Faults(self.runs, entries)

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
        self,
        results: list[BadResult],
        bad_runs: BadRuns,
        faults: Faults,
        replay: RunSearch,
        has_nan: bool,
    ) -> Iterator[Finding]:
        """`has_nan` says whether a NaN of an earlier run has been reported as an error."""
        pending = [*results]
        for _ in range(_MOST_SEARCHES):
            if not pending:
                return
            result = pending.pop(0)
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
            source = provenance.source
            if has_nan and source.kind == "argument":
                taker = replay.entry_of(source.ref)
                if faults.came_back(source.ref.array, taker, replay.progress):
                    return
            if finding := judge(provenance, bad_runs.counts[result.way]):
                bad_runs.tell(finding, result)
                if result.is_handled:
                    finding.severity, finding.message = "note", joined(finding.message, HANDLED)
                provenance.date(finding)
                yield finding
                if finding.severity == "error":
                    reached = provenance.reached()
                    pending = [x for x in pending if x.position not in reached]
