"""The size of each layer's activation, gradient and update, at chosen steps."""

from collections.abc import Iterable, Iterator, Mapping, Sequence
from typing import Any

import numpy as np

from ..hooks.replaying import replaying
from ..model import Node, Trace, Value
from ..model.history import Layer
from ..model.progress import Progress
from ..recorder.entries import RecordedFunction, Series
from ..replay.plans import OutOfReachError
from ..replay.steps import Steps
from .frames import Frame, frame_in, value_in
from .recorded_trainer import RecordedTrainer
from .runs import NotReplayableError, Runs
from .trainers import Trainer, TrainingStep
from .training import Parameter

_SAMPLED = 16
_AROUND = 4
_LOOP_STEPS = 8


class MeasuredLayers:
    """Measures the layers of a training step, and caches the rows of each step."""

    def __init__(self, runs: Runs) -> None:
        self._runs = runs
        self._rows: dict[Series, dict[int, list[Layer]]] = {}

    def known(self, series: Series) -> list[Layer]:
        return [row for _, rows in sorted(self._rows.get(series, {}).items()) for row in rows]

    def at(
        self, trace: Trace, numbers: Sequence[int] | None, marked: Sequence[int], progress: Progress
    ) -> list[Layer]:
        """The rows of these steps. By default, of a sample and of those around `marked`."""
        runs, series = self._runs, self._runs.series_of(trace)
        if not (series and all(function.kernel for function in series.functions)):
            reason = "it ran outside jit, so only its Python knows what each step computed"
            raise NotReplayableError(trace.name, reason, "Wrap the step in jax.jit.")
        known = self._rows.setdefault(series, {})
        with runs.frozen() as steps:
            if numbers is None:
                numbers = [
                    x for x in _sample_steps(steps, series, marked) if steps.is_in_reach(series, x)
                ]
            for function in series.functions:
                own = set(steps.rows(function).steps.tolist())
                if wanted := [x for x in numbers if x in own and x not in known]:
                    for number in wanted:
                        runs.entry_of(trace, number)  # It says which are in reach, if this is not.
                    self._measure(function, wanted, known, progress)
        return [row for number in numbers for row in known.get(number, ())]

    def _measure(
        self,
        function: RecordedFunction,
        numbers: list[int],
        known: dict[int, list[Layer]],
        progress: Progress,
    ) -> None:
        try:
            trainer = RecordedTrainer(self._runs, function, progress)
            if trainer.training.parameters:
                known.update(zip(numbers, layers_at(trainer, numbers, progress), strict=True))
        except OutOfReachError as error:
            raise NotReplayableError(
                function.trace.name, str(error), "Choose other steps."
            ) from None


def _sample_steps(steps: Steps, series: Series, marked: Sequence[int]) -> list[int]:
    """A sample of steps. In a long run, those at checkpoints, which need no replay."""
    chosen = [first for first, _ in steps.stretches(series)]
    if len(chosen) < _SAMPLED // 2:
        chosen = np.linspace(0, series.count - 1, _SAMPLED).astype(int).tolist()
    around = (step + offset for step in marked for offset in range(-_AROUND, _AROUND + 1))
    return sorted({*chosen, *(x for x in around if 0 <= x < series.count)})


def layers_at(
    trainer: Trainer, numbers: Sequence[int], progress: Progress
) -> Iterator[list[Layer]]:
    """The rows of each step in turn. It raises `OutOfReachError`."""
    training, updates = trainer.training, trainer.updates()
    activations = {layer: training.activation_of(layer) for layer in training.layers}
    for done, step in enumerate(trainer.steps(numbers)):
        progress(f"Measuring the layers at step {step.number:,}", done / len(numbers))
        frame, rows = trainer.frame(step), []
        for layer, parameters in training.layers.items():
            inside, value = activations[layer] or ((), None)
            start = frame_in(frame, parameters[0].holders)
            activation = rms(_over_steps(start, inside, value)) if start and value else None
            gradients = (gradient_at(trainer, frame, x, updates) for x in parameters)
            node = value.producer if value and not trainer.is_rewritten else None
            rows.append(Layer(step.number, layer, activation, rms(gradients), None, node))
        changes = changes_in(trainer, step, frame)
        del frame, step
        for row in rows:
            row.update = rms(changes.get(x.position) for x in training.layers[row.path])
        yield rows


def _over_steps(frame: Frame, holders: Sequence[Node], value: Value) -> Iterator[np.ndarray | None]:
    """A value at evenly spread steps of the loops around it, such as a scan over layers."""
    if not holders:
        yield value_in(frame, (), value)
    elif count := frame.steps(holders[0]):
        for step in np.linspace(0, count - 1, min(count, _LOOP_STEPS)).round():
            yield from _over_steps(frame.enter(holders[0], int(step)), holders[1:], value)
    else:
        yield None


def gradient_at(
    trainer: Trainer, frame: Frame, parameter: Parameter, updates: Mapping[int, int]
) -> np.ndarray | None:
    found = trainer.training.gradient_of(parameter, updates.get(parameter.position))
    return value_in(frame, *found) if found else None


def changes_in(trainer: Trainer, step: TrainingStep, frame: Frame) -> dict[int, np.ndarray]:
    """By position, what a step adds to each parameter. The step's arrays may be gone afterwards."""
    with replaying():
        before = {x.position: _wide(step.inputs[x.position]) for x in trainer.training.parameters}
    after = trainer.parameters_after(step, frame)
    with replaying():
        return {n: _wide(array) - before.pop(n) for n, array in after.items()}


def _wide(array: Any) -> np.ndarray:
    """Copy an array to the host, with at least 32 bits for each element."""
    values = np.asarray(array)
    return values.astype(values.dtype if values.dtype.itemsize >= 4 else np.float32)


def rms(arrays: Iterable[np.ndarray | None]) -> float | None:
    """The root mean square over all elements of all arrays. None if any array is unknown."""
    total, count = 0.0, 0
    for array in arrays:
        if array is None:
            return None
        flat = np.abs(_wide(array)).ravel()
        with np.errstate(all="ignore"):
            total, count = (
                total + float(np.einsum("i,i", flat, flat, dtype=float)),
                count + flat.size,
            )
    return (total / count) ** 0.5 if count else None
