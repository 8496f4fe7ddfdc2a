"""Tiny calls as columns, so that the work on them is done by loops written in C."""

from collections import defaultdict
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from itertools import chain, count
from operator import attrgetter
from types import CodeType
from typing import Any, TypeVar

from ..capture.kernels import Kernel
from ..model import CacheEntry, Location
from .entries import RecordedFunction, Series

T = TypeVar("T")
FIELDS = 4
"""A callee, the time of a call or the source of an operation, its arguments, and its results."""
Places = Sequence[int]
_SERIES, _FUNCTION = attrgetter("function.series"), attrgetter("function")


@dataclass(frozen=True, slots=True, eq=False)
class TinyCall:
    """A function of the user's on small arrays, as one of their lines calls it."""

    kernel: Kernel
    entries: Sequence[CacheEntry]
    function: RecordedFunction
    code: CodeType
    location: Location


@dataclass(frozen=True, slots=True, eq=False)
class TinyOperation:
    """One of JAX's own jits on small arrays, as one line calls it outside any transformation."""

    kernel: Kernel
    entries: Sequence[CacheEntry]
    params: dict[str, Any] | None
    weight: int


class Batch:
    def __init__(self, fields: list[Any]) -> None:
        self.callees, self.details, self.args, self.results = (
            fields[n::FIELDS] for n in range(FIELDS)
        )
        self._places = _places_in(self.callees)

    def __len__(self) -> int:
        return len(self.callees)

    def by_function(self) -> dict[RecordedFunction, Places]:
        return self._calls_by(_FUNCTION)

    def operations(self) -> Places:
        return _merged([x for callee, x in self._places.items() if type(callee) is TinyOperation])

    def kernel_numbers(self) -> list[int]:
        if len(self._places) == 1:
            return [self.callees[0].kernel.number] * len(self)
        return [*map({x: x.kernel.number for x in self._places}.__getitem__, self.callees)]

    def count_calls(self) -> Sequence[int]:
        """Add them to the hits of their entries and to their series. Returns the step of each."""
        for callee, places in self._places.items():
            for entry in callee.entries:
                entry.hits += len(places)
        for function, places in self.by_function().items():
            function.location = self.callees[places[-1]].location
        steps = [0] * len(self)
        series: Series
        for series, places in self._calls_by(_SERIES).items():
            first = series.advance_by(at(places, self.details))
            if len(places) == len(self):
                return range(first, series.count)
            for place, step in zip(places, count(first)):
                steps[place] = step
        return steps

    def _calls_by(self, key: Callable[[TinyCall], T]) -> dict[T, Places]:
        groups = defaultdict(list)
        for callee, places in self._places.items():
            if type(callee) is TinyCall:
                groups[key(callee)].append(places)
        return {group: _merged(parts) for group, parts in groups.items()}


def at(places: Places, column: Sequence[T]) -> Sequence[T]:
    return column if len(places) == len(column) else [column[n] for n in places]


def _places_in(callees: list[Any]) -> dict[Any, Places]:
    if callees.count(callees[0]) == len(callees):
        return {callees[0]: range(len(callees))}
    places: dict[Any, Any] = defaultdict(list)
    for place, callee in enumerate(callees):
        places[callee].append(place)
    return places


def _merged(parts: list[Places]) -> Places:
    return parts[0] if len(parts) == 1 else sorted(chain.from_iterable(parts))
