"""A loss curve that rises, and what is said of it."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from ...capture.growth import Growth, growth_of
from ...model import Finding, Location, Node, Value
from ...recorder.entries import Function
from ...render import units
from ..sentences import joined

KIND = "divergence"
FACTOR = 100
"""How far a loss must rise."""
_REMEDY = (
    "Lower the learning rate or warm it up, clip the gradients (optax.clip_by_global_norm), or "
    "bring the inputs and targets to a scale near 1."
)


@dataclass(frozen=True)
class RisingLoss:
    name: str
    steps: np.ndarray
    values: np.ndarray
    growth: Growth
    loss: tuple[Sequence[Node], Value] | None = None

    def step(self, position: int) -> int:
        return int(self.steps[position])

    @property
    def late(self) -> int:
        """The first position at which it has clearly risen."""
        risen = self.values[self.growth.risen : self.growth.end + 1]
        is_clear = risen >= min(10 * abs(self.values[self.growth.risen - 1]), np.nanmax(risen))
        return self.growth.risen + int(np.argmax(is_clear & np.isfinite(risen)))

    @property
    def overflows(self) -> bool:
        return self.growth.end + 1 < len(self.values)


def rising_loss(name: str, steps: Any, values: Any, loss: Any = None) -> RisingLoss | None:
    growth = None if np.iscomplexobj(values) else growth_of(values, FACTOR)
    return growth and RisingLoss(name, steps, np.asarray(values, float), growth, loss)


def loss_name(function: str, path: str) -> str:
    return f"The loss{'' if path == 'result' else f' `{units.shorten(path, 60)}`'} of `{function}`"


def _story(curve: RisingLoss) -> str:
    start, end = curve.growth.start, curve.growth.end
    story = (
        f"{curve.name} began to grow after step {curve.step(start):,}, counting from 0: from "
        f"{curve.values[start]:.3g} to {curve.values[end]:.3g} at step {curve.step(end):,}"
    )
    return story + (", and then past any finite number." if curve.overflows else ".")


def note_of(curve: RisingLoss, function: Function) -> Finding:
    remedy = "Press Diagnose, or call diagnose() on the recording, to see why."
    at = function.location or function.trace.location
    note = Finding(KIND, "note", at, "The loss grows", _story(curve), remedy)
    note.trace, note.step = function.trace, curve.step(curve.growth.start)
    return note


def finding_of(curve: RisingLoss, at: Location | None, evidence: str) -> Finding:
    step = curve.step(curve.growth.start)
    return Finding(
        KIND,
        "error" if curve.overflows else "warning",
        at,
        f"The loss diverges from step {step:,}",
        joined(_story(curve), evidence),
        _REMEDY,
        step=step,
    )
