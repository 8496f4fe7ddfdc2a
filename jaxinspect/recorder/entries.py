"""What the journal keeps of one execution."""

import weakref
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from functools import cache
from typing import Any, NamedTuple

import jax
import numpy as np

from ..compat import tags
from ..compat.calls import is_ref
from ..model import Location, Trace

SMALL_BYTES = 64 * 2**10
_MOST_COPIED = 4 * 2**20


class Operation(NamedTuple):
    primitive: Any
    args: Sequence[Any]
    params: dict[str, Any]
    results: Sequence[Any]
    source: Any


@dataclass(eq=False, slots=True)
class Series:
    """The runs of one function."""

    count: int = 0
    patterns: set[Any] = field(default_factory=set)
    """For each run that was kept for its NaNs or infinities, which results had which."""

    def advance(self) -> int:
        """The number of the next run."""
        self.count += 1
        return self.count - 1


@dataclass(eq=False, slots=True)
class Entry:
    """A jitted call, a transformation outside jit, or a stretch of loose operations."""

    series: Series
    number: int
    trace: Trace | None
    location: Location | None
    operations: list[Operation]
    weight: int
    """About how many bytes it keeps alive."""
    is_call: bool = False
    x64: bool = False
    names: dict[str, Any] = field(default_factory=dict)
    """Outside jit, the arguments by path."""
    returned: list[Any] = field(default_factory=list)
    """Outside jit, what the function itself returned."""
    is_too_large: bool = False

    def results(self) -> list[Any]:
        """Outside jit, JAX makes values that nobody wants, so not all that are left over count."""
        if self.is_call:
            return [strong(x) for x in self.operations[0].results]
        consumed = {id(x) for operation in self.operations for x in operation.args}
        found = [*self.returned]
        for operation in self.operations:
            left = [x for x in operation.results if id(x) not in consumed]
            if left and (self.trace is None or _is_backward(operation)):
                found += left
        return list({id(x): x for x in found}.values())


def _is_backward(operation: Operation) -> bool:
    return tags.marks_of(operation.source.name_stack).is_backward


def nbytes(array: Any) -> int:
    aval = getattr(array, "aval", array)
    size = getattr(aval, "size", 1) * getattr(getattr(aval, "dtype", None), "itemsize", 8)
    return size if isinstance(size, int) else 0  # A symbolic shape has no array.


def frozen(array: Any) -> Any:
    """A NumPy array may be filled again for the next call."""
    return array.copy() if type(array) is np.ndarray and array.nbytes <= _MOST_COPIED else array


def weakened(arrays: Sequence[Any]) -> list[Any]:
    """The large ones stay at hand only for as long as the user holds them."""
    kinds = jax.Array, np.ndarray
    return [
        weakref.ref(x) if nbytes(x) > SMALL_BYTES and isinstance(x, kinds) else x for x in arrays
    ]


def strong(array: Any) -> Any | None:
    return array() if type(array) is weakref.ref else array


def is_deleted(array: Any) -> bool:
    return hasattr(array, "is_deleted") and array.is_deleted()


def is_ready(array: Any) -> bool:
    return not hasattr(array, "is_ready") or array.is_deleted() or array.is_ready()


def is_on_host(array: Any) -> bool:
    return not isinstance(array, jax.Array) or next(iter(array.devices())).platform == "cpu"


@cache
def is_inexact(dtype: Any) -> bool:
    return bool(jax.dtypes.issubdtype(dtype, np.inexact))


def readable(arrays: Sequence[Any]) -> Iterator[tuple[int, Any]]:
    """The floating-point arrays that still exist, each with its index."""
    for index, array in enumerate(arrays):
        dtype = getattr(array, "dtype", None)
        if dtype is not None and is_inexact(dtype) and not (is_ref(array) or is_deleted(array)):
            yield index, array
