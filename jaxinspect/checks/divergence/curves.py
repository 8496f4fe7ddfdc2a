"""Loss curves that rise: as a program returned them, or as a replay computes them again."""

import bisect
from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Any

import numpy as np

from ...capture.growth import Growth, growth_of
from ...execute.frames import UnavailableError, value_in
from ...execute.trainers import Trainer, TrainingStep
from ...execute.training import Nested

FACTOR = 100
"""The factor by which a loss must rise to be reported."""
_SAMPLES = 8
_RECENT = 50
_MOST_FALLS = 16
_MOSTLY = 0.75


@dataclass(frozen=True)
class RisingLoss:
    """A loss curve with a stretch of growth. `loss` locates its value in the graph."""

    name: str
    steps: np.ndarray
    values: np.ndarray
    growth: Growth
    loss: Nested | None = None
    undone: int | None = None
    """The step, right after the curve's end, at which the loss is suddenly ordinary again."""
    jump: int | None = None
    """The position of a first rise that the data made, from which a further one is measured."""

    def step(self, position: int) -> int:
        return int(self.steps[position])

    @property
    def late(self) -> int:
        """The first position at which the loss has clearly risen."""
        risen = self.values[self.growth.risen : self.growth.end + 1]
        before = self.values[self.jump or self.growth.risen - 1]
        is_clear = risen >= min(10 * abs(before), np.nanmax(risen))
        return self.growth.risen + int(np.argmax(is_clear & np.isfinite(risen)))

    def past_jump(self) -> "RisingLoss | None":
        """The same curve, if it goes on to rise far above its first clear rise."""
        goes_on = self.values[self.growth.end] > FACTOR * abs(self.values[self.late])
        return replace(self, jump=self.late) if goes_on and self.jump is None else None

    def since(self, position: int) -> "RisingLoss | None":
        """The rest of the curve, if that rises by itself."""
        steps, values = self.steps[position:], self.values[position:]
        growth = growth_of(values, FACTOR, is_cut=self.undone is not None)
        return growth and replace(self, steps=steps, values=values, growth=growth)

    @property
    def overflows(self) -> bool:
        return self.growth.end + 1 < len(self.values)

    @property
    def ratios(self) -> np.ndarray:
        """Of each high value to the one before."""
        values = self.values[self.growth.risen - 1 : self.growth.end + 1]
        with np.errstate(all="ignore"):
            return np.asarray(values[1:] / np.abs(values[:-1]))

    @property
    def keeps_rising(self) -> bool:
        return self.overflows or bool(np.mean(self.ratios > 1) > _MOSTLY)


def rising_loss(
    name: str, steps: Any, values: Any, loss: Nested | None = None
) -> RisingLoss | None:
    growth = None if np.iscomplexobj(values) else growth_of(values, FACTOR)
    return growth and RisingLoss(name, steps, np.asarray(values, float), growth, loss)


def undone_loss(steps: Any, values: Any) -> RisingLoss | None:
    """The highest rise that ends in a sudden fall, as when a run goes back to a checkpoint."""
    if np.iscomplexobj(values) or not np.isfinite(values := np.asarray(values, float)).any():
        return None
    positions = np.flatnonzero(np.isfinite(values))
    finite = values[positions]
    level = abs(finite[0])
    falls = np.flatnonzero((finite[:-1] > FACTOR * level) & (finite[1:] <= 2 * level))
    for fall in falls[np.argsort(-finite[falls])][:_MOST_FALLS]:
        cut = positions[fall + 1]
        growth = growth_of(values[:cut], FACTOR, is_cut=True)
        # One high value, or several that only fall, are a bad batch or a line search's trials.
        if growth and (np.diff(values[growth.risen : growth.end + 1]) > 0).any():
            return RisingLoss("", steps[:cut], values[:cut], growth, undone=int(steps[cut]))
    return None


def of_one_training(curve: RisingLoss, trainer: Trainer) -> RisingLoss | None:
    """Leave out the earlier models that the same step trained, as in a sweep."""
    rest: RisingLoss | None = curve
    while rest and (first := _new_start_in(rest, trainer)) is not None:
        rest = rest.since(first)
    return rest


def _new_start_in(curve: RisingLoss, trainer: Trainer) -> int | None:
    """The position at which another training begins, while the loss seems to begin its rise."""
    start, risen = curve.growth.start, curve.growth.risen
    for position in reversed(range(start, risen)[-_RECENT:]):
        step = curve.step(position)
        # If no step passes its parameters on in a way that the log can see, this shows nothing.
        if not trainer.continues(step) and trainer.continues(curve.step(position + 1)):
            return position + 1
    return None


def recomputed(
    name: str, trainer: Trainer, numbers: Sequence[int], since: int
) -> RisingLoss | None:
    """Sample the loss back from the last of these steps, or from where it stops being finite.

    `since` is a position in `numbers` that probably lies just before that.
    """
    loss, known = trainer.training.losses[0], dict[int, float]()

    def measure(*positions: int) -> list[float]:
        new = sorted({*positions} - known.keys())
        for position, step in zip(new, trainer.steps([numbers[x] for x in new]), strict=True):
            known[position] = loss_at(trainer, step, loss)
        return [known[x] for x in positions]

    def is_bad(position: int) -> bool:
        return not np.isfinite(measure(position)[0])

    def curve_of(positions: list[int]) -> RisingLoss | None:
        steps = np.array([numbers[x] for x in positions])
        return rising_loss(name, steps, [known[x] for x in positions], loss)

    end = len(numbers) - 1
    if is_bad(end):
        end = bisect.bisect(range(end), False, lo=0 if is_bad(since) else since, key=is_bad) - 1
    if end < 2:
        return None
    *before, last = measure(0, max(end - _RECENT, 0), end)
    if not last > FACTOR * min(map(abs, before)):  # Most runs end here, and cheaply.
        return None
    back = np.r_[np.arange(_SAMPLES), np.geomspace(_SAMPLES, max(end, _SAMPLES), 2 * _SAMPLES)]
    measure(*np.clip(end - back.astype(int), 0, None).tolist())
    while curve := curve_of(positions := sorted(x for x in known if x <= end + 1)):
        # Sample ever more densely around the start, until the steps beside it are known.
        start, risen = curve.growth.start, curve.growth.risen
        gaps = [positions[n : n + 2] for n in {start, risen - 1}]
        if not (wide := [x for x in gaps if x[1] - x[0] > 1]):
            return curve
        measure(*(int(n) for low, high in wide for n in np.linspace(low, high, _SAMPLES)))
    return None


def loss_at(trainer: Trainer, step: TrainingStep, loss: Nested) -> float:
    if (found := value_in(trainer.frame(step), *loss)) is None:
        raise UnavailableError("a part of the step that a replay cannot enter")
    return float(found.mean())  # Of the shards or the members of an ensemble, if any.
