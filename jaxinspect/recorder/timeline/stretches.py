"""A sequence of labelled stretches of time that never grows past a fixed length."""

from bisect import bisect_left
from itertools import accumulate
from typing import Generic, TypeVar

from ...model.timeline import Window

Label = TypeVar("Label")
MOST_STRETCHES = 4096
_MOST_SPARED = MOST_STRETCHES // 8


class Stretches(Generic[Label]):
    """One thread adds to it, and any may copy it."""

    def __init__(self) -> None:
        self._rows: list[tuple[float, Label, float]] = []
        """The end of each stretch, its label, and the seconds of overhead within it."""

    @property
    def end(self) -> float:
        return self._rows[-1][0] if self._rows else 0.0

    @property
    def is_full(self) -> bool:
        return len(self._rows) >= MOST_STRETCHES

    def copy(self) -> list[tuple[float, Label, float]]:
        return self._rows.copy()

    def add(self, end: float, label: Label, overhead: float) -> None:
        if self._rows and self._rows[-1][1] == label:
            self._rows[-1] = end, label, self._rows[-1][2] + overhead
        else:
            self._rows.append((end, label, overhead))

    def thin(self, spared: Window) -> None:
        """Resample on an even grid, except within `spared`. Each label keeps its share, roughly."""
        ends, labels, overheads = zip(*self._rows, strict=True)
        totals, cells = [0.0, *accumulate(overheads)], MOST_STRETCHES // 2
        inside = ends[max(bisect_left(ends, spared[0]) - 1, 0) : bisect_left(ends, spared[1]) + 1]
        cuts = {ends[-1] * (n / cells) for n in range(1, cells + 1)}
        cuts |= set(inside[:: len(inside) // _MOST_SPARED + 1])

        def overhead_until(time: float) -> float:
            n = bisect_left(ends, time)
            start = ends[n - 1] if n else 0.0
            return float(totals[n] + overheads[n] * (time - start) / (ends[n] - start or 1))

        thinned = Stretches[Label]()
        for end in sorted(cuts):
            label = labels[bisect_left(ends, (thinned.end + end) / 2)]
            thinned.add(end, label, overhead_until(end) - overhead_until(thinned.end))
        self._rows = thinned._rows
