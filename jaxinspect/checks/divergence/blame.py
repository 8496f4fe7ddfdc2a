"""Decides whether the updates are what raised a loss, finds the layer, and words the finding."""

from collections.abc import Callable, Mapping, Sequence
from typing import Any

import numpy as np

from ...execute.layers import changes_in, gradient_at, rms
from ...execute.trainers import Trainer, TrainingStep
from ...hooks.replaying import replaying
from ...model import Finding, Location
from ...model.progress import Progress
from ...recorder.entries import RecordedFunction
from ...render import units
from ..sentences import joined
from .curves import RisingLoss, loss_at

KIND = "divergence"
_REMEDY = (
    "Lower the learning rate or warm it up, clip the gradients (optax.clip_by_global_norm), or "
    "bring the inputs and targets to a scale near 1."
)
_BLAME_FACTOR = 3
"""The updates are at fault if the earlier parameters give a loss this many times lower."""
_MOST_SUSPECTS = 12
_MOST_FITTED = 2**16
_EXPLAINED = 0.75
"""The share of a new value's square that an update accounts for. Of fresh data it is near 0."""


def _step_text(number: int, trainer: Trainer | None = None) -> str:
    """A step of a loop is named with its call, unless that is the first."""
    call, loop_steps = trainer.place(number) if trainer else (number, {})
    steps = [f"step {x:,}" for x in reversed(loop_steps.values())] or [f"step {call:,}"]
    return " of outer ".join(steps) + (f" of call {call:,}" if call and loop_steps else "")


def _describe_growth(curve: RisingLoss, trainer: Trainer | None = None) -> str:
    start, end = curve.growth.start, curve.growth.end
    first, last = (_step_text(curve.step(x), trainer) for x in (start, end))
    story = (
        f"{curve.name} began to grow after {first}: from "
        f"{curve.values[start]:.3g} to {curve.values[end]:.3g} at {last}"
    )
    story += ", and then past any finite number." if curve.overflows else "."
    return story + (f" The run was rolled back at step {curve.undone:,}." if curve.undone else "")


def note_of(curve: RisingLoss, function: RecordedFunction) -> Finding:
    remedy = "Press Diagnose, or call diagnose() on the recording, to see why."
    at = function.location or function.trace.location
    note = Finding(KIND, "note", at, "The loss grows", _describe_growth(curve), remedy)
    note.cause = "growing-loss"
    note.trace, note.step = function.trace, curve.step(curve.growth.start)
    return note


def finding_of(
    curve: RisingLoss, at: Location | None, evidence: str = "", trainer: Trainer | None = None
) -> Finding:
    step = curve.step(curve.growth.start)
    return Finding(
        KIND,
        "error" if curve.overflows and not curve.undone else "warning",
        at,
        f"The loss diverges from {_step_text(step, trainer)}",
        joined(_describe_growth(curve, trainer), evidence),
        _REMEDY,
        step=step,
        cause="unstable-updates",
        subject=str(step),
    )


def confirmed_finding(trainer: Trainer, curve: RisingLoss, progress: Progress) -> Finding | None:
    """Return a finding if the updates point downhill and yet are what raised the loss."""
    assert curve.loss
    start, late = curve.step(curve.growth.start), curve.step(curve.late)
    if not (trained := trainer.training.trained):
        return None
    update = trainer.updates().get(trained[0])
    if not curve.overflows and update is not None and trainer.training.has_noise(update):
        return None  # A sampler that starts at the mode is meant to leave it.
    if trainer.training.guessed_updates and update is None and not _is_descent(trainer, curve):
        return None
    # Momentum can carry a single step uphill, and most steps may only accumulate, so ask several.
    growth = curve.growth
    samples = max(growth.start - 4, 0), growth.start, growth.risen - 1, growth.risen, curve.late
    numbers = sorted({*map(curve.step, samples)})
    others = _other_networks(trainer) if curve.overflows else []
    descends, earlier, later = False, dict[int, Any](), None
    for step in trainer.steps(numbers):
        progress("Finding where the loss began to grow", numbers.index(step.number) / len(numbers))
        if step.number == start:
            earlier = {n: _copy(step.inputs[n]) for n in (*trained, *others)}
        if step.number == late:
            later = TrainingStep(late, [*map(_copy, step.inputs)])
        descends = descends or (trainer.fits(step.number) and _descends(trainer, step))
    assert later
    if curve.undone and not _is_rolled_back(trainer, curve, {n: earlier[n] for n in trained}):
        return None

    rewound = {n: earlier.pop(n) for n in others}
    inputs = later.inputs

    def loss_with(parameters: Mapping[int, Any]) -> float:
        assert curve.loss
        given = [parameters.get(n, x) for n, x in enumerate(inputs)]
        return loss_at(trainer, TrainingStep(late, given), curve.loss)

    earlier_loss, risen = loss_with(earlier), float(curve.values[curve.late])
    setting = f"the inputs of {_step_text(late, trainer)}"
    if descends and rewound and not risen > _BLAME_FACTOR * abs(earlier_loss):
        # A rival, as in a GAN, has been trained on the blown-up results, and spoils any loss.
        inputs = [rewound.get(n, x) for n, x in enumerate(inputs)]
        earlier_loss, risen = loss_with(earlier), loss_with({})
        setting += " with the rest of the state as it was before"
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
        f"on {setting}, the parameters of "
        f"{_step_text(start, trainer)} give {earlier_loss:.3g}, not {risen:.3g}."
    )
    if trainer.training.guessed_updates and update is None:
        evidence += " They are made between the calls, as in NumPy, so this is the call's line."
    finding = finding_of(curve, at, evidence, trainer)
    finding.step, finding.loop_steps = trainer.place(start)
    finding.trace, finding.node, finding.module = trainer.trace, node.id if node else None, first
    if trainer.is_rewritten:
        finding.node, finding.loop_steps = None, {}
    return finding


def _is_descent(trainer: Trainer, curve: RisingLoss) -> bool:
    """Whether inputs that the host replaces are trained, and are not data or points of a grid.

    Each change must oppose the gradient while the loss is high, and one must be made of it.
    """
    risen = curve.growth.risen
    numbers = sorted({*map(curve.step, (risen - 1, risen, curve.late))})
    is_explained = False
    for step in trainer.steps([*filter(trainer.fits, numbers)]):
        frame, parameters = trainer.frame(step), trainer.training.parameters
        gradients = {x.position: gradient_at(trainer, frame, x, {}) for x in parameters}
        before = {n: np.array(step.inputs[n]) for n in gradients}
        moves = [
            (before[n], gradient, change)
            for n, change in changes_in(trainer, step, frame).items()
            if (gradient := gradients[n]) is not None and gradient.shape == change.shape
            if change.any()
        ]
        if moves and sum(inner_product(gradient, change) for _, gradient, change in moves) >= 0:
            return False
        is_explained = is_explained or (bool(moves) and is_update(moves))
    return is_explained


def is_update(moves: Sequence[tuple[np.ndarray, np.ndarray, np.ndarray]]) -> bool:
    """Whether new values are mostly a mix of the old, the gradient and, as for Adam, its sign.

    Each move is an array, its gradient and its change.
    """
    parts = []
    with np.errstate(all="ignore"):
        for move in moves:
            old, slope, change = (x.ravel()[:_MOST_FITTED].real.astype(float) for x in move)
            terms, new = np.stack([old, slope, np.sign(slope)], 1), old + change
            if not (np.isfinite(terms).all() and np.isfinite(new).all()):
                return False
            fitted = terms @ np.linalg.lstsq(terms, new, rcond=None)[0]
            parts.append((fitted @ fitted, new @ new))
    explained, whole = np.sum(parts, 0)
    return bool(explained > _EXPLAINED * whole)


def _is_rolled_back(trainer: Trainer, curve: RisingLoss, earlier: Mapping[int, Any]) -> bool:
    """Whether the parameters jump back to near those from before the growth."""
    assert curve.undone
    distances = [
        rms(np.asarray(step.inputs[n]) - np.asarray(x) for n, x in earlier.items()) or 0
        for step in trainer.steps([curve.step(curve.growth.end), curve.undone])
    ]
    return distances[1] < distances[0] / 2


def _other_networks(trainer: Trainer) -> list[int]:
    """The positions of the state's arrays that the loss reads, and this step does not train."""
    training = trainer.training
    return [n for n in training.state if n not in training.trained and training.is_in_loss(n)]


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
        inner_product(x, changes[n])
        for n, x in gradients.items()
        if x is not None
        and n in changes
        and x.shape[x.ndim - changes[n].ndim :] == changes[n].shape
    ]
    return sum(slopes) < 0 or (bool(changes) and not slopes)


def inner_product(a: np.ndarray, b: np.ndarray) -> float:
    with np.errstate(all="ignore"):
        return float(np.sum(a.astype(np.complex128 if a.dtype.kind == "c" else float) * b).real)


def _copy(array: Any) -> Any:
    with replaying():
        return array.copy() if hasattr(array, "is_deleted") else array
