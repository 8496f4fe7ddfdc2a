"""A loss that its own updates drive up without bound."""

from collections.abc import Iterator
from contextlib import suppress
from dataclasses import replace
from typing import Any

import numpy as np

from ...execute.frames import UnavailableError
from ...execute.layers import rms
from ...execute.runs import NotReplayableError
from ...execute.trainers import RecordedTrainer, ScanTrainer, site_of_value
from ...model import Finding
from ...model.progress import Progress, silent
from ...recorder.entries import Entry, Function, is_deleted, readable
from ...replay.curves import scalar_paths
from ...replay.plans import OutOfReachError
from ..check import Check
from .curves import FACTOR, KIND, RisingLoss, finding_of, loss_name, note_of, rising_loss
from .judging import inner_product, judged, loss_at

_UNCHECKED = (OutOfReachError, NotReplayableError, UnavailableError)


class Divergence(Check):
    kind = KIND

    def findings(self) -> Iterator[Finding]:
        """Only a replay tells whether training is to blame, so these are notes."""
        for function in self._functions():
            with suppress(*_UNCHECKED):
                found = (
                    self._recorded(function, silent) if function.kernel else self._eager(function)
                )
                yield from [note_of(found[0], function)] if found else ()

    def diagnose(self, progress: Progress) -> Iterator[Finding]:
        missed, reported = 0, set()
        for function in self._functions():
            try:
                if function.series not in reported and (
                    found := self._of_function(function, progress)
                ):
                    reported.add(function.series)
                    yield found
            except _UNCHECKED:
                missed += len(self.runs.steps.rows(function).steps)
        last_calls = {x.series: x for x in self.runs.steps.kept if x.is_call}
        for entry in last_calls.values():
            try:
                yield from self._in_scans(entry, progress)
            except _UNCHECKED:
                missed += 1
        self.unchecked = {"the growth of the loss in": missed}

    def _functions(self) -> Iterator[Function]:
        for series in [*self.runs.journal.functions.series.values()]:
            yield from (x for x in series.functions if len(self.runs.steps.rows(x).steps) > 3)

    def _of_function(self, function: Function, progress: Progress) -> Finding | None:
        if function.kernel is None:
            return self._of_eager(function, progress)
        found = self._recorded(function, progress) or self._unreturned(function, progress)
        return found and judged(found[1], found[0], progress)

    def _recorded(
        self, function: Function, progress: Progress
    ) -> tuple[RisingLoss, RecordedTrainer] | None:
        rows = self.runs.steps.rows(function)
        inexact = (n for n in function.scalars.inexact if n in rows.values)
        rising = {
            n: rising_loss("", rows.steps[rows.is_read], rows.values[n][rows.is_read])
            for n in inexact
        }
        if not any(rising.values()):
            return None
        trainer, paths = RecordedTrainer(self.runs, function, progress), scalar_paths(function)
        for position in trainer.training.returned_losses if trainer.training.trained else ():
            if curve := rising.get(position):
                name = loss_name(function.trace.name, paths.get(position, "result"))
                loss = (), trainer.training.body.outputs[position]
                return replace(curve, name=name, loss=loss), trainer
        return None

    def _unreturned(
        self, function: Function, progress: Progress
    ) -> tuple[RisingLoss, RecordedTrainer] | None:
        """A loss that the step does not return is computed again, if the state looks wrecked."""
        steps, series = self.runs.steps, function.series
        numbers = steps.rows(function).steps
        last = steps.at(series, int(numbers[-1]))
        graph = function.trace.graph
        if not (graph and any(x.phase == "backward" for x in graph.nodes)):
            return None
        trainer = RecordedTrainer(self.runs, function, progress)
        training, trained = trainer.training, trainer.training.trained
        if training.returned_losses or not (training.losses and trained):
            return None
        result = trainer.updates().get(trained[0])
        if result is None:
            return None
        array = last.results()[result]
        if array is None or is_deleted(array):
            array = steps.with_results(last, progress).results()[result]
        if (size := rms([np.asarray(array)])) is None or size < FACTOR:
            return None
        if not np.isfinite(size):
            last = steps.first_of_streak(
                last, result, lambda x: not np.isfinite(np.asarray(x)).all(), progress
            )
        end = int(numbers.searchsorted(last.number))
        back = np.r_[np.arange(8), np.geomspace(8, max(end, 8), 16).astype(int)]
        chosen = numbers[np.unique(np.clip(end - back, 0, None))].tolist()
        loss = training.losses[0]
        values = [loss_at(trainer, step, loss) for step in trainer.steps(chosen)]
        if not np.isfinite(size):
            chosen, values = [*chosen, chosen[-1] + 1], [*values, np.nan]
        curve = rising_loss(
            loss_name(function.trace.name, "result"), np.array(chosen), values, loss
        )
        return (curve, trainer) if curve else None

    def _eager(self, function: Function) -> tuple[RisingLoss, list[int]] | None:
        """`grad` outside jit. It gives the log's numbers of the arguments that are trained."""
        steps = self.runs.steps
        rows = steps.rows(function)
        if function.trace.kind != "grad" or 0 not in rows.values:
            return None
        if not (
            curve := rising_loss(
                loss_name(function.trace.name, "result"), rows.steps, rows.values[0]
            )
        ):
            return None
        before, after = (int(rows.indices[curve.growth.start + n]) for n in (0, 1))
        values = zip(
            steps.log.operation(after).arguments, steps.log.fed_by(after, before), strict=True
        )
        trained = [value for value, is_fed in values if is_fed]
        return (curve, trained) if trained else None

    def _of_eager(self, function: Function, progress: Progress) -> Finding | None:
        """Its Python cannot run again, so the evidence is that the first updates go downhill."""
        if not (found := self._eager(function)):
            return None
        curve, trained = found
        steps, series = self.runs.steps, function.series
        first, second = (self.runs.whole(steps.at(series, n), progress) for n in (0, 1))
        gradients = [x for _, x in readable(first.results()[len(first.returned) :])]
        slope = 0.0
        for path, old in first.names.items():
            new: Any = second.names.get(path)
            alike = next((x for x in gradients if x.shape == np.shape(old) == np.shape(new)), None)
            if alike is not None and not np.array_equal(old, new):
                gradients = [x for x in gradients if x is not alike]
                slope += inner_product(np.asarray(alike), np.asarray(new) - np.asarray(old))
        if not (
            slope < 0 and (curve.overflows or curve.values[-1] > FACTOR**2 * abs(curve.values[0]))
        ):
            return None
        at = site_of_value(self.runs, trained[0], progress) or function.trace.location
        finding = finding_of(curve, at, "")
        finding.trace = function.trace
        return finding

    def _in_scans(self, entry: Entry, progress: Progress) -> Iterator[Finding]:
        """A whole training inside one call, which returns its losses stacked."""
        stacked = [(n, x) for n, x in readable(entry.results()) if x.ndim == 1 and len(x) > 3]
        rising = {
            n: x
            for n, array in stacked
            if (x := rising_loss("", np.arange(len(array)), np.asarray(array)))
        }
        run = self.runs.run_of(entry) if rising else None
        for position, curve in rising.items():
            assert run
            value = run.graph.outputs[position]
            loop = None if value.producer is None else run.graph.nodes[value.producer]
            if not (
                loop and loop.op == "scan" and any(x.phase == "backward" for x in run.graph.nodes)
            ):
                continue
            trainer = ScanTrainer(self.runs.restored(entry, progress), loop)
            training, inner = trainer.training, loop.outputs.index(value)
            if inner in training.returned_losses:
                name = f"The loss in the scan at {loop.location}"
                curve = replace(curve, name=name, loss=((), training.body.outputs[inner]))
                if finding := judged(trainer, curve, progress):
                    finding.loop_steps, finding.step = {loop.id: finding.step or 0}, entry.number
                    yield finding
