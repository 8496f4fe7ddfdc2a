"""Which runs keep their arrays.

`RecentRuns` holds the latest until the device is done with them. `RetentionPolicy` then reads their
results, and keeps the first runs and those around each new NaN. A replay can reach the others.
"""

import operator
import threading
import weakref
from collections.abc import Iterable, Iterator, Sequence
from contextlib import contextmanager
from operator import attrgetter
from typing import Any, NamedTuple

import numpy as np

from ..capture.call_log import CallLog
from ..capture.footprints import ARRAY_BYTES
from ..capture.scalars import NonfinitePattern
from ..model import Location
from ..runtime.arrays import DEVICE_ARRAYS, host_view, send_to_host, wait_for
from ..runtime.ranks import is_shared
from .entries import (
    SMALL_BYTES,
    LargeArrays,
    RecordedFunction,
    ResultKey,
    RunEntry,
    Series,
    Way,
    any_failed,
    is_deleted,
    is_on_host,
    is_ready,
    key_of,
    nbytes,
    readable,
    strong,
)

WINDOW_BYTES = 16 * 2**20
"""Holding more would cost a training loop time, as each step would touch fresh memory."""
_MOST_SCANNED = 2**20
_CONTEXT = 2
"""How many runs on each side of one with a new NaN are kept with it."""
_MOST_RELAPSES = 8
_MOST_EVIDENCE = 2
_ARRAYS = DEVICE_ARRAYS | {np.ndarray}
_REFERENCE_BYTES = 128
_NUMBER = attrgetter("number")


class CallEntry(NamedTuple):
    """A jitted call in a cheap form. `Steps` makes a `RunEntry` of it when needed."""

    function: RecordedFunction
    weight: int
    number: int
    location: Location | None
    args: Sequence[Any]
    results: Sequence[Any]
    index: int | None  # type: ignore[assignment]


Item = CallEntry | RunEntry


def lightened(call: CallEntry, largest: int = SMALL_BYTES) -> CallEntry:
    """The same call with weak references to its large arrays, which a replay can remake."""
    function = call.function
    if largest not in function.large:
        function.large[largest] = _large_arrays(function, largest)
    of_args, of_results, weight = function.large[largest]
    args, results = _weakened(call.args, of_args), _weakened(call.results, of_results)
    return CallEntry(function, weight, call.number, call.location, args, results, call.index)


def _large_arrays(function: RecordedFunction, largest: int) -> LargeArrays:
    args, results = ([n for n, x in enumerate(sizes) if x > largest] for sizes in function.sizes)
    small = [x for sizes in function.sizes for x in sizes if x <= largest]
    weight = sum(small) + ARRAY_BYTES * (len(small) + len(function.scalars.to_read))
    weight += _REFERENCE_BYTES * sum(map(len, function.sizes))
    to_read = {*function.scalars.to_read}
    return LargeArrays(args, [n for n in results if n not in to_read], weight)


def _weakened(held: Sequence[Any], positions: list[int]) -> list[Any]:
    found = [*held]
    for n in positions:
        if type(array := found[n]) in _ARRAYS:
            found[n] = weakref.ref(array)
    return found


class RetentionPolicy:
    def __init__(self, budget: int, log: CallLog) -> None:
        self.kept: list[Item] = []
        self.window = min(WINDOW_BYTES, budget // 3)
        """The weight of the recent runs, and that of the first ones."""
        self._budget, self.log = budget, log
        self._weight = 0
        self._suspects: dict[int, Series | None] = {}
        """By `id`, the bad runs to keep once they leave the window.

        Of a function that has often gone bad and recovered only the latest stays, and names it.
        """
        self._latest_relapses: dict[Series | None, list[Item]] = {}
        self._spare: Series | None = None
        self._after = 0

    def read(self, items: Sequence[Item]) -> None:
        """Read the results of these runs, and note NaNs and infinities. This waits for them."""
        groups: dict[Any, list[Item]] = {}
        for item in items:
            groups.setdefault(item.function, []).append(item)
        found: dict[int, NonfinitePattern] = {}
        for function, group in groups.items():
            if function is None:
                patterns = {n: _scan(x, _MOST_SCANNED) for n, x in enumerate(group)}
            else:
                patterns, series = self._read(function, group), function.series
                if group[0].number == 0:
                    series.first_ways = _ways(function, patterns.get(0, frozenset()))
                latest_first = reversed(range(len(group)))
                good = (n for n in latest_first if not _bad_keys(function, patterns.get(n, ())))
                if (last := next(good, None)) is not None:
                    series.last_good = max(series.last_good, group[last].number)
            if not (function and function.kernel):
                _count_partly_read(group)
            found |= {id(group[n]): pattern for n, pattern in patterns.items() if pattern}
        # In the order of the runs, as the executables of one function may take turns.
        for item in items if found else ():
            if pattern := found.get(id(item)):
                self._note_nonfinite(series_of(item), item, pattern)

    def _read(self, function: RecordedFunction, group: list[Any]) -> dict[int, NonfinitePattern]:
        scalars, series = function.scalars, function.series
        results = [x.results if type(x) is CallEntry else x.returned for x in group]
        indices = [-1 if x.index is None else x.index for x in group]
        patterns, unread = scalars.read([x.number for x in group], indices, results)
        series.unread += unread
        if unread:
            pairs = zip(group, results, strict=True)
            series.failed.update(x.number for x, each in pairs if any_failed(each))
        if function.kernel and scalars.reads_all:
            return patterns
        # A NaN in a large result mostly stays, so the last run says whether to look at the rest.
        whole = (x for x in reversed(group) if not _is_released(x))
        last = _scan(next(whole, group[-1]), _MOST_SCANNED)
        if series.is_new(_ways(function, last)) or not function.kernel:
            for n, item in enumerate(group):
                patterns[n] = patterns.get(n, frozenset()) | _scan(item, _MOST_SCANNED)
        if function.kernel:
            series.partly_read += len(group) - unread
        return patterns

    def _note_nonfinite(self, series: Series, item: Item, pattern: NonfinitePattern) -> None:
        ways, bad = _ways(item.function, pattern), _bad_keys(item.function, pattern)
        is_relapse = item.number > (series.last_bad if bad else series.last_nonfinite) + 1
        if (is_new := series.is_new(ways)) or is_relapse:
            series.relapses += not is_new
            is_spare = series.relapses > _MOST_RELAPSES and not is_new
            _keep_evidence(series, item, pattern)
            self._suspects[id(item)] = series if is_spare else None
            if is_relapse and (index := _index_of(item)) is not None:
                self.log.protect(index)
        series.seen.update(ways)
        series.last_nonfinite = item.number
        for key in bad:
            first, last = series.streaks.get(key, (0, -2))
            series.streaks[key] = first if item.number <= last + 1 else item.number, item.number
        if bad:
            series.first_bad = series.first_bad or (item.number, any(nan for _, nan in pattern))
            series.last_bad = item.number

    @property
    def is_collecting(self) -> bool:
        """Whether it may want to keep a run that is healthy."""
        return bool(self._weight < self.window or self._suspects or self._after)

    def take(self, items: Sequence[Item]) -> None:
        """Choose which of the runs that leave `RecentRuns` to keep. They have been read."""
        if not (self.is_collecting or 0 in map(_NUMBER, items)):
            return
        for n, item in enumerate(items):
            ahead = items[n : n + _CONTEXT + 1] if self._suspects else ()
            near = [x for x in ahead if id(x) in self._suspects]
            if id(item) in self._suspects:
                self._after, self._spare = _CONTEXT + 1, self._suspects.pop(id(item))
                self._forget(self._latest_relapses.pop(self._spare, []))
            if self._after:
                room = self._budget if self._after > _CONTEXT else self._budget // 2
                if self._keep(item, room, must=True) and self._spare:
                    self._latest_relapses.setdefault(self._spare, []).append(self.kept[-1])
                self._after -= 1
            elif (near and not self._suspects[id(near[0])]) or (item.function and not item.number):
                self._keep(item, self._budget // 2, must=True)
            elif self._weight < self.window and not self._keep(item, self.window):
                self._weight = max(self._weight, self.window)

    def _forget(self, items: list[Item]) -> None:
        if gone := set(map(id, items)):
            self.kept[:] = [x for x in self.kept if id(x) not in gone]
            self._weight -= sum(x.weight for x in items)

    def _keep(self, item: Item, room: int, must: bool = False) -> bool:
        if must and type(item) is CallEntry and self._weight + item.weight > min(room, self.window):
            item = lightened(item)
            item = item if self._weight + item.weight <= room else lightened(item, 0)
        if fits := self._weight + item.weight <= room:
            self.kept.append(item)
            self._weight += item.weight
        elif must and type(item) is RunEntry:
            item.series.unread += 1
        return fits


def _ways(function: RecordedFunction | None, pattern: NonfinitePattern) -> frozenset[Way]:
    return frozenset((key_of(function, n), is_nan) for n, is_nan in pattern)


def _bad_keys(
    function: RecordedFunction | None, pattern: Iterable[tuple[int, bool]]
) -> set[ResultKey]:
    bad = frozenset(x for x in pattern if not (function and function.may_be_meant(*x)))
    return {key for key, _ in _ways(function, bad)}


def _keep_evidence(series: Series, item: Item, pattern: NonfinitePattern) -> None:
    """Copy a large result that is not finite, since it may be donated before the diagnosis."""
    if isinstance(item, CallEntry) and len(series.evidence) < _MOST_EVIDENCE:
        position = min(pattern)[0]
        if position not in item.function.scalars.to_read and not is_shared(
            strong(item.results[position])
        ):
            for _, values in _views([strong(item.results[position])], _MOST_SCANNED):
                series.evidence[item.number, position] = values.copy()


def _is_released(item: Item) -> bool:
    return isinstance(item, CallEntry) and item.weight != item.function.weight


def series_of(item: Item) -> Series:
    return item.function.series if isinstance(item, CallEntry) else item.series


def _index_of(item: Item) -> int | None:
    is_loose = isinstance(item, RunEntry) and item.index is None and item.operations
    return item.operations[0].index if is_loose else item.index  # type: ignore[union-attr]


def _scan(item: Item, room: int) -> NonfinitePattern:
    """Which results hold a NaN, and which only an infinity, of those that fit in `room` bytes."""
    is_numbered = isinstance(item, CallEntry) or item.trace is not None
    results = [*map(strong, item.results)] if isinstance(item, CallEntry) else item.results()
    return frozenset(
        (index if is_numbered else 0, bool(np.isnan(values).any()))
        for index, values in _views(results, room, is_loose=not is_numbered)
        if not np.isfinite(values).all()
    )


def are_finite(results: Sequence[Any], *, is_loose: bool = False) -> bool:
    """Whether `_scan` would find nothing in them."""
    views = _views(results, _MOST_SCANNED, is_loose=is_loose)
    return all(np.isfinite(values).all() for _, values in views)


def _count_partly_read(items: Sequence[Item]) -> None:
    """Count the runs outside jit that have a result which `_scan` passes over."""
    for entry in (x for x in items if isinstance(x, RunEntry) and not x.is_too_large):
        results = entry.results()
        scanned = _scanned(results, _MOST_SCANNED, is_loose=entry.trace is None)
        entry.series.partly_read += len([*scanned]) < len([*readable(results)])


def _views(
    results: Sequence[Any], room: int, *, is_loose: bool = False
) -> Iterator[tuple[int, Any]]:
    ready = [x for x in _scanned(results, room, is_loose=is_loose) if is_ready(x[1])]
    if ready and not is_on_host(ready[-1][1]):  # Or each read would wait for a round trip.
        send_to_host(array for _, array in ready)
    for index, array in ready:
        if (values := host_view(array)) is not None:
            yield index, values


def _scanned(results: Sequence[Any], room: int, *, is_loose: bool) -> Iterator[tuple[int, Any]]:
    """Loose operations have no scalar that would show a NaN, so an accelerator's are read too."""
    for index, array in readable(results):
        if array.shape:
            size = nbytes(array)
            if size > room or not (is_on_host(array) or (is_loose and size <= SMALL_BYTES)):
                continue
            room -= size
        yield index, array


_LONGEST = 160
"""More results than this would no longer fit the processor's cache."""
_WHOLE_EVERY = 64
"""Of a function with large results, so many first calls stay whole, and then one in so many."""
_MOST_HELD_RESULTS = 256 * 2**10
_LARGEST_KEY = 256
"""Arrays of up to so many bytes stay, for the checks that follow keys and indices."""
_WEIGHT = operator.attrgetter("weight")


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
        if function.weight > self.weight:
            call = lightened(call)
        elif function.result_bytes > _MOST_HELD_RESULTS and call.number > _WHOLE_EVERY:
            self._release_latest(function)
        self.add(call)

    def _release_latest(self, function: RecordedFunction) -> None:
        """While results are held, each call writes its own to memory that is not in the cache."""
        with self._lock:
            items = self.items
            n = next((n for n in range(len(items))[::-1] if items[n].function is function), -1)
            call, kernel = items[n] if n >= self._read else None, function.kernel
            is_replayable = kernel and not (kernel.obstacle or kernel.is_shared)
            if isinstance(call, CallEntry) and call.number % _WHOLE_EVERY and is_replayable:
                items[n] = lightened(call, _LARGEST_KEY)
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
        return not is_needed and _are_ready(results)

    def drain(self) -> bool:
        """Retire every run, as later ones have finished. False if those may not skip the window."""
        if self.items and self._lock.acquire(blocking=False):
            try:
                if self.items and _has_run(self.items[-1]):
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
            while not may_wait and count > self._read and not _has_run(self.items[count - 1]):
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
            for x in _alive_results(item)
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


def _has_run(item: Item) -> bool:
    """Whether the device has finished it, judged by its last result that was not donated."""
    if isinstance(item, CallEntry):
        return _are_ready(item.results)
    return _are_ready([x for y in item.operations[-1:] for x in y.results])


def _are_ready(results: Sequence[Any]) -> bool:
    held = (x for x in map(strong, reversed(results)) if x is not None and not is_deleted(x))
    # A step counter is on the host before its call has run.
    return is_ready(next((x for x in held if type(x) is not np.ndarray), None))


def is_finished(item: Item) -> bool:
    """Whether the device has finished all of it. Slower than `_has_run`, and certain."""
    return all(map(is_ready, _alive_results(item)))


def _alive_results(item: Item) -> Iterator[Any]:
    held = (
        item.results
        if isinstance(item, CallEntry)
        else (x for y in item.operations for x in y.results)
    )
    return (x for x in map(strong, held) if x is not None and not is_deleted(x))
