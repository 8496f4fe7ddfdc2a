"""A loss that the optimiser's updates drive up without bound.

This module finds the training steps whose loss may have risen, `curves` finds where, and `blame`
decides whether the updates are the cause.
"""

from collections.abc import Iterator, Sequence
from contextlib import suppress
from dataclasses import replace
from itertools import chain, islice, pairwise
from typing import Any

import numpy as np

from ...execute.frames import UnavailableError
from ...execute.layers import rms
from ...execute.loop_trainer import LoopTrainer
from ...execute.recorded_trainer import RecordedTrainer, variants_of
from ...execute.runs import NotReplayableError
from ...execute.training import TrainingGraph, training_loop, trains_its_carry
from ...execute.update_sites import site_of_value
from ...model import Finding, Node
from ...model.primitives import LOOPS
from ...model.progress import Progress, silent
from ...recorder.entries import RecordedFunction, Series, is_deleted, readable
from ...render import units
from ...replay.curves import scalar_paths
from ...replay.plans import OutOfReachError
from ...runtime.arrays import numbers_of
from ..check import Check, Outcome, Unchecked
from .blame import KIND, confirmed_finding, finding_of, inner_product, is_update, note_of
from .curves import FACTOR, RisingLoss, of_one_training, recomputed, rising_loss, undone_loss

_NOT_REPLAYABLE = (OutOfReachError, NotReplayableError, UnavailableError)
_Curves = dict[int, RisingLoss]
_FEWEST_STEPS = 4
_MOST_TURNS = 6
_MOST_READ = 4
"""How many of a step's array results are read for signs of growth."""


class Divergence(Check):
    kind = KIND

    def findings(self) -> Iterator[Finding]:
        """Yield notes only, since it takes a replay to tell whether the updates are to blame."""
        noted = set()
        for function, joint in self._functions():
            with suppress(*_NOT_REPLAYABLE):
                curve = None
                if function.series not in noted and function.kernel:
                    if any(not x.undone for x in self._curves(function, joint).values()):
                        trainer = RecordedTrainer(self.runs, function, silent)
                        curve = next(self._returned(trainer, joint, may_be_undone=False), None)
                elif function.series not in noted and self._has_curve(function):
                    curve = found[0] if (found := self._eager(function)) and found[1] else None
                if curve:
                    noted.add(function.series)
                    yield note_of(curve, function)

    def diagnose(self, progress: Progress) -> Iterator[Outcome]:
        missed, reported = 0, set()
        for function, joint in self._functions():
            try:
                if function.series not in reported and (
                    found := self._of_function(function, joint, progress)
                ):
                    reported.add(function.series)
                    yield found
            except _NOT_REPLAYABLE:
                missed += len(self.runs.steps.rows(function).steps)
        yield Unchecked("the growth of the loss in", missed)

    def _functions(self) -> Iterator[tuple[RecordedFunction, _Curves]]:
        """Each executable, with the rising curves of its whole function that are left to it.

        Batches of several sizes make one curve. It goes to the executable of its late step.
        """
        steps = self.runs.steps
        for series in [*self.runs.call_buffer.functions.series.values()]:
            # The executable that ran most comes first, since a function gets one finding.
            counts = {x: len(steps.rows(x).steps) for x in reversed(series.functions)}
            functions = sorted(filter(counts.get, counts), key=lambda x: -counts[x])
            is_varied = len(functions) > 1 and functions[0].kernel and series.count >= _FEWEST_STEPS
            joint = (
                self._rising(*filter(counts.get, variants_of(functions[0]))) if is_varied else {}
            )
            shares = [
                (x, {n: y for n, y in joint.items() if y.step(y.late) in steps.rows(x).steps})
                for x in functions
            ]
            # The curve of one executable alone may lack the step at which the rise began.
            yield from sorted(shares, key=lambda x: not x[1])

    def _has_curve(self, function: RecordedFunction) -> bool:
        return len(self.runs.steps.rows(function).steps) >= _FEWEST_STEPS

    def _of_function(
        self, function: RecordedFunction, joint: _Curves, progress: Progress
    ) -> Finding | None:
        has_curve = self._has_curve(function)
        if function.kernel is None:
            return self._of_eager(function, progress) if has_curve else None
        graph = function.trace.graph
        if not (graph and any(x.phase == "backward" for x in graph.nodes)):
            return None
        if not (has_curve or joint or any(x.op in LOOPS for x in graph.nodes)):
            return None
        trainer = RecordedTrainer(self.runs, function, progress)
        graph = trainer.training.graph
        if path := training_loop(graph):
            finding = self._of_loop(trainer, path, progress)
            # A while loop may also be only a part of the step, such as an inner solve.
            if finding or path[-1].op == "scan" or not has_curve:
                return finding
        if not (has_curve or joint):  # One call may train in several phases.
            phases = (x for x in graph.body.nodes if trains_its_carry(graph, x))
            return next(filter(None, (self._of_loop(trainer, [x], progress) for x in phases)), None)
        curves = chain(
            self._returned(trainer, joint, may_be_undone=True), self._unreturned(trainer, progress)
        )
        return next(filter(None, (confirmed_finding(trainer, x, progress) for x in curves)), None)

    def _curves(self, function: RecordedFunction, joint: _Curves) -> _Curves:
        own = self._rising(function) if self._has_curve(function) else {}
        return own | joint

    def _rising(self, *functions: RecordedFunction, turn: int = 0, turns: int = 1) -> _Curves:
        """By position, the scalar results that rise from call to call of these executables.

        Of several models that take turns, it looks at one.
        """
        every = [*map(self.runs.steps.rows, functions)]
        steps = np.concatenate([x.steps[x.is_read] for x in every])
        order, found = np.argsort(steps), {}
        order = order[steps[order] % turns == turn]
        for n in (n for n in functions[0].scalars.inexact if all(n in x.values for x in every)):
            values = np.concatenate([x.values[n][x.is_read] for x in every])[order]
            if curve := rising_loss("", steps[order], values) or undone_loss(steps[order], values):
                found[n] = curve
        return found

    def _returned(
        self, trainer: RecordedTrainer, joint: _Curves, *, may_be_undone: bool
    ) -> Iterator[RisingLoss]:
        """Yield the rising loss of each model that a jitted step trains."""
        function, turns = trainer.function, trainer.turns
        for turn in range(turns):
            if turns == 1:
                rising = self._curves(function, joint)
            else:
                rising = self._rising(function, turn=turn, turns=turns)
            rising = {n: x for n, x in rising.items() if may_be_undone or not x.undone}
            if curve := self._recorded(trainer, rising):
                yield curve

    def _recorded(self, trainer: RecordedTrainer, rising: _Curves) -> RisingLoss | None:
        """Find the loss among the rising scalars that a jitted step returned."""
        if not (rising and trainer.training.trained):
            return None
        function, paths = trainer.function, scalar_paths(trainer.function)
        for position in trainer.training.returned_losses:
            if curve := rising.get(position):
                name = _loss_name(function.trace.name, paths.get(position, "result"))
                loss = (), trainer.training.body.outputs[position]
                curve = replace(curve, name=name, loss=loss)
                is_on_host = trainer.training.guessed_updates
                return curve if is_on_host else of_one_training(curve, trainer)
        return None

    def _unreturned(self, trainer: RecordedTrainer, progress: Progress) -> Iterator[RisingLoss]:
        """Recompute a loss that the step does not return as such, if there are signs of growth."""
        function, training, turns = trainer.function, trainer.training, trainer.turns
        if training.returned_losses or not (training.losses and training.trained):
            return
        own, name = self.runs.steps.rows(function).steps, _loss_name(function.trace.name, "result")
        for turn in np.unique(own % turns).tolist():
            last = int(own[own % turns == turn][-1])
            is_large, overflow = self._blown_up(function, last, training, progress)
            if not (is_large or self._rising(function, turn=turn, turns=turns)):
                continue
            numbers = [x for x in trainer.numbers if x % turns == turn]
            since = 0
            if overflow is not None and turns == 1:  # Its search takes all calls for one model's.
                numbers = numbers[: numbers.index(overflow) + 2]
                since = max(len(numbers) - 4, 0)
            if curve := recomputed(name, trainer, numbers, since):
                yield curve

    def _of_loop(
        self, outer: RecordedTrainer, path: Sequence[Node], progress: Progress
    ) -> Finding | None:
        """Check a training loop inside a program, which may be called once for each epoch."""
        function = outer.function
        last = int(self.runs.steps.rows(function).steps[-1])
        # Calls that pass no parameters on are separate trainings, as in a sweep.
        trained, guessed = outer.training.trained, outer.training.guessed_updates
        passed_on = guessed.keys() & outer.updates() if guessed else trained
        if not (is_chained := bool(passed_on) and outer.turns == 1):
            kept = (x for x in self.runs.steps.kept if x.function is function)
            bad = (x for x in kept if any(_has_nonfinite(y) for _, y in readable(x.results())))
            last = next((x.number for x in bad), last)
        trainer = LoopTrainer(outer, path, [last])
        training, length = trainer.training, trainer.steps_per_call
        if not training.losses or length == 0:
            return None
        name = (
            f"The loss in the {'scan' if path[-1].op == 'scan' else 'loop'} at {path[-1].location}"
        )
        stacked = self._stacked(function, length, training)
        for inner in training.returned_losses if length and not is_chained else ():
            for position, value in enumerate(outer.training.body.outputs):
                # The call returned the whole curve, so there is nothing to compute again.
                if value is path[-1].outputs[inner] and last in stacked.get(position, ()):
                    loss, values = ((), training.body.outputs[inner]), stacked[position][last]
                    curve = rising_loss(name, np.arange(len(values)), values, loss)
                    return confirmed_finding(trainer, curve, progress) if curve else None
        is_large, overflow = self._blown_up(function, last, training, progress)
        joined = (
            np.concatenate([*x.values()]) if is_chained else x.get(last, ())
            for x in stacked.values()
        )
        has_risen = any(rising_loss(name, np.arange(len(x)), x) for x in joined)
        if not (is_large or has_risen or self._rising(function)):
            return None
        last = overflow if is_chained and overflow is not None else last
        calls = [x for x in outer.numbers if x <= last + 1] if is_chained else [last]
        trainer = LoopTrainer(outer, path, calls)
        numbers = range(trainer.steps_before(calls[-1] + 1))
        earlier = calls[max(calls.index(last) - 1, 0)]
        since = 0 if overflow is None else trainer.steps_before(earlier)
        curve = recomputed(name, trainer, numbers, since)
        return confirmed_finding(trainer, curve, progress) if curve else None

    def _stacked(
        self, function: RecordedFunction, length: int | None, training: TrainingGraph
    ) -> dict[int, dict[int, Any]]:
        """By position and then by kept call, the results that may have a number for each step."""
        shapes = {x.value.shape for x in training.parameters}
        found: dict[int, dict[int, Any]] = {}
        for entry in self.runs.steps.kept:
            for position, array in readable(entry.results()) if entry.function is function else ():
                if array.size == length:
                    found.setdefault(position, {})[entry.number] = np.ravel(np.asarray(array))
                elif length is None and array.ndim == 1 and array.shape not in shapes:
                    # A while loop fills the start of a buffer that has room for all its steps.
                    filled = np.trim_zeros(np.asarray(array), "b")
                    found.setdefault(position, {})[entry.number] = filled
        return found

    def _blown_up(
        self, function: RecordedFunction, call: int, training: TrainingGraph, progress: Progress
    ) -> tuple[bool, int | None]:
        """Whether a call's parameters or gradients are large, and where they overflowed."""
        steps, graph = self.runs.steps, training.graph
        last = steps.on_contents(steps.at(function.series, call))
        shapes = {training.body.inputs[n].shape for n in training.trained}
        alike = (n for n, x in enumerate(graph.outputs) if x.type.is_inexact and x.shape in shapes)
        positions = [*islice(alike, _MOST_READ)]
        if any(x is None or is_deleted(x) for x in (last.results()[n] for n in positions)):
            last = steps.with_results(last, progress)
        sizes = {n: rms([np.asarray(last.results()[n])]) or 0 for n in positions}
        for position in (n for n, x in sizes.items() if not np.isfinite(x)):
            return True, steps.first_of_streak(last, position, _has_nonfinite, progress).number
        return max(sizes.values(), default=0) >= FACTOR, None

    def _eager(self, function: RecordedFunction) -> tuple[RisingLoss, list[int]] | None:
        """Find a rising loss under `grad` outside jit, with the log's ids of its parameters.

        There are none if they pass through NumPy.
        """
        steps = self.runs.steps
        rows = steps.rows(function)
        if function.trace.kind != "grad" or 0 not in rows.values:
            return None
        if not (
            curve := rising_loss(
                _loss_name(function.trace.name, "result"), rows.steps, rows.values[0]
            )
        ):
            return None
        before, after = (int(rows.indices[curve.growth.start + n]) for n in (0, 1))
        values = zip(
            steps.log.operation(after).arguments, steps.log.fed_by(after, before), strict=True
        )
        return curve, [value for value, is_fed in values if is_fed]

    def _of_eager(self, function: RecordedFunction, progress: Progress) -> Finding | None:
        """Python cannot be replayed, so check only that the first update points downhill."""
        if not (found := self._eager(function)):
            return None
        curve, trained = found
        steps, series = self.runs.steps, function.series
        first = self.runs.whole(steps.at(series, 0), progress)
        gradients = [x for _, x in readable(first.results()[len(first.returned) :])]
        moves, first_two = {}, self._arguments(series, [0, 1], progress)
        for n, (old, new) in enumerate(zip(*first_two, strict=False)):
            alike = next((x for x in gradients if x.shape == old.shape == new.shape), None)
            if alike is not None and not np.array_equal(old, new):
                gradients = [x for x in gradients if x is not alike]
                moves[n] = np.asarray(alike), new - old
        is_far = curve.overflows or curve.values[-1] > FACTOR**2 * abs(curve.values[0])
        if not (is_far and sum(inner_product(*x) for x in moves.values()) < 0):
            return None
        if not trained:  # They may be data or a grid. Updates that overshoot go back and forth.
            high = curve.steps[curve.growth.risen - 1 : curve.growth.end + 1][:_MOST_TURNS]
            points = self._arguments(series, high.tolist(), progress)
            changes = [{n: b[n] - a[n] for n in moves} for a, b in pairwise(points)]
            turns = [sum(inner_product(a[n], b[n]) for n in a) < 0 for a, b in pairwise(changes)]
            if not (any(turns) and np.mean(turns) >= 0.5 and is_update([*moves.values()])):
                return None
        site = site_of_value(self.runs, trained[0], progress) if trained else None
        at = site or first.location or function.trace.location
        finding = finding_of(curve, at)
        finding.trace = function.trace
        return finding

    def _arguments(
        self, series: Series, numbers: Sequence[int], progress: Progress
    ) -> list[list[np.ndarray]]:
        """As the log saved them, since NumPy may have updated them in place."""
        steps = self.runs.steps
        known, indices = steps.indices(series)
        logged = map(steps.log.operation, indices[known.searchsorted(numbers)].tolist())
        found = steps.replay([(x.index, x.arguments) for x in logged], progress, "Replaying")
        return [[np.array(numbers_of(x)) for x in arguments] for arguments in found]


def _loss_name(function: str, path: str) -> str:
    return f"The loss{'' if path == 'result' else f' `{units.shorten(path, 60)}`'} of `{function}`"


def _has_nonfinite(array: Any) -> bool:
    return not np.isfinite(np.asarray(array)).all()
