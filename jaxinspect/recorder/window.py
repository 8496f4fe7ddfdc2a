"""The latest runs, which stay whole until the device is done with them and they have been read."""

import operator
import threading

from .entries import Entry, is_deleted, is_ready, strong
from .retention import Call, Item, Retention, lightened

_LONGEST = 160
"""More results than this would no longer fit the processor's cache."""
_WEIGHT = operator.attrgetter("weight")


class Window:
    def __init__(self, retention: Retention, budget: int) -> None:
        """Runs that are not ready may pile up to `budget`."""
        self.items: list[Item] = []
        self._retention, self.budget, self.weight = retention, budget, retention.window
        self._room, self._longest = retention.window, _LONGEST
        self._read = 0
        """How many of the items have been read."""
        self.open: set[Entry] = set()
        """Those that are still running."""
        self._lock = threading.RLock()

    def add(self, item: Item) -> None:
        self.items.append(item)
        self._room -= item.weight
        if self._room < 0 or len(self.items) > self._longest:
            self._trim()

    def extend(self, calls: list[Call], weight: int) -> None:
        self.items += calls
        self._room -= weight
        if self._room < 0 or len(self.items) > self._longest // 2:
            self._trim()

    def spend(self, weight: int) -> None:
        self._room -= weight
        if self._room < 0:
            self._trim()

    def everything(self) -> list[Item]:
        with self._lock:
            return self._retention.kept + self.items

    def read_all(self, *, may_wait: bool = True) -> None:
        with self._lock:
            # The last may be a gradient whose backward pass is yet to come.
            is_growing = not may_wait and self.items and isinstance(self.items[-1], Entry)
            count = self._closed(len(self.items) - bool(is_growing))
            while not may_wait and count > self._read and not _has_run(self.items[count - 1]):
                count -= 1
            self._read_to(count)

    def _read_to(self, count: int) -> None:
        if count > self._read:
            fresh, self._read = self.items[self._read : count], count
            self._retention.read(fresh)

    def _closed(self, count: int) -> int:
        """How many of the first items have ended."""
        last = self.items[-1] if count and count == len(self.items) else None
        if isinstance(last, Entry) and last.trace is None:  # More operations may join it.
            count -= 1
        if not self.open:
            return count
        return next(
            (n for n, x in enumerate(self.items[:count]) if type(x) is Entry and x in self.open),
            count,
        )

    def _trim(self) -> None:
        if not self._lock.acquire(blocking=False):
            return
        try:
            items, window = self.items, self._retention.window
            for share in (7 / 8, 1 / 2):
                count = self._closed(int(len(items) * share))
                if count and _has_run(items[count - 1]):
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
        older = self.items[:count]
        del self.items[:count]
        self._read -= count
        self._retention.take(older)

    def _lighten(self) -> int:
        """The host is far ahead of the device. Calls give up their arrays, and others go unread."""
        weight = sum(map(_WEIGHT, self.items))
        for n in range(self._read, self._closed(len(self.items) - 1)):
            if weight <= self.budget // 2:
                break
            item = self.items[n]
            weight -= item.weight
            if isinstance(item, Call):
                self.items[n] = lightened(item, 0)
            else:
                item.give_up()
            weight += self.items[n].weight
        return weight


def _has_run(item: Item) -> bool:
    """A result that has been donated no longer tells, so the last that is left is asked."""
    results = (
        item.results
        if isinstance(item, Call)
        else [x for y in item.operations[-1:] for x in y.results]
    )
    left = (x for x in map(strong, reversed(results)) if x is not None and not is_deleted(x))
    return is_ready(next(left, None))
