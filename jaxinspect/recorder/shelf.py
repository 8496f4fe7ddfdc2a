"""Decides which executions stay within the budget: the first, the latest, and where NaNs began."""

import time
from collections import defaultdict
from collections.abc import Sequence
from typing import Any

import jax
import numpy as np

from .entries import SMALL_BYTES, Entry, Series, is_on_host, nbytes, readable

_WINDOW_BYTES = 16 * 2**20
"""Holding more would cost a training loop time, as each step would touch fresh memory."""
_MOST_SCANNED = 4 * 2**20
_ALWAYS_READ = 2_000
_SHARE_OF_TIME = 0.004
_CONTEXT = 2
"""How many entries before one with a new NaN are kept with it."""


class Shelf:
    """Takes the older entries off the journal's hands, and keeps a few."""

    def __init__(self, budget: int) -> None:
        self.kept: list[Entry] = []
        self.window = min(_WINDOW_BYTES, budget // 4)
        """The weight of the latest entries, past which the older half comes here."""
        self._budget = budget
        self._weight = 0
        self._credit, self._since = 0.0, time.perf_counter()

    def take(self, entries: Sequence[Entry]) -> None:
        """A result that is not ready goes unread, so that this waits for nothing."""
        began = time.perf_counter()
        self._credit = min(self._credit + _SHARE_OF_TIME * (began - self._since), 0.02)
        with jax.transfer_guard("allow"):
            suspects = self._suspects(entries, began + self._credit)
        self._since = time.perf_counter()
        self._credit = max(self._credit - (self._since - began), 0.0)
        near = {index - back for index in suspects for back in range(_CONTEXT + 1)}
        for index, entry in enumerate(entries):
            if index in suspects:
                room = self._budget // 2
            elif index in near or (entry.trace and not entry.number):
                room = self._budget // 4
            else:
                room = self.window
            if self._weight + entry.weight <= room:
                self.kept.append(entry)
                self._weight += entry.weight

    def _suspects(self, entries: Sequence[Entry], deadline: float) -> set[int]:
        """A NaN mostly stays, so each function's last run says whether to look at the others.

        For one that passes, the scalars of the others are read: early on, and while there is time.
        """
        by_series: dict[Series, list[int]] = defaultdict(list)
        for index, entry in enumerate(entries):
            by_series[entry.series].append(index)
        suspects = set()
        for series, indices in by_series.items():
            is_new = _pattern(entries[indices[-1]], _MOST_SCANNED) - series.patterns
            for index in indices:
                is_early = entries[index].number < _ALWAYS_READ
                if not (is_new or is_early) and time.perf_counter() > deadline:
                    break
                pattern = _pattern(entries[index], _MOST_SCANNED if is_new else 0)
                if pattern - series.patterns:
                    series.patterns |= pattern
                    suspects.add(index)
        return suspects


def _pattern(entry: Entry, room: int) -> set[Any]:
    """Which results hold a NaN, and which an infinity. Beyond `room` bytes, only scalars."""
    found = set()
    for index, array in readable(entry.results()):
        size = nbytes(array)
        if array.shape and (size > room or (size > SMALL_BYTES and not is_on_host(array))):
            continue
        room -= size
        if not getattr(array, "is_fully_addressable", True) or not is_ready(array):
            continue
        try:
            values = np.asarray(array)
        except RuntimeError:  # The computation failed, which is for the user to meet.
            continue
        if not np.isfinite(values).all():
            found.add((index if entry.trace else 0, bool(np.isnan(values).any())))
    return found


def is_ready(array: Any) -> bool:
    return not hasattr(array, "is_ready") or array.is_deleted() or array.is_ready()
