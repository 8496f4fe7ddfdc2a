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
"""The share of a change's square that its gradient accounts for. Of fresh data it is up to half."""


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
    if is_on_host := bool(trainer.training.guessed_updates) and update is None:
        if not _is_descent(trainer, curve):
            return None
    elif not (curve.keeps_rising or trainer.continues(curve.step(curve.growth.risen - 1))):
        return None  # Another training began, from a worse start.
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
        # Data on a larger scale raises the loss at once, and may then make the step too long.
        further = curve.past_jump() if descends else None
        return confirmed_finding(trainer, further, progress) if further else None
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
    if is_on_host:
        evidence += " They are made between the calls, as in NumPy, so this is the call's line."
    finding = finding_of(curve, at, evidence, trainer)
    finding.step, finding.loop_steps = trainer.place(start)
    finding.trace, finding.node, finding.module = trainer.trace, node.id if node else None, first
    if trainer.is_rewritten:
        finding.node, finding.loop_steps = None, {}
    return finding


def _is_descent(trainer: Trainer, curve: RisingLoss) -> bool:
    """Whether inputs that the host replaces are trained, and are not data or points of a grid.

    The changes that raise the loss must oppose the gradient, and one must be made of it. A solver
    that starts again from far away may do that too, but then the loss does not keep rising.
    """
    risen = curve.growth.risen
    steepest = risen - 1 + np.argsort(-curve.ratios)[:2]
    numbers = sorted({*map(curve.step, (risen - 1, risen, curve.late, *steepest))})
    is_explained, is_driven = False, curve.keeps_rising
    for step in trainer.steps([*filter(trainer.fits, numbers)]):
        frame, parameters = trainer.frame(step), trainer.training.parameters
        gradients = {x.position: gradient_at(trainer, frame, x, {}) for x in parameters}
        moves = [
            (gradient, change)
            for n, change in changes_in(trainer, step, frame).items()
            if (gradient := gradients[n]) is not None and gradient.shape == change.shape
            if change.any()
        ]
        if not moves:
            continue
        if (slope := sum(inner_product(*x) for x in moves)) >= 0:
            return False
        is_explained = is_explained or is_update(moves)
        if step.number == curve.step(risen - 1):
            # Adam's loss may jump only once. No new start is that near to downhill by chance.
            lengths = [sum(inner_product(x[n].conj(), x[n]) for x in moves) ** 0.5 for n in (0, 1)]
            least_cosine = 0.1 + 4 / sum(x[0].size for x in moves) ** 0.5
            is_driven = is_driven or -slope > least_cosine * lengths[0] * lengths[1]
    return is_explained and is_driven


def is_update(moves: Sequence[tuple[np.ndarray, np.ndarray]]) -> bool:
    """Whether changes are mostly a mix of the gradient and, as for Adam, its sign.

    Each move is an array's gradient and its change.
    """
    parts = []
    for move in moves:
        slope, change = (x.ravel()[:_MOST_FITTED].real.astype(float) for x in move)
        if not (np.isfinite(slope).all() and np.isfinite(change).all()):
            return False
        terms = np.stack([slope / (np.abs(slope).max() or 1), np.sign(slope)], 1)
        fitted = terms @ np.linalg.lstsq(terms, change, rcond=None)[0]
        parts.append((inner_product(fitted, fitted), inner_product(change, change)))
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
