"""When each call of a function returned, in bounded memory."""

from array import array
from bisect import bisect_right
from typing import NamedTuple

import numpy as np

from ..model import Trace
from ..model.timeline import StepTimes

_MOST_STEPS = 1024
_NO_STEPS = np.zeros((0, 3))
"""Each row has a step's number, its start and its seconds."""


class _Digest(NamedTuple):
    count: int = 0  # type: ignore[assignment]
    first: float = 0.0
    last: float = 0.0
    stride: int = 1
    kept: np.ndarray = _NO_STEPS
    """The steps whose number, less one, is a multiple of `stride`."""
    slowest: np.ndarray = _NO_STEPS

    def extended(self, ticks: "array[float]") -> "_Digest":
        if not ticks:
            return self
        times = np.concatenate([[self.last], ticks]) if self.count else np.array(ticks)
        count, seconds, number = self.count + len(ticks), np.diff(times), self.count or 1
        stride = self.stride
        while count > stride * _MOST_STEPS:
            stride *= 2

        def steps(at: np.ndarray) -> np.ndarray:
            return np.column_stack([number + at, times[at], seconds[at]])

        fresh = steps(np.arange((1 - number) % stride, len(seconds), stride))
        kept = np.concatenate([self.kept[:: stride // self.stride], fresh])
        slowest = self.slowest
        if seconds.max(initial=0) > slowest[:, 2].max(initial=0):
            slowest = steps(seconds.argmax(0, keepdims=True))
        first = self.first if self.count else ticks[0]
        return _Digest(count, first, ticks[-1], stride, kept, slowest)


class StepClock:
    """The program's thread appends to `ticks`, one other calls `digest`, and any may read."""

    __slots__ = ("_digest", "ticks")

    def __init__(self) -> None:
        self.ticks = array("d")
        """Readings of `time.perf_counter` that are yet to be digested."""
        self._digest = _Digest()

    def digest(self) -> None:
        if (count := len(self.ticks)) >= _MOST_STEPS:
            self._digest = self._digest.extended(self.ticks[:count])
            del self.ticks[:count]

    def span(self) -> float:
        """The seconds from its first call to its last."""
        digest, ticks = self._digest, self.ticks[:]
        if not ticks:
            return digest.last - digest.first
        return ticks[-1] - (digest.first if digest.count else ticks[0])

    def steps(self, trace: Trace, origin: float) -> StepTimes | None:
        """With times that count from `origin`. None before the second call."""
        ticks, digest = self.ticks[:], self._digest
        # Another thread may have digested some since they were copied.
        digest = digest.extended(ticks[bisect_right(ticks, digest.last) :])
        if not len(digest.slowest):
            return None
        rows = np.concatenate([digest.kept, digest.slowest])
        numbers, starts, seconds = rows[np.unique(rows[:, 0], return_index=True)[1]].T
        rounded = (starts - origin).round(6).tolist(), seconds.round(7).tolist()
        return StepTimes(trace, digest.count, numbers.astype(int).tolist(), *rounded)
