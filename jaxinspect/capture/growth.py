"""Finds where a curve, such as a loss, starts to diverge."""

from typing import NamedTuple

import numpy as np

_RECENT = 50
"""The steps against which one is judged to be ordinary."""


class Growth(NamedTuple):
    """Positions in the curve."""

    start: int
    """The last ordinary step."""
    risen: int
    """The first step from which it stays above anything ordinary."""
    end: int
    """The last finite step."""


def growth_of(curve: np.ndarray, factor: float, *, is_cut: bool = False) -> Growth | None:
    """None unless it ends `factor` times above where it began, or does so and then overflows.

    It must have been high for a few steps, unless the curve `is_cut` short.
    """
    with np.errstate(all="ignore"):
        values = np.asarray(curve, np.float64)
        bad = np.flatnonzero(~np.isfinite(values))
        # One bad step that the run gets over is skipped. One that lasts ends the curve.
        lasting = [x for x in bad[:1000] if not np.isfinite(values[x : x + 3]).any()]
        stop = lasting[0] if lasting else len(values)
        positions = np.flatnonzero(np.isfinite(values[:stop]))
        values = values[positions]
        if len(values) < (2 if lasting else 3):
            return None
        level = abs(values[0]) or np.abs(values[: len(values) // 2]).max()
        if lasting and len(values) > 2:  # Before an overflow it may not pass its start by much.
            level = min(level, np.median(np.abs(values[-_RECENT:-2])))
        tail = values[-1:] if lasting or is_cut else values[-3:]
        if not (level and tail.max() > factor * level and tail.min() > np.sqrt(factor) / 3 * level):
            return None
        if values[-1] <= 2 * level:  # A spike that is over.
            return None
        start = risen = int(np.flatnonzero(values <= 2 * level)[-1])
        while start and (
            values[start - 1] < values[start] or _stands_out(values[start], values[:start])
        ):
            start -= 1
    return Growth(*(int(positions[x]) for x in (start, risen + 1, -1)))


def _stands_out(value: float, before: np.ndarray) -> bool:
    recent = before[-_RECENT:]
    middle = np.median(recent)
    return bool(value > recent[: len(recent) // 2 + 1].max() and value > middle + abs(middle))
