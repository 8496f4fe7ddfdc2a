"""Holds the latest runs until the device is done with them, and their results can be read."""

import threading
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from itertools import islice
from operator import attrgetter
from typing import Any

from ..runtime.arrays import wait_for
from .entries import RecordedFunction, RunEntry
from .held_calls import (
    LARGEST_KEY,
    CallEntry,
    Item,
    alive_results,
    are_ready,
    forget_lost,
    has_run,
    is_finished,
    is_released,
    lightened,
)
from .retention import RetentionPolicy

_LONGEST = 160
"""More results than this would no longer fit the processor's cache."""
_WHOLE_EVERY = 64
"""Of a function with large results, so many first calls stay whole, and then one in so many."""
_MOST_HELD_RESULTS = 256 * 2**10
_MANY_LEAVES = 32
_WEIGHT = attrgetter("weight")


class RecentRuns:
    def __init__(self, retention: RetentionPolicy, budget: int) -> None:
        """`budget` is how many bytes the runs that are not ready yet may hold."""
        self.items: list[Item] = []
        self._retention, self.budget, self.weight = retention, budget, retention.window
        self._room, self._longest = retention.window, _LONGEST
        self._read = 0
        """How many of the items have been read."""
        self.open: set[RunEntry] = set()
        """Those that are still running."""
        self.mark_novel = retention.novel.add
        self._lock = threading.RLock()
        self._untrimmed: set[int] = set()
        """The threads that are within `trimmed_afterwards`."""

    def add(self, item: Item) -> None:
        self.items.append(item)
        self._room -= item.weight
        if self._room < 0 or len(self.items) > self._longest:
            self._trim()

    def add_call(self, call: CallEntry) -> None:
        """Add a call, and let go of the large results of the same function's call before."""
        function = call.function
        is_large, has_many = function.weight > self.weight, function.scalars.count >= _MANY_LEAVES
        if is_large:
            call = lightened(call)
        is_costly = has_many if is_large else function.result_bytes > _MOST_HELD_RESULTS
        if is_costly and call.number > _WHOLE_EVERY:
            self._release_latest(function)
        if has_many:
            earlier = (x for x in reversed(self.items) if x.function is function)
            for settled in islice(earlier, 1, 2):  # The program may still hold the latest's state.
                if isinstance(settled, CallEntry) and is_released(settled):
                    forget_lost(settled)
        self.add(call)

    def _release_latest(self, function: RecordedFunction) -> None:
        """While results are held, each call writes its own to memory that is not in the cache."""
        with self._lock:
            items = self.items
            n = next((n for n in range(len(items))[::-1] if items[n].function is function), -1)
            call, kernel = items[n] if n >= self._read else None, function.kernel
            is_replayable = kernel and not (kernel.obstacle or kernel.is_shared)
            if isinstance(call, CallEntry) and call.number % _WHOLE_EVERY and is_replayable:
                items[n] = lightened(call, LARGEST_KEY)
                self._room += call.weight - items[n].weight

    def extend(self, calls: list[CallEntry], weight: int) -> None:
        self.items += calls
        self.spend(weight)

    def spend(self, weight: int) -> None:
        self._room -= weight
        if self._room < 0:
            self._trim()

    @contextmanager
    def trimmed_afterwards(self) -> Iterator[None]:
        """For adding runs under a lock. A trim reads results, so it may wait for a callback."""
        self._untrimmed.add(thread := threading.get_ident())
        try:
            yield
        finally:
            self._untrimmed.discard(thread)
        if self._room < 0 or len(self.items) > self._longest:
            self._trim()

    def may_skip(self, results: Sequence[Any]) -> bool:
        """Whether the runs up to the one with these results can be read now, and then dropped."""
        is_needed = self.open or self._retention.is_collecting or self._retention.log.is_shared
        return not is_needed and are_ready(results)

    def drain(self) -> bool:
        """Retire every run, as later ones have finished. False if those may not skip the window."""
        if self.items and self._lock.acquire(blocking=False):
            try:
                if self.items and has_run(self.items[-1]):
                    self._retire(len(self.items))
                    self._room, self._longest = self.weight, _LONGEST
            finally:
                self._lock.release()
        return not (self.items or self._retention.is_collecting)

    def everything(self) -> list[Item]:
        with self._lock:
            return self._retention.kept + self.items

    def read_all(self, *, may_wait: bool = True) -> None:
        with self._lock:
            # The last may be a gradient whose backward pass is yet to come.
            is_growing = not may_wait and self.items and isinstance(self.items[-1], RunEntry)
            count = self._closed(len(self.items) - bool(is_growing))
            while not may_wait and count > self._read and not has_run(self.items[count - 1]):
                count -= 1
            self._read_to(count)

    def has_unfinished(self) -> bool:
        """Whether a run may still be waiting for another rank."""
        return self._retention.log.is_shared and not all(map(is_finished, [*self.items]))

    def wait_for_all(self) -> None:
        """Wait even for other ranks."""
        wait_for(
            x
            for item in self.everything()
            for x in alive_results(item)
            if hasattr(x, "block_until_ready")
        )

    def _read_to(self, count: int) -> None:
        if self._retention.log.is_shared:  # A run that waits for another rank may never end.
            waiting = (n for n in range(self._read, count) if not is_finished(self.items[n]))
            count = next(waiting, count)
        if count > self._read:
            fresh, self._read = self.items[self._read : count], count
            self._retention.read(fresh)

    def _closed(self, count: int) -> int:
        """How many of the first items have ended."""
        last = self.items[-1] if count and count == len(self.items) else None
        if isinstance(last, RunEntry) and last.trace is None:  # More operations may join it.
            count -= 1
        if not self.open:
            return count
        return next(
            (n for n, x in enumerate(self.items[:count]) if type(x) is RunEntry and x in self.open),
            count,
        )

    def _trim(self) -> None:
        if threading.get_ident() in self._untrimmed or not self._lock.acquire(blocking=False):
            return
        try:
            items, window = self.items, self._retention.window
            for share in (7 / 8, 1 / 2):
                count = self._closed(int(len(items) * share))
                if count and has_run(items[count - 1]):
                    self._retire(count)
                    break
            if (weight := sum(map(_WEIGHT, items))) > self.budget:
                weight = self._lighten()
            self._room = max(window - weight, window // 8)
            self._longest = max(_LONGEST, len(items) + _LONGEST // 8)
        finally:
            self._lock.release()

    def _retire(self, count: int) -> None:
        self._read_to(count)
        count = min(count, self._read)
        older = self.items[:count]
        del self.items[:count]
        self._read -= count
        self._retention.take(older)

    def _lighten(self) -> int:
        """Drop the arrays of unread runs, when the host is far ahead of the device."""
        weight = sum(map(_WEIGHT, self.items))
        for n in range(self._read, self._closed(len(self.items) - 1)):
            if weight <= self.budget // 2:
                break
            item = self.items[n]
            weight -= item.weight
            if isinstance(item, CallEntry):
                self.items[n] = lightened(item, 0)
            else:
                item.give_up()
            weight += self.items[n].weight
        return weight
