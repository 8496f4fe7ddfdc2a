"""Decides which executions stay within the budget: the first, the latest, and where NaNs began."""

import time
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import numpy as np

from ..compat.calls import host_view
from .entries import SMALL_BYTES, Entry, is_on_host, is_ready, nbytes, readable

_WINDOW_BYTES = 16 * 2**20
"""Holding more would cost a training loop time, as each step would touch fresh memory."""
_MOST_SCANNED = 2**20
_ALWAYS_READ = 1_000
_SLOW_S = 1e-3
"""Reading a run's scalars is lost in a run that takes this long."""
_CONTEXT = 2
"""How many entries before one with a new NaN are kept with it."""


class Shelf:
    """Takes the older entries off the journal's hands, and keeps a few."""

    def __init__(self, budget: int) -> None:
        self.kept: list[Entry] = []
        self.window = min(_WINDOW_BYTES, budget // 4)
        """The weight of the latest entries, past which the older ones come here."""
        self._budget = budget
        self._weight = 0
        self._since = time.perf_counter()

    def take(self, lasts: Sequence[Entry], count: int, unpack: Callable[[], list[Entry]]) -> None:
        """`lasts` has the last of each executable among `count` entries, which `unpack` gives.

        A NaN mostly stays, so those say whether to look at the rest. For one that passes, the
        scalars of the rest are read. A result that is not ready goes unread: nothing waits here.
        """
        now = time.perf_counter()
        is_slow, self._since = now - self._since > count * _SLOW_S, now
        rooms = {}
        for last in lasts:
            if _pattern(last, _MOST_SCANNED) - last.series.patterns:
                rooms[last.series] = _MOST_SCANNED
            elif (is_slow or last.number < _ALWAYS_READ) and any(_read(last, 0)):
                rooms.setdefault(last.series, 0)
        fits = any(self._weight + x.weight <= self.window or x.number < count for x in lasts)
        if rooms or fits:
            self._keep(unpack(), rooms)

    def is_routine(self, number: int, results: Sequence[Any]) -> bool:
        """Whether a tiny call is a late one, which has run and is finite."""
        if number < _ALWAYS_READ:
            return False
        for _, array in readable(results):
            values = host_view(array) if array.is_ready() else None
            if values is None or 0 in np.isfinite(values).tobytes():
                return False
        return True

    def pass_over(self, count: int) -> bool:
        """Let routine calls go unread, unless they took long enough to hide the reading."""
        now = time.perf_counter()
        if is_quick := now - self._since <= count * _SLOW_S:
            self._since = now
        return is_quick

    def _keep(self, entries: list[Entry], rooms: dict[Any, int]) -> None:
        suspects = set()
        for index, entry in enumerate(entries):
            series = entry.series
            if series in rooms and (new := _pattern(entry, rooms[series]) - series.patterns):
                series.patterns |= new
                suspects.add(index)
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


def _read(entry: Entry, room: int) -> Iterator[tuple[int, Any]]:
    """The scalar results, and as many others as fit in `room` bytes."""
    for index, array in readable(entry.results()):
        if array.shape:
            size = nbytes(array)
            if size > room or (size > SMALL_BYTES and not is_on_host(array)):
                continue
            room -= size
        if is_ready(array) and (values := host_view(array)) is not None:
            yield index, values


def _pattern(entry: Entry, room: int) -> set[tuple[int, bool]]:
    """Which results hold a NaN, and which only an infinity."""
    return {
        (index if entry.trace else 0, bool(np.isnan(values).any()))
        for index, values in _read(entry, room)
        if np.count_nonzero(np.isfinite(values)) < values.size
    }
