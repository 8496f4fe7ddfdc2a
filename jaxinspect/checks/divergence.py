"""A loss that the optimiser's updates drive up without bound."""

from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass, replace
from typing import Any

import numpy as np

from ..capture.growth import Growth, growth_of
from ..execute.frames import UnavailableError
from ..execute.layers import changes_in, gradient_at, rms
from ..execute.runs import NotReplayableError
from ..execute.trainers import (
    RecordedTrainer,
    ScanTrainer,
    Trainer,
    TrainingStep,
    site_of_value,
    value_in,
)
from ..hooks.replaying import replaying
from ..model import Finding, Location, Node, Value
from ..model.progress import Progress, silent
from ..recorder.entries import RecordedFunction, RunEntry, is_deleted, readable
from ..render import units
from ..replay.curves import scalar_paths
from ..replay.plans import OutOfReachError
from .check import Check, Outcome, Unchecked
from .sentences import joined

KIND = "divergence"
FACTOR = 100
"""The factor by which a loss must rise to be reported."""
_REMEDY = (
    "Lower the learning rate or warm it up, clip the gradients (optax.clip_by_global_norm), or "
    "bring the inputs and targets to a scale near 1."
)
_NOT_REPLAYABLE = (OutOfReachError, NotReplayableError, UnavailableError)
_BLAME_FACTOR = 3
"""The updates are at fault if the earlier parameters give a loss this many times lower."""
_MOST_SUSPECTS = 12


@dataclass(frozen=True)
class RisingLoss:
    """A loss curve with a stretch of growth. `loss` locates its value in the graph."""

    name: str
    steps: np.ndarray
    values: np.ndarray
    growth: Growth
    loss: tuple[Sequence[Node], Value] | None = None

    def step(self, position: int) -> int:
        return int(self.steps[position])

    @property
    def late(self) -> int:
        """The first position at which the loss has clearly risen."""
        risen = self.values[self.growth.risen : self.growth.end + 1]
        is_clear = risen >= min(10 * abs(self.values[self.growth.risen - 1]), np.nanmax(risen))
        return self.growth.risen + int(np.argmax(is_clear & np.isfinite(risen)))

    @property
    def overflows(self) -> bool:
        return self.growth.end + 1 < len(self.values)


class Divergence(Check):
    kind = KIND

    def findings(self) -> Iterator[Finding]:
        """Yield notes only, since it takes a replay to tell whether the updates are to blame."""
        for function in self._functions():
            with suppress(*_NOT_REPLAYABLE):
                found = (
                    self._recorded(function, silent) if function.kernel else self._eager(function)
                )
                yield from [_note_of(found[0], function)] if found else ()

    def diagnose(self, progress: Progress) -> Iterator[Outcome]:
        missed, reported = 0, set()
        for function in self._functions():
            try:
                if function.series not in reported and (
                    found := self._of_function(function, progress)
                ):
                    reported.add(function.series)
                    yield found
            except _NOT_REPLAYABLE:
                missed += len(self.runs.steps.rows(function).steps)
        last_calls = {x.series: x for x in self.runs.steps.kept if x.is_call}
        for entry in last_calls.values():
            try:
                yield from self._in_scans(entry, progress)
            except _NOT_REPLAYABLE:
                missed += 1
        yield Unchecked("the growth of the loss in", missed)

    def _functions(self) -> Iterator[RecordedFunction]:
        for series in [*self.runs.call_buffer.functions.series.values()]:
            yield from (x for x in series.functions if len(self.runs.steps.rows(x).steps) > 3)

    def _of_function(self, function: RecordedFunction, progress: Progress) -> Finding | None:
        if function.kernel is None:
            return self._of_eager(function, progress)
        found = self._recorded(function, progress) or self._unreturned(function, progress)
        return found and _confirmed_finding(found[1], found[0], progress)

    def _recorded(
        self, function: RecordedFunction, progress: Progress
    ) -> tuple[RisingLoss, RecordedTrainer] | None:
        """Find a rising loss among the scalars that a jitted step returned."""
        rows = self.runs.steps.rows(function)
        inexact = (n for n in function.scalars.inexact if n in rows.values)
        rising = {
            n: _rising_loss("", rows.steps[rows.is_read], rows.values[n][rows.is_read])
            for n in inexact
        }
        if not any(rising.values()):
            return None
        trainer, paths = RecordedTrainer(self.runs, function, progress), scalar_paths(function)
        for position in trainer.training.returned_losses if trainer.training.trained else ():
            if curve := rising.get(position):
                name = _loss_name(function.trace.name, paths.get(position, "result"))
                loss = (), trainer.training.body.outputs[position]
                return replace(curve, name=name, loss=loss), trainer
        return None

    def _unreturned(
        self, function: RecordedFunction, progress: Progress
    ) -> tuple[RisingLoss, RecordedTrainer] | None:
        """Recompute a loss that the step does not return, if the parameters have blown up."""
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
        values = [_loss_at(trainer, step, loss) for step in trainer.steps(chosen)]
        if not np.isfinite(size):
            chosen, values = [*chosen, chosen[-1] + 1], [*values, np.nan]
        curve = _rising_loss(
            _loss_name(function.trace.name, "result"), np.array(chosen), values, loss
        )
        return (curve, trainer) if curve else None

    def _eager(self, function: RecordedFunction) -> tuple[RisingLoss, list[int]] | None:
        """Find a rising loss under `grad` outside jit, with the log's ids of its parameters."""
        steps = self.runs.steps
        rows = steps.rows(function)
        if function.trace.kind != "grad" or 0 not in rows.values:
            return None
        if not (
            curve := _rising_loss(
                _loss_name(function.trace.name, "result"), rows.steps, rows.values[0]
            )
        ):
            return None
        before, after = (int(rows.indices[curve.growth.start + n]) for n in (0, 1))
        values = zip(
            steps.log.operation(after).arguments, steps.log.fed_by(after, before), strict=True
        )
        trained = [value for value, is_fed in values if is_fed]
        return (curve, trained) if trained else None

    def _of_eager(self, function: RecordedFunction, progress: Progress) -> Finding | None:
        """Python cannot be replayed, so check only that the first update points downhill."""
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
                slope += _inner_product(np.asarray(alike), np.asarray(new) - np.asarray(old))
        if not (
            slope < 0 and (curve.overflows or curve.values[-1] > FACTOR**2 * abs(curve.values[0]))
        ):
            return None
        at = site_of_value(self.runs, trained[0], progress) or function.trace.location
        finding = _finding_of(curve, at, "")
        finding.trace = function.trace
        return finding

    def _in_scans(self, entry: RunEntry, progress: Progress) -> Iterator[Finding]:
        """Check a training loop written as one `scan`, which returns its losses stacked."""
        stacked = [(n, x) for n, x in readable(entry.results()) if x.ndim == 1 and len(x) > 3]
        rising = {
            n: x
            for n, array in stacked
            if (x := _rising_loss("", np.arange(len(array)), np.asarray(array)))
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
                if finding := _confirmed_finding(trainer, curve, progress):
                    finding.loop_steps, finding.step = {loop.id: finding.step or 0}, entry.number
                    yield finding


def _rising_loss(name: str, steps: Any, values: Any, loss: Any = None) -> RisingLoss | None:
    growth = None if np.iscomplexobj(values) else growth_of(values, FACTOR)
    return growth and RisingLoss(name, steps, np.asarray(values, float), growth, loss)


def _loss_name(function: str, path: str) -> str:
    return f"The loss{'' if path == 'result' else f' `{units.shorten(path, 60)}`'} of `{function}`"


def _describe_growth(curve: RisingLoss) -> str:
    start, end = curve.growth.start, curve.growth.end
    story = (
        f"{curve.name} began to grow after step {curve.step(start):,}: from "
        f"{curve.values[start]:.3g} to {curve.values[end]:.3g} at step {curve.step(end):,}"
    )
    return story + (", and then past any finite number." if curve.overflows else ".")


def _note_of(curve: RisingLoss, function: RecordedFunction) -> Finding:
    remedy = "Press Diagnose, or call diagnose() on the recording, to see why."
    at = function.location or function.trace.location
    note = Finding(KIND, "note", at, "The loss grows", _describe_growth(curve), remedy)
    note.cause = "growing-loss"
    note.trace, note.step = function.trace, curve.step(curve.growth.start)
    return note


def _finding_of(curve: RisingLoss, at: Location | None, evidence: str) -> Finding:
    step = curve.step(curve.growth.start)
    return Finding(
        KIND,
        "error" if curve.overflows else "warning",
        at,
        f"The loss diverges from step {step:,}",
        joined(_describe_growth(curve), evidence),
        _REMEDY,
        step=step,
        cause="unstable-updates",
        subject=str(step),
    )


def _confirmed_finding(trainer: Trainer, curve: RisingLoss, progress: Progress) -> Finding | None:
    """Return a finding if the updates point downhill and yet are what raised the loss."""
    assert curve.loss
    start, late = curve.step(curve.growth.start), curve.step(curve.late)
    if not (trained := trainer.training.trained):
        return None
    # Momentum can carry a single step uphill, so several are asked.
    samples = max(curve.growth.start - 4, 0), curve.growth.start, curve.growth.risen, curve.late
    numbers = sorted({*map(curve.step, samples)})
    descends, earlier, later = False, dict[int, Any](), None
    for step in trainer.steps(numbers):
        progress("Finding where the loss began to grow", numbers.index(step.number) / len(numbers))
        if step.number == start:
            earlier = {n: _copy(step.inputs[n]) for n in trained}
        if step.number == late:
            later = TrainingStep(late, [*map(_copy, step.inputs)])
        descends = descends or _descends(trainer, step)
    assert later

    def loss_with(parameters: Mapping[int, Any]) -> float:
        assert curve.loss
        inputs = [parameters.get(n, x) for n, x in enumerate(later.inputs)]
        return _loss_at(trainer, TrainingStep(late, inputs), curve.loss)

    earlier_loss, risen = loss_with(earlier), float(curve.values[curve.late])
    if not (descends and risen > _BLAME_FACTOR * abs(earlier_loss)):
        return None
    layers = {
        layer: positions
        for layer, parameters in trainer.training.layers.items()
        if (positions := [x.position for x in parameters if x.position in earlier])
    }
    first = _first_layer(layers, earlier, later, loss_with)
    at, node = trainer.update_site(layers[first][0])
    evidence = (
        f"It grew first in `{units.shorten(first, 100)}`. The updates are the cause: "
        f"on the inputs of step {late:,}, the parameters of step {start:,} give "
        f"{earlier_loss:.3g}, not {risen:.3g}."
    )
    finding = _finding_of(curve, at, evidence)
    finding.trace, finding.node, finding.module = trainer.trace, node.id if node else None, first
    return finding


def _first_layer(
    layers: Mapping[str, Sequence[int]],
    earlier: Mapping[int, Any],
    later: TrainingStep,
    loss_with: Callable[[Mapping[int, Any]], float],
) -> str:
    """Of the layers that changed most, return the one whose change alone raises the loss most."""

    def moved(layer: str) -> float:
        old = [np.asarray(earlier[n]) for n in layers[layer]]
        change = rms(
            np.asarray(later.inputs[n]) - x for n, x in zip(layers[layer], old, strict=True)
        )
        return float(np.nan_to_num((change or 0) / ((rms(old) or 0) + 1e-3), nan=np.inf))

    def loss_with_only(layer: str) -> float:
        loss = loss_with({n: x for n, x in earlier.items() if n not in layers[layer]})
        return float(np.nan_to_num(loss, nan=np.inf))

    suspects = sorted(layers, key=moved, reverse=True)[:_MOST_SUSPECTS]
    return max(suspects, key=loss_with_only) if len(suspects) > 1 else suspects[0]


def _descends(trainer: Trainer, step: TrainingStep) -> bool:
    """True if the step's update points against its gradient, or if the gradient is unknown."""
    frame, updates = trainer.frame(step), trainer.updates()
    parameters = trainer.training.parameters
    gradients = {x.position: gradient_at(trainer, frame, x, updates) for x in parameters}
    changes = changes_in(trainer, step, frame)
    slopes = [
        _inner_product(x, changes[n])
        for n, x in gradients.items()
        if x is not None
        and n in changes
        and x.shape[x.ndim - changes[n].ndim :] == changes[n].shape
    ]
    return sum(slopes) < 0 or (bool(changes) and not slopes)


def _inner_product(a: np.ndarray, b: np.ndarray) -> float:
    with np.errstate(all="ignore"):
        return float(np.sum(a.astype(np.complex128 if a.dtype.kind == "c" else float) * b).real)


def _copy(array: Any) -> Any:
    with replaying():
        return array.copy() if hasattr(array, "is_deleted") else array


def _loss_at(trainer: Trainer, step: TrainingStep, loss: tuple[Sequence[Node], Value]) -> float:
    if (found := value_in(trainer.frame(step), *loss)) is None:
        raise UnavailableError("a part of the step that a replay cannot enter")
    return float(found.mean())  # Of the shards, if it has any.
