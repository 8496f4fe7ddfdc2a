"""Bytes that a recording sets aside: in memory while that has room, and then on disk."""

import bisect
import os
import shutil
import tempfile
import threading
from collections import deque
from collections.abc import Callable
from typing import Any
from weakref import WeakSet

import numpy as np

from .spill import SpillFile

_LEAST_FREE_BYTES = 2**30
_GROWTH_BYTES = 2**24
"""How much the file may grow between two looks at the disk's free space."""
_BLOB_BYTES = 400
"""What Python needs to keep track of one blob."""
_LOAN = -2
"""In place of an offset. A blob that holds its bytes in memory has -1."""


class Blob:
    """Bytes in a `Store`. Their space is freed once nothing refers to the blob."""

    __slots__ = ("__weakref__", "_data", "_offset", "_store", "nbytes")

    def __init__(self, store: "Store", nbytes: int, data: Any = None, offset: int = -1) -> None:
        self._store, self.nbytes, self._data, self._offset = store, nbytes, data, offset

    def read(self, start: int = 0, stop: int | None = None) -> np.ndarray:
        """A new array of bytes."""
        stop = self.nbytes if stop is None else min(stop, self.nbytes)
        if (data := self._data) is not None:
            return np.array(data[start:stop])
        return self._store.read(self._offset + start, stop - start)

    def move_to(self, other: "Blob") -> None:
        """Trade places with a copy on disk, whose end then frees the memory."""
        self._offset, other._offset = other._offset, self._offset
        self._data = None

    def __del__(self) -> None:
        # The collector can run this in the middle of anything, so the store only gets a message.
        self._store.released.append((self._offset, self.nbytes))


class Store:
    def __init__(self, memory_bytes: int, disk_bytes: int) -> None:
        self._memory_limit, self._disk_limit = memory_bytes, disk_bytes
        self.memory_used = self.disk_used = self.file_bytes = 0
        self.released: deque[tuple[int, int]] = deque()
        self.disk_problem: str | None = None
        """Why the disk gives less than its budget, if it does."""
        self._lendable = memory_bytes // 2
        self._in_memory = WeakSet[Blob]()
        self._holes: list[tuple[int, int]] = []
        """The offset and size of each unused part of the file, in order."""
        self._file: SpillFile | None = None
        self._allowed_bytes = 0
        self._pid = os.getpid()
        self._lock = threading.RLock()

    @property
    def capacity(self) -> int:
        return self._memory_limit + self._disk_limit

    def put(self, array: np.ndarray, make_room: Callable[[], bool] = lambda: False) -> Blob | None:
        """Copy an array. None if it does not fit, once `make_room` has nothing more to drop."""
        data = bytes_of(array)
        if data.nbytes > max(self._memory_limit, self._disk_limit):
            return None
        while (blob := self._put(data)) is None and make_room():
            pass
        return blob

    def _put(self, data: np.ndarray) -> Blob | None:
        with self._lock:
            self._collect()
            if not self._has_memory_for(data.nbytes + _BLOB_BYTES):
                return self._put_on_disk(data)
            self.memory_used += data.nbytes + _BLOB_BYTES
            self._in_memory.add(blob := Blob(self, data.nbytes, data.copy()))
            return blob

    def _has_memory_for(self, nbytes: int) -> bool:
        """Blobs on disk need memory to be found, so a part of it is left for that."""
        spared = self._memory_limit // 4 if self._disk_limit else 0
        return self.memory_used + nbytes <= self._memory_limit - spared

    def _put_on_disk(self, data: np.ndarray) -> Blob | None:
        can_be_found = self.memory_used + _BLOB_BYTES <= self._memory_limit
        if not can_be_found or (offset := self._allocate(data.nbytes)) is None:
            return None
        self.memory_used += _BLOB_BYTES
        self.disk_used += data.nbytes
        blob = Blob(self, data.nbytes, offset=offset)
        try:
            assert self._file
            self._file.write(offset, data)
        except OSError as error:
            self._stop_growing(error.strerror or str(error), offset)
            return None
        return blob

    def lend(self, nbytes: int) -> Blob | None:
        """Give up memory, up to half in all, for as long as the empty blob that it returns lives.

        Other blobs move to the disk to free it.
        """
        with self._lock:
            self._collect()
            if nbytes > self._lendable:
                return None
            needed = nbytes + _BLOB_BYTES
            for blob in sorted(self._in_memory, key=lambda x: -x.nbytes):
                if self._has_memory_for(needed) or not self._move_to_disk(blob):
                    break
            if not self._has_memory_for(needed):
                return None
            self.memory_used += needed
            self._lendable -= nbytes
            return Blob(self, nbytes, offset=_LOAN)

    def _move_to_disk(self, blob: Blob) -> bool:
        if (copy := self._put_on_disk(blob.read())) is None:
            return False
        blob.move_to(copy)
        self._in_memory.remove(blob)
        del copy
        self._collect()
        return True

    def _allocate(self, nbytes: int) -> int | None:
        if os.getpid() != self._pid:  # A forked child shares the file with its parent.
            return None
        for number, (offset, size) in enumerate(self._holes):
            if size >= nbytes and offset + nbytes <= self._disk_limit:
                rest = [(offset + nbytes, size - nbytes)] if size > nbytes else []
                self._holes[number : number + 1] = rest
                return offset
        offset = self.file_bytes
        if self._holes and sum(self._holes[-1]) == offset:
            offset = self._holes[-1][0]
        if offset + nbytes > self._disk_limit or not self._may_grow_to(offset + nbytes):
            return None
        if offset < self.file_bytes:
            self._holes.pop()
        self.file_bytes = offset + nbytes
        return offset

    def _may_grow_to(self, nbytes: int) -> bool:
        """Whether the disk would still have as much free as the file takes, and 1 GiB at least."""
        if nbytes <= self._allowed_bytes:
            return True
        try:
            if self._file is None:
                self._file = SpillFile(self._memory_limit // 16)
                self.memory_used += self._file.memory_bytes
            free = shutil.disk_usage(tempfile.gettempdir()).free
        except OSError as error:
            self._stop_growing(error.strerror or str(error), self.file_bytes)
            return False
        spare = free - (nbytes - self.file_bytes) - max(nbytes, _LEAST_FREE_BYTES)
        self._allowed_bytes = nbytes + min(spare // 2, _GROWTH_BYTES)
        if spare < 0:
            self._stop_growing("Too little space is left on the device", self.file_bytes)
            return False
        return True

    def _stop_growing(self, problem: str, nbytes: int) -> None:
        self.disk_problem, self._disk_limit = problem, min(nbytes, self._disk_limit)

    def _collect(self) -> None:
        while self.released:
            offset, nbytes = self.released.popleft()
            self.memory_used -= _BLOB_BYTES + (nbytes if offset < 0 else 0)
            self._lendable += nbytes if offset == _LOAN else 0
            if offset >= 0:
                self.disk_used -= nbytes
                self._add_hole(offset, nbytes)

    def _add_hole(self, offset: int, size: int) -> None:
        holes = self._holes
        start = stop = bisect.bisect(holes, (offset, size))
        if stop < len(holes) and holes[stop][0] == offset + size:
            size, stop = size + holes[stop][1], stop + 1
        if start and sum(holes[start - 1]) == offset:
            start -= 1
            offset, size = holes[start][0], size + holes[start][1]
        holes[start:stop] = [(offset, size)]

    def read(self, offset: int, nbytes: int) -> np.ndarray:
        assert self._file
        with self._lock:
            return self._file.read(offset, nbytes)


def bytes_of(array: np.ndarray) -> np.ndarray:
    """A flat view, or a copy where the array is not contiguous."""
    return np.ascontiguousarray(array).reshape(-1).view(np.uint8)
