"""A call as a recording holds it: whole, or with only weak references to its large arrays."""

import weakref
from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple

import numpy as np

from .._jax import array_lib
from ..capture.footprints import ARRAY_BYTES
from ..model import Location
from ..runtime.arrays import DEVICE_ARRAYS
from .entries import (
    LOST,
    SMALL_BYTES,
    LargeArrays,
    RecordedFunction,
    RunEntry,
    Series,
    is_deleted,
    is_ready,
    strong,
)

LARGEST_KEY = 256
"""Arrays of up to so many bytes stay, for the checks that follow keys."""
_ARRAYS = DEVICE_ARRAYS | {np.ndarray}
_REFERENCE_BYTES = 128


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
    of_args, of_results, weight = _large_arrays(function := call.function, largest)
    args, results = _weakened(call.args, of_args), _weakened(call.results, of_results)
    return CallEntry(function, weight, call.number, call.location, args, results, call.index)


def forget_lost(call: CallEntry) -> None:
    """Drop what is left of the arrays that were freed or donated.

    A model has hundreds. Their husks would live long enough to bring on full garbage collections.
    """
    of_args, of_results, _ = _large_arrays(call.function, LARGEST_KEY)
    for held, positions in ((call.args, of_args), (call.results, of_results)):
        for n in positions:
            array = x() if type(x := held[n]) is weakref.ref else x
            if array is None or (type(array) is array_lib.ArrayImpl and array.is_deleted()):
                held[n] = LOST  # type: ignore[index]


def _large_arrays(function: RecordedFunction, largest: int) -> LargeArrays:
    if largest in function.large:
        return function.large[largest]
    args, results = ([n for n, x in enumerate(sizes) if x > largest] for sizes in function.sizes)
    small = [x for sizes in function.sizes for x in sizes if x <= largest]
    if largest:
        small += [function.sizes[0][n] for n in args if n in function.small_integers]
        args = [n for n in args if n not in function.small_integers]
    weight = sum(small) + ARRAY_BYTES * (len(small) + len(function.scalars.to_read))
    weight += _REFERENCE_BYTES * sum(map(len, function.sizes))
    to_read = {*function.scalars.to_read}
    function.large[largest] = LargeArrays(args, [n for n in results if n not in to_read], weight)
    return function.large[largest]


def _weakened(held: Sequence[Any], positions: list[int]) -> list[Any]:
    found = [*held]
    for n in positions:
        if type(array := found[n]) in _ARRAYS:
            found[n] = weakref.ref(array)
    return found


def is_released(item: Item) -> bool:
    return isinstance(item, CallEntry) and item.weight != item.function.weight


def series_of(item: Item) -> Series:
    return item.function.series if isinstance(item, CallEntry) else item.series


def has_run(item: Item) -> bool:
    """Whether the device has finished it, judged by its last result that was not donated."""
    if isinstance(item, CallEntry):
        return are_ready(item.results)
    return are_ready([x for y in item.operations[-1:] for x in y.results])


def are_ready(results: Sequence[Any]) -> bool:
    held = (x for x in map(strong, reversed(results)) if x is not None and not is_deleted(x))
    # A step counter is on the host before its call has run.
    return is_ready(next((x for x in held if type(x) is not np.ndarray), None))


def is_finished(item: Item) -> bool:
    """Whether the device has finished all of it. Slower than `has_run`, and certain."""
    return all(map(is_ready, alive_results(item)))


def alive_results(item: Item) -> Iterator[Any]:
    held = (
        item.results
        if isinstance(item, CallEntry)
        else (x for y in item.operations for x in y.results)
    )
    return (x for x in map(strong, held) if x is not None and not is_deleted(x))
