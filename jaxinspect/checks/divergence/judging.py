"""Whether it is the updates that raise a loss, and in which layer first."""

from collections.abc import Callable, Mapping, Sequence
from typing import Any

import numpy as np

from ...execute.frames import UnavailableError
from ...execute.layers import changes_in, gradient_at, rms
from ...execute.trainers import Step, Trainer, value_in
from ...jaxpr import silencing
from ...model import Finding, Node, Value
from ...model.progress import Progress
from ...render import units
from .curves import RisingLoss, finding_of

_BLAME = 3
"""How much lower the loss must be with the earlier parameters, for the updates to be at fault."""
_MOST_SUSPECTS = 12


def judged(trainer: Trainer, curve: RisingLoss, progress: Progress) -> Finding | None:
    """None unless the updates aim downhill, and yet it is they that raised the loss."""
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
            later = Step(late, [*map(_copy, step.inputs)])
        descends = descends or _descends(trainer, step)
    assert later

    def loss_with(parameters: Mapping[int, Any]) -> float:
        assert curve.loss
        inputs = [parameters.get(n, x) for n, x in enumerate(later.inputs)]
        return loss_at(trainer, Step(late, inputs), curve.loss)

    calm, risen = loss_with(earlier), float(curve.values[curve.late])
    if not (descends and risen > _BLAME * abs(calm)):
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
        f"{calm:.3g}, not {risen:.3g}."
    )
    finding = finding_of(curve, at, evidence)
    finding.trace, finding.node, finding.module = trainer.trace, node.id if node else None, first
    return finding


def _first_layer(
    layers: Mapping[str, Sequence[int]],
    earlier: Mapping[int, Any],
    later: Step,
    loss_with: Callable[[Mapping[int, Any]], float],
) -> str:
    """The layer whose own change raises the loss most, among those that have changed most."""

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


def _descends(trainer: Trainer, step: Step) -> bool:
    """Whether its update points against its gradient. Where that is unknown, it is taken to."""
    frame, updates = trainer.frame(step), trainer.updates()
    parameters = trainer.training.parameters
    gradients = {x.position: gradient_at(trainer, frame, x, updates) for x in parameters}
    changes = changes_in(trainer, step, frame)
    slopes = [
        inner_product(x, changes[n]) for n, x in gradients.items() if x is not None and n in changes
    ]
    return sum(slopes) < 0 or (bool(changes) and not slopes)


def inner_product(a: np.ndarray, b: np.ndarray) -> float:
    with np.errstate(all="ignore"):
        return float(np.sum(a.astype(np.complex128 if a.dtype.kind == "c" else float) * b).real)


def _copy(array: Any) -> Any:
    with silencing.replaying():
        return array.copy() if hasattr(array, "is_deleted") else array


def loss_at(trainer: Trainer, step: Step, loss: tuple[Sequence[Node], Value]) -> float:
    if (found := value_in(trainer.frame(step), *loss)) is None:
        raise UnavailableError("a part of the step that a replay cannot enter")
    return float(found)
