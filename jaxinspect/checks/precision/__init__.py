"""A result that is finite or not, but materially wrong for want of digits.

A few runs of each function are evaluated again in float64. `results` searches those that differ,
`updates` looks for a state that stands still, `arguments` for 64-bit arrays that JAX narrowed, and
`promotion` for a 16-bit model that runs in float32.
"""

from collections.abc import Iterator
from contextlib import suppress
from itertools import chain
from typing import Any

import numpy as np

from ...execute import allowance
from ...execute.runs import NotReplayableError
from ...model import Finding
from ...model.progress import Progress
from ...numerics.origins import Cause
from ...recorder.entries import RunEntry, Series
from ...replay.plans import OutOfReachError
from ..check import Check, Outcome, Unchecked
from . import arguments, promotion, results, updates
from .trials import Trial, fits, is_16_bit

_MOST_FUNCTIONS = 32
_STRETCHES = 8
"""Of operations outside jit: so many first ones, last ones, and last ones with a new line."""


class Precision(Check):
    kind = "precision"

    def diagnose(self, progress: Progress) -> Iterator[Outcome]:
        kept: dict[Series, list[RunEntry]] = {}
        for entry in self.runs.steps.kept:
            if entry.operations:
                kept.setdefault(entry.series, []).append(entry)
        found: list[Finding] = []
        checked = 0
        with np.errstate(all="ignore"):
            for number, (series, entries) in enumerate([*kept.items()][:_MOST_FUNCTIONS]):
                progress("Comparing with float64", number / len(kept))
                check = self._function if entries[0].trace else self._stretches
                with suppress(allowance.OutOfTime), allowance.working_on(entries[0].operations):
                    for count, findings in check(series, entries, allowance.checking(progress)):
                        checked += count
                        found += findings
            found += updates.outside_jit(self.runs.steps.kept, self.sites)
        # A sum that loses its terms within a call also stands still from one call to the next.
        sums = {x.location for x in found if x.cause == Cause.ACCUMULATED}
        found = [x for x in found if x.cause != "update" or x.location not in sums]
        yield from {(x.location, x.cause): x for x in reversed(found)}.values()
        every = [*self.runs.call_buffer.functions.series.values()]
        yield Unchecked("the precision of", max(sum(x.count for x in every) - checked, 0))

    def _stretches(
        self, _series: Series, entries: list[RunEntry], progress: Progress
    ) -> Iterator[tuple[int, list[Finding]]]:
        novel = [*_with_new_lines(entries)]
        parts = entries[:_STRETCHES], novel[-_STRETCHES:], entries[-_STRETCHES:]
        for entry in dict.fromkeys(chain(*parts)):
            if trial := self._trial(entry, progress):
                yield 1, _findings_of(trial, None, progress)

    def _function(
        self, series: Series, entries: list[RunEntry], progress: Progress
    ) -> Iterator[tuple[int, list[Finding]]]:
        """Look at its first call, its last, and the first with a NaN, an infinity or a wrap."""
        if (first := self._trial(entries[0], progress)) is None:
            return
        yield 1, [*_findings_of(first, None, progress), *promotion.notes(first.run)]
        carried = updates.carried(self.runs.steps, series, first)
        early = late = updates.measured(first, carried)
        sizes, is_worth_a_replay = first.sizes(), is_16_bit(first.run.graph)
        is_worth_a_replay |= any(x.is_stalled for x in early.values())
        numbers, types = {entries[0].number}, _types_of(first)
        del first
        bad = (x for x in entries if series.first_bad and x.number == series.first_bad[0])
        for entry in (*bad, *self._first_wrap(series), entries[-1]):
            may_replay = is_worth_a_replay or entry is not entries[-1]
            if entry.number in numbers:
                continue
            late = {}
            if trial := self._trial(entry, progress, may_replay):
                numbers.add(entry.number)
                yield 1, _findings_of(trial, sizes, progress)
                is_alike = _types_of(trial) == types
                late = updates.measured(trial, carried) if is_alike else {}

        def midway() -> dict[Any, updates.Updates]:
            # A power of two before the last, so that both make an update if gradients accumulate.
            last = entries[-1].number
            back = 2 ** (2 * last // 3).bit_length() // 2
            with suppress(OutOfReachError):
                entry = self.runs.steps.at(series, last - back)
                if (trial := self._trial(entry, progress)) and _types_of(trial) == types:
                    return updates.measured(trial, carried)
            return {}

        yield 0, [*updates.findings(early, late, midway)]

    def _first_wrap(self, series: Series) -> Iterator[RunEntry]:
        """The first call at which an integer result jumps by more than half of its range."""
        steps, jumps = self.runs.steps, []
        for rows in map(steps.rows, series.functions):
            for values in (x for x in rows.values.values() if x.dtype.kind in "iu"):
                changes = np.abs(np.diff(values[rows.is_read].astype(float)))
                is_jump = changes > 2.0 ** (8 * values.itemsize - 1)
                jumps += rows.steps[rows.is_read][1:][is_jump][:1].tolist()
        if jumps:
            with suppress(OutOfReachError):
                yield steps.at(series, min(jumps))

    def _trial(self, entry: RunEntry, progress: Progress, may_replay: bool = True) -> Trial | None:
        """None if the run is out of reach, or too large to evaluate within `max_bytes`."""
        allowance.check()
        runs = self.runs
        with suppress(NotReplayableError, OutOfReachError):
            entry = runs.steps.on_contents(entry)
            run = runs.plain_run_of(entry)
            if not fits(run, runs.call_buffer.budget) or (run.obstacle and not may_replay):
                return None
            outputs = run.outputs
            if entry.is_call and entry.index is not None and not Trial.are_at_hand(outputs):
                outputs = runs.steps.with_results(entry, progress).results()
            run = runs.plain_run_of(runs.whole(entry, progress))
            run.outputs = outputs if entry.is_call else run.outputs
            trial = Trial(run)
            return None if trial.is_blind else trial
        return None


def _with_new_lines(stretches: list[RunEntry]) -> Iterator[RunEntry]:
    seen = set[Any]()
    for stretch in stretches:
        if not (lines := {x.source.traceback for x in stretch.operations}) <= seen:
            seen |= lines
            yield stretch


def _types_of(trial: Trial) -> list[list[str]]:
    """A first call often has an executable of its own, for a weak type or for NumPy's arrays."""
    graph = trial.run.graph
    return [[x.dtype for x in values] for values in (graph.inputs, graph.outputs)]


def _findings_of(trial: Trial, sizes: dict[str, float] | None, progress: Progress) -> list[Finding]:
    """`sizes` are those of the results of an earlier call."""
    return [*arguments.findings(trial), *results.findings(trial, sizes, progress)]
