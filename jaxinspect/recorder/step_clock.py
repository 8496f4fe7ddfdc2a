"""When each call of a function returned, in bounded memory."""

from array import array
from bisect import bisect_right
from collections.abc import Iterator
from typing import NamedTuple

import numpy as np

from ..model import Trace
from ..model.timeline import StepTimes

_MOST_STEPS = 1024
_Step = tuple[int, float, float]
"""Its number, its start and its seconds."""


class _Digest(NamedTuple):
    count: int = 0  # type: ignore[assignment]
    first: float = 0.0
    last: float = 0.0
    stride: int = 1
    kept: tuple[_Step, ...] = ()
    """The steps whose number, less one, is a multiple of `stride`."""
    slowest: _Step = (0, 0.0, 0.0)

    def extended(self, ticks: "array[float]") -> "_Digest":
        if not ticks:
            return self
        times = np.concatenate([[self.last], ticks]) if self.count else np.array(ticks)
        count, seconds, number = self.count + len(ticks), np.diff(times), self.count or 1
        stride = self.stride
        while count > stride * _MOST_STEPS:
            stride *= 2

        def steps(part: slice) -> Iterator[_Step]:
            numbers = range(number, count)[part]
            return zip(numbers, times[:-1][part].tolist(), seconds[part].tolist(), strict=True)

        kept = [x for x in self.kept if (x[0] - 1) % stride == 0]
        kept += steps(slice((1 - number) % stride, None, stride))
        slowest = self.slowest
        if len(seconds) and seconds[n := seconds.argmax()] > slowest[2]:
            [slowest] = steps(slice(n, n + 1))
        first = self.first if self.count else ticks[0]
        return _Digest(count, first, ticks[-1], stride, tuple(kept), slowest)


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
        if not digest.slowest[0]:
            return None
        numbers, starts, seconds = zip(*sorted({*digest.kept, digest.slowest}), strict=True)
        rounded = np.subtract(starts, origin).round(6).tolist(), np.round(seconds, 7).tolist()
        return StepTimes(trace, digest.count, list(numbers), *rounded)
