"""Reads the runs that leave the window, and keeps some for the checks.

Those are the first ones, the first of any new code, and those around each new NaN. A replay can
reach the others.
"""

from collections.abc import Iterable, Sequence
from operator import attrgetter
from typing import Any

from ..capture.call_log import CallLog
from ..capture.scalars import NonfinitePattern
from ..runtime.ranks import is_shared
from .entries import RecordedFunction, ResultKey, RunEntry, Series, Way, any_failed, key_of, strong
from .held_calls import CallEntry, Item, lightened, series_of
from .scans import count_partly_read, host_views, scan

WINDOW_BYTES = 16 * 2**20
"""Holding more would cost a training loop time, as each step would touch fresh memory."""
_CONTEXT = 2
"""How many runs on each side of one with a new NaN are kept with it."""
_MOST_RELAPSES = 8
_MOST_EVIDENCE = 2
_MOST_EXECUTABLES = 8
"""Of one function, whose first calls are kept. Each may have code that the others lack."""
_FUNCTION, _WEIGHT = attrgetter("function"), attrgetter("weight")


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
        self._met: set[RecordedFunction | None] = {None}
        self.novel: set[Item] = set()
        """The runs outside jit in which a line, or an operation of one, ran for the first time."""
        self._room_for_novel = self.window // 4

    def read(self, items: Sequence[Item]) -> None:
        """Read the results of these runs, and note NaNs and infinities. This waits for them."""
        groups: dict[Any, list[Item]] = {}
        for item in items:
            groups.setdefault(item.function, []).append(item)
        found: dict[int, NonfinitePattern] = {}
        for function, group in groups.items():
            if function is None:
                patterns = {n: scan(x) for n, x in enumerate(group)}
            else:
                patterns, series = self._read(function, group), function.series
                if group[0].number == 0:
                    series.first_ways = _ways(function, patterns.get(0, frozenset()))
                latest_first = reversed(range(len(group)))
                good = (n for n in latest_first if not _bad_keys(function, patterns.get(n, ())))
                if (last := next(good, None)) is not None:
                    series.last_good = max(series.last_good, group[last].number)
            if not (function and function.kernel):
                count_partly_read(group)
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
        fullest = max(reversed(group), key=_WEIGHT) if function.kernel else group[-1]
        last = scan(fullest)
        if series.is_new(_ways(function, last)) or not function.kernel:
            for n, item in enumerate(group):
                patterns[n] = patterns.get(n, frozenset()) | scan(item)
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
        if not (self.is_collecting or self.novel) and self._met.issuperset(map(_FUNCTION, items)):
            return
        for n, item in enumerate(items):
            is_first = item.function not in self._met and _is_a_first(item)
            self._met.add(item.function)
            if is_novel := type(item) is RunEntry and item in self.novel:
                self.novel.remove(item)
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
            elif (near and not self._suspects[id(near[0])]) or is_first:
                self._keep(item, self._budget // 2, must=True)
            elif self._weight >= self.window or not self._keep(item, self.window):
                self._weight = max(self._weight, self.window)
                if is_novel and item.weight <= self._room_for_novel:
                    self._room_for_novel -= item.weight * self._keep(item, self._budget // 2)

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


def _is_a_first(item: Item) -> bool:
    """For the first run of a `RecordedFunction`."""
    if isinstance(item, CallEntry):
        return item.function in item.function.series.functions[:_MOST_EXECUTABLES]
    return not item.number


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
            for _, values in host_views([strong(item.results[position])]):
                series.evidence[item.number, position] = values.copy()


def _index_of(item: Item) -> int | None:
    is_loose = isinstance(item, RunEntry) and item.index is None and item.operations
    return item.operations[0].index if is_loose else item.index  # type: ignore[union-attr]
