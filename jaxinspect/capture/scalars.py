"""Reads the small results of every call, many calls at a time, and keeps the scalars among them."""

import itertools
from collections.abc import Callable, Collection, Iterable, Iterator, Sequence
from operator import itemgetter
from typing import Any, NamedTuple

import numpy as np

from ..runtime import arrays
from ..runtime.stacks import send_stacked
from .footprints import nbytes
from .numbers import Numbers, numbers, pack, unpack
from .store import Blob

_LARGE_BYTES = 16 * 2**20
_SMALL_BYTES = 256
_MOST_SMALL = 16
"""Of the small results that are no scalars, how many are read in each call."""
_CHUNK_BYTES = 2**17

NonfinitePattern = frozenset[tuple[int, bool]]
"""The position of each result that is not finite, and whether it holds a NaN."""


class ScalarRows(NamedTuple):
    steps: np.ndarray
    indices: np.ndarray
    """In the call log."""
    is_read: np.ndarray
    values: dict[int, np.ndarray]
    """By position among the results."""

    def without(self, steps: Collection[int]) -> "ScalarRows":
        if not steps:
            return self
        stays = ~np.isin(self.steps, [*steps])
        values = {position: column[stays] for position, column in self.values.items()}
        return ScalarRows(self.steps[stays], self.indices[stays], self.is_read[stays], values)


class Scalars:
    """The scalar results of one executable, over its calls."""

    def __init__(
        self,
        types: Sequence[Any],
        put: Callable[[np.ndarray], Blob | None],
        per_device: Collection[int] = (),
    ) -> None:
        """`types` has the shape and dtype of each result.

        Those at `per_device` are a scalar on each device, and their rows hold the mean.
        """
        self.per_device = per_device
        self._types, self._put, self.count = types, put, len(types)
        plain = [n for n, x in enumerate(types) if isinstance(getattr(x, "dtype", None), np.dtype)]
        plain = [n for n in plain if types[n].dtype.itemsize and not arrays.is_ref_type(types[n])]
        self.positions = [n for n in plain if types[n].shape == () or n in per_device]
        self.inexact = [n for n in plain if arrays.is_inexact(types[n].dtype) and nbytes(types[n])]
        self._row = _row_type(types, self.positions)
        self._may_lack_memory = any(nbytes(x) >= _LARGE_BYTES for x in types)
        """Where one result could not be allocated, reading another as a buffer never returns."""
        self._steps, self._indices, self._unread = numbers(), numbers(), numbers()
        self._data = bytearray()
        self._chunks: list[tuple[bytes, bytes, bytes, Blob | None]] = []
        self.to_copy: list[int] = []
        """The scalars that the next call may donate before they have been read."""
        self.to_read: list[int] = []
        self.expect_donations(set())

    def expect_donations(self, donated_types: set[Any]) -> None:
        def may_go(n: int) -> bool:
            return (self._types[n].shape, self._types[n].dtype) in donated_types

        scalars = {*self.positions}
        small = (n for n in self.inexact if n not in scalars and not may_go(n))
        small = (n for n in small if nbytes(self._types[n]) <= _SMALL_BYTES)
        self.to_copy[:] = filter(may_go, self.positions)
        self.to_read = [*self.positions, *itertools.islice(small, _MOST_SMALL)]
        self._read_row = _row_type(self._types, self.to_read)
        self._to_check = {*self.to_read} & {*self.inexact}
        self.reads_all = len(self._to_check) == len(self.inexact)
        """Whether no result that could hold a NaN goes unread."""

    def read(
        self, steps: Sequence[int], indices: Sequence[int], results: Sequence[Sequence[Any]]
    ) -> tuple[dict[int, NonfinitePattern], int]:
        """Returns what is not finite, by place among these calls, and how many went unread."""
        data, unread = self._bytes_of(self.wanted_of(results))
        self.add(steps, indices, data, [steps[n] for n in unread])
        return self._nonfinite_in(data), len(unread)

    def wanted_of(self, results: Sequence[Sequence[Any]]) -> list[Any]:
        """The results that are read, one call after another."""
        if not self.to_read:
            return []
        picked = map(itemgetter(*self.to_read), results)
        return [*(picked if len(self.to_read) == 1 else itertools.chain.from_iterable(picked))]

    def read_if_finite(self, wanted: list[Any]) -> bytes | None:
        """What `add` takes, if all that `wanted_of` gave could be read and is finite."""
        data, unread = self._bytes_of(wanted)
        return None if unread or self._nonfinite_in(data) else data

    def send(self, wanted: list[Any]) -> list[list[Any]]:
        """Have an accelerator send what `wanted_of` gave. Returns the arrays of each result."""
        width = len(self.to_read)
        return [send_stacked(wanted[n::width]) for n in range(width)]

    def receive_if_finite(self, sent: list[list[Any]], calls: int) -> bytes | None:
        """As `read_if_finite`, for what `send` gave."""
        rows = np.empty(calls, self._read_row)
        for name, column in zip(map(str, self.to_read), sent, strict=True):
            if (data := _joined_bytes(column)) is None:
                return None
            rows[name] = np.frombuffer(data, self._read_row[name], calls)
        return None if self._nonfinite_in(data := rows.tobytes()) else data

    def add(
        self, steps: Sequence[int], indices: Sequence[int], data: bytes, unread: Sequence[int] = ()
    ) -> None:
        self._steps += numbers(steps)
        self._indices += numbers(indices)
        self._unread.extend(unread)
        if self.positions:
            table = np.frombuffer(data, np.uint8).reshape(len(steps), -1)
            self._data += table[:, : self._row.itemsize].tobytes()
        if len(self._data) + 16 * len(self._steps) > _CHUNK_BYTES:
            stored = self._put(np.frombuffer(self._data, np.uint8)) if self._data else None
            self._chunks.append((*map(pack, (self._steps, self._indices, self._unread)), stored))  # type: ignore[arg-type]
            self._steps, self._indices, self._unread = numbers(), numbers(), numbers()
            self._data = bytearray()

    def _nonfinite_in(self, data: bytes) -> dict[int, NonfinitePattern]:
        bad: dict[int, set[tuple[int, bool]]] = {}
        for position in self._to_check:
            column = np.frombuffer(data, self._read_row)[str(position)]
            if not (is_finite := np.isfinite(column)).all():
                for n in np.flatnonzero(~is_finite.reshape(len(column), -1).all(1)).tolist():
                    bad.setdefault(n, set()).add((position, bool(np.isnan(column[n]).any())))
        return {n: frozenset(found) for n, found in bad.items()}

    def _bytes_of(self, wanted: list[Any]) -> tuple[bytes, list[int]]:
        size, width = self._read_row.itemsize, len(self.to_read)
        if not wanted:
            return b"", []
        try:  # Arrays on one CPU are buffers, which is three times as quick as asking NumPy.
            data = b"" if self._may_lack_memory else b"".join(wanted)
            if len(data) * width == size * len(wanted):
                return data, []
        except (BufferError, RuntimeError, TypeError, ValueError):
            pass
        rows = [_joined_bytes(wanted[n : n + width]) for n in range(0, len(wanted), width)]
        unread = [n for n, row in enumerate(rows) if row is None]
        return b"".join(row or bytes(size) for row in rows), unread

    def rows(self, last_chunks: int | None = None) -> Iterator[ScalarRows]:
        for *packed, stored in self._chunks[-last_chunks:] if last_chunks else self._chunks:
            yield self._rows(map(unpack, packed), stored and stored.read())
        # A view would keep another thread from appending, so slices are read.
        yield self._rows((self._steps[:], self._indices[:], self._unread[:]), bytes(self._data))

    def _rows(self, columns: Iterable[Numbers], data: Any) -> ScalarRows:
        steps, indices, unread = map(np.array, columns)
        if data is None or not self.positions:
            table, is_read = (
                np.zeros(len(steps), self._row),
                np.full(len(steps), not self.positions),
            )
        else:
            table, is_read = np.frombuffer(data, self._row), ~np.isin(steps, unread)
        values = {n: over_devices(table[str(n)]) for n in self.positions}
        return ScalarRows(steps, indices, is_read, values)


def over_devices(rows: np.ndarray) -> np.ndarray:
    """One number for each row: the mean, if it has one for each device."""
    if rows.ndim == 1:
        return rows
    with np.errstate(invalid="ignore", over="ignore"):
        wide = rows.astype(complex if rows.dtype.kind == "c" else float)
        means: np.ndarray = wide.mean(axis=1).astype(rows.dtype)
    return np.where((rows == rows[:, :1]).all(axis=1), rows[:, 0], means)


def joined(parts: Sequence[ScalarRows]) -> ScalarRows:
    steps, indices, is_read = (np.concatenate([part[n] for part in parts]) for n in range(3))
    values = {n: np.concatenate([part.values[n] for part in parts]) for n in parts[0].values}
    return ScalarRows(steps, indices, is_read, values)


def _row_type(types: Sequence[Any], positions: Sequence[int]) -> np.dtype[Any]:
    return np.dtype([(str(n), types[n].dtype, types[n].shape) for n in positions])


def _joined_bytes(found: Sequence[Any]) -> bytes | None:
    views = [
        None if x is None or (arrays.is_device_array(x) and x.is_deleted()) else arrays.host_view(x)
        for x in found
    ]
    return None if any(x is None for x in views) else b"".join(x.tobytes() for x in views)  # type: ignore[union-attr]
