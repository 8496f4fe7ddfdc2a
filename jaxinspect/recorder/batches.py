"""Tiny calls as columns, so that the work on them is done by loops written in C."""

from collections import defaultdict
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import cached_property, partial, reduce
from itertools import count, islice
from operator import attrgetter, iadd, is_, itemgetter
from types import CodeType
from typing import Any, TypeVar

import numpy as np

from ..capture.kernels import Kernel
from ..capture.numbers import numbers
from ..model import CacheEntry, Location
from ..runtime.arrays import DEVICE_ARRAYS
from .entries import RecordedFunction

T = TypeVar("T")
Column = TypeVar("Column", bound=Sequence[Any])
FIELDS = 4
"""A callee, the time of a call or the source of an operation, its arguments, and its results.

A result that is no pytree stands there as it is, which spares a tuple.
"""
_SERIES, _FUNCTION = attrgetter("function.series"), attrgetter("function")
_KERNEL_NUMBER = attrgetter("kernel.number")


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


class CopiedResults(list[Any]):
    """The results of a tiny call, whose scalars a later call may donate before they are read."""

    __slots__ = ("readable",)
    readable: list[Any]
    """The same, with a copy of each such scalar."""


class Pattern:
    """Who is called in a batch, and which results they take. A loop repeats it."""

    def __init__(self, callees: list[Any], args: list[Any], made: list[Any]) -> None:
        """`args` and `made` are all the arguments and all the results, in order."""
        self.callees, self.places = callees, defaultdict[Any, list[int]](list)
        for place, callee in enumerate(callees):
            self.places[callee].append(place)
        self.by_function, self.by_series = self._calls_by(_FUNCTION), self._calls_by(_SERIES)
        self.kernels = numbers([*map(_KERNEL_NUMBER, callees)])

        known, keys = dict(zip(map(id, made), count())), [*map(id, args)]
        firsts = dict(zip(reversed(keys), reversed(range(len(keys))), strict=True))
        self.given = sorted(map(firsts.__getitem__, firsts.keys() - known.keys()))
        """The place among the arguments where each value from before the batch is first taken."""
        known.update(zip(at(self.given, keys), count(len(made))))
        sources = [*map(known.__getitem__, keys)]
        self.sources = np.array(sources, np.intp)
        """For each argument, its place among the results and then the given values."""
        self._pick = _picker(sources)

    def _calls_by(self, key: Callable[[TinyCall], T]) -> dict[T, list[int]]:
        groups = defaultdict[T, list[int]](list)
        for callee, places in self.places.items():
            if type(callee) is TinyCall:
                groups[key(callee)] += places
        return {group: sorted(places) for group, places in groups.items()}

    @cached_property
    def unconsumed(self) -> list[int]:
        """The places of those results of operations that no operation takes."""
        sources, made, left = iter(self.sources.tolist()), count(), set[int]()
        for callee in self.callees:
            taken = [*islice(sources, callee.kernel.argument_count)]
            results = [*islice(made, callee.kernel.result_count)]
            if type(callee) is TinyOperation:
                left.difference_update(taken)
                left.update(results)
        return sorted(left)

    def fits(self, args: list[Any], made: list[Any], is_new: Callable[[Any], bool]) -> bool:
        """Whether other calls of the same callees pass their arrays on in the same way."""
        values = made + (given := at(self.given, args))
        # A new array that stands where a given one did may be one of the results.
        return not any(map(is_new, given)) and all(map(is_, args, self._pick(values)))


class Batch:
    def __init__(
        self, fields: list[Any], size: int, earlier: Pattern | None, is_new: Callable[[Any], bool]
    ) -> None:
        """The first `size` calls in `fields`. They may well repeat the `earlier` pattern."""
        callees, self.details, self.args, self._returned = (
            fields[n : size * FIELDS : FIELDS] for n in range(FIELDS)
        )
        self.has_trees = not DEVICE_ARRAYS.issuperset(map(type, self._returned))
        self.made = _flat(self.results) if self.has_trees else self._returned
        args = _flat(self.args)
        if not (earlier and earlier.callees == callees and earlier.fits(args, self.made, is_new)):
            earlier = Pattern(callees, args, self.made)
        self.pattern, self.given = earlier, at(earlier.given, args)

    def __len__(self) -> int:
        return len(self.details)

    @cached_property
    def results(self) -> list[Sequence[Any]]:
        """Those of each call."""
        return [*map(results_in, self._returned)] if self.has_trees else [*zip(self._returned)]

    @cached_property
    def readable(self) -> list[Sequence[Any]]:
        """As `results`, with the copies of the scalars that may have been donated."""
        return [x.readable if type(x) is CopiedResults else x for x in self.results]

    def wanted_of(self, function: RecordedFunction) -> list[Any]:
        """The results of its calls that are read, one call after another."""
        places, scalars = self.pattern.by_function[function], function.scalars
        if self.has_trees:
            return scalars.wanted_of(among(places, self.readable))
        return among(places, self.made) if scalars.to_read else []

    def count_calls(self) -> Sequence[int]:
        """Add them to the hits of their entries and to their series. Returns the step of each."""
        for callee, places in self.pattern.places.items():
            for entry in callee.entries:
                entry.hits += len(places)
        for function, places in self.pattern.by_function.items():
            function.location = self.pattern.callees[places[-1]].location
        steps = [0] * len(self)
        for series, places in self.pattern.by_series.items():
            first = series.advance_by(among(places, self.details))
            if len(places) == len(self):
                return range(first, series.count)
            for place, step in zip(places, count(first)):
                steps[place] = step
        return steps


def results_in(field: Any) -> Sequence[Any]:
    return field if isinstance(field, list | tuple) else (field,)


def _flat(rows: list[Sequence[Any]]) -> list[Any]:
    return reduce(iadd, rows, [])


def _picker(places: list[int]) -> Callable[[list[Any]], Sequence[Any]]:
    return itemgetter(*places) if len(places) > 1 else partial(at, places)


def at(places: list[int], values: Sequence[T]) -> list[T]:
    return [values[n] for n in places]


def among(places: list[int], column: Column) -> Column | list[Any]:
    """As `at`, for places that are distinct and in order. If that is all, nothing is copied."""
    return column if len(places) == len(column) else at(places, column)
