"""The file in which a store keeps what does not fit in memory.

It has no name. Only its owner can read it, and the system frees it when the process ends, however
it ends.
"""

import _thread
import mmap
import os
import tempfile
import weakref
from contextlib import suppress
from io import FileIO

import numpy as np

_CHUNK_BYTES = 2**26
_CACHED_BYTES = 2**24
"""Filling the system's file cache would evict the user's data, and fresh pages are slow."""
_LARGEST_BLOCK = 2**21


class _Block:
    """An aligned part of the file, of which the bytes from `start` to `stop` are only in memory."""

    def __init__(self, size: int) -> None:
        self.memory = np.frombuffer(mmap.mmap(-1, size), np.uint8)
        self.start = self.stop = 0

    def within(self, start: int, stop: int) -> tuple[int, np.ndarray]:
        """The offset and a view of what it holds of that part of the file."""
        start, stop = max(start, self.start), min(stop, self.stop)
        at = start % self.memory.size
        return start, self.memory[at : at + max(stop - start, 0)]


class SpillFile:
    """Writes that follow one another, as of a loop's batches, are gathered into blocks.

    A thread sends each whole block past the file cache, which takes less of the processor.
    While it is busy the cache takes them, so a slow disk does not hold the program up.
    One thread at a time may use this.
    """

    def __init__(self, most_memory: int) -> None:
        self._file = tempfile.TemporaryFile(buffering=0, prefix="jaxinspect-")  # noqa: SIM115
        weakref.finalize(self, self._file.close)
        pages = min(most_memory // 2, _LARGEST_BLOCK) // mmap.PAGESIZE
        self._size, self._cached = max(pages, 1) * mmap.PAGESIZE, 0
        self._gathered, self._sent = _Block(self._size), _Block(self._size)
        self._sending = _thread.allocate_lock()
        self._uncached = _without_cache(self._file.fileno()) if pages else None
        if self._uncached:  # At exit the thread may still be using it.
            weakref.finalize(self, self._uncached.close).atexit = False
        self.memory_bytes = 2 * self._size if self._uncached else 0

    def write(self, offset: int, data: np.ndarray) -> None:
        """If it raises `OSError`, all that was written before can still be read."""
        if not self._uncached:
            self._write_cached(offset, data)
            return
        while data.size:
            at = offset % self._size
            if offset != self._gathered.stop or not at:
                self._flush()
                self._gathered.start = self._gathered.stop = offset
            part, data = data[: self._size - at], data[self._size - at :]
            self._gathered.memory[at : at + part.size] = part
            self._gathered.stop = offset = offset + part.size

    def _flush(self) -> None:
        block, sent = self._gathered, self._sent
        if block.stop - block.start == self._size and sent.start == sent.stop:
            self._gathered, self._sent = sent, block
            (sending := _thread.allocate_lock()).acquire()
            with suppress(RuntimeError):  # No thread can start, so the block stays in memory.
                _thread.start_new_thread(self._send, (block, sending))
                self._sending = sending
        elif block.start < block.stop:
            self._write_cached(*block.within(block.start, block.stop))
            block.start = block.stop

    def _send(self, block: _Block, sending: _thread.LockType) -> None:
        """If this fails the block stays in memory, and later ones go through the cache."""
        assert self._uncached
        with suppress(OSError):
            if os.pwrite(self._uncached.fileno(), block.memory.data, block.start) == self._size:
                block.start = block.stop
        sending.release()

    def _write_cached(self, offset: int, data: np.ndarray) -> None:
        end = offset + data.size
        if self._sent.within(offset, end)[1].size:
            with self._sending:
                start, older = self._sent.within(offset, end)
                older[:] = data[start - offset :][: older.size]
        self._file.seek(offset)
        self._cached += data.size
        while data.size:
            data = data[self._file.write(data[:_CHUNK_BYTES].data) :]
        if self._cached > _CACHED_BYTES and hasattr(os, "posix_fadvise"):
            # This sends the last stretch to the disk, and frees the pages of the one before.
            os.posix_fadvise(self._file.fileno(), 0, 0, os.POSIX_FADV_DONTNEED)
            self._cached = 0

    def read(self, offset: int, nbytes: int) -> np.ndarray:
        data, done = np.empty(nbytes, np.uint8), 0
        with self._sending:  # Or the cache could keep what the disk held before.
            self._file.seek(offset)
            while count := self._file.readinto(data[done : done + _CHUNK_BYTES].data):
                done += count
        for block in (self._sent, self._gathered):
            start, held = block.within(offset, offset + nbytes)
            data[start - offset :][: held.size] = held
            done = max(done, start - offset + held.size if held.size else 0)
        if done < nbytes:
            raise OSError("The file of checkpoints ends too early.")
        return data


def _without_cache(descriptor: int) -> FileIO | None:
    """The same file, for writes past the cache. That takes Linux, and not every file system."""
    with suppress(AttributeError, OSError):
        return FileIO(os.open(f"/proc/self/fd/{descriptor}", os.O_WRONLY | os.O_DIRECT), "w")
    return None
