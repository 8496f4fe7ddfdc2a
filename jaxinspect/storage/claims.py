"""Shares one file name among the processes that were given it.

A rank that dies before it joins its job looks like a lone process, and so writes where rank 0 does.
Whichever of them comes second sees to it that both recordings are kept.
"""

import os
import time
from collections.abc import Iterator
from contextlib import contextmanager, nullcontext, suppress
from pathlib import Path

from ..model.launch import launched
from ..model.processes import Process
from . import files
from .ranks import path_for, paths_of, rerun_mark, unjoined_path, unjoined_paths

_LARGEST_UNJOINED = 2**18
"""In bytes. A larger recording is of a process that came much further, and is slow to read."""
_STILL_WAITING_S = 10.0
"""A rank that waits for the others saves more often than this."""
_LONGEST_TURN_S = 5.0


class Claim:
    """The use that this process makes of `path`."""

    def __init__(self, path: str) -> None:
        self._path = path
        self.written = path
        """Where it last saved."""
        self._identity: tuple[int, int] | None = None

    @property
    def is_aside(self) -> bool:
        return self.written != self._path

    def announce(self) -> None:
        """Tell a follower that the files there are about to be replaced."""
        if paths_of(self._path) and not files.is_special(self._path):
            with suppress(OSError):
                rerun_mark(self._path).touch()

    @contextmanager
    def saving(self, process: Process | None) -> Iterator[str]:
        """The path to save at now. `process` is None for a lone one that has ended well."""
        own = path_for(self._path, process.rank if process else 0)
        # At every save: another process may have taken the file since the last one.
        is_contested = own == self._path and not files.is_special(own)
        with _in_turn(Path(own)) if is_contested else nullcontext():
            self.written = self._make_room(process) if is_contested else own
            yield self.written
            self._identity = _identity(self.written)
        with suppress(OSError):
            rerun_mark(self._path).unlink()

    def _make_room(self, process: Process | None) -> str:
        holder = _process_in(self._path)
        if holder and process and holder.nonce == process.nonce:
            return self._path
        if process and process.has_failed_alone:
            aside = unjoined_path(self._path, process)
            if os.path.exists(aside) or (holder and _is_waiting_for_ranks(holder)):
                return aside
        if holder and holder.may_be_rank_beside(launched(), process.size if process else 1):
            files.write(unjoined_path(self._path, holder), Path(self._path).read_bytes())
        return self._path

    def touch(self) -> None:
        """Show that this process is alive, however seldom it saves."""
        if self._identity and self._identity == _identity(self.written):
            with suppress(OSError):
                os.utime(self.written)

    def remove_earlier_failures(self) -> None:
        """A run that has ended well replaces these too, as it does the file itself."""
        for path in unjoined_paths(self._path) if not self.is_aside else ():
            if (other := _process_in(path)) and other.saved < launched():
                with suppress(OSError):
                    path.unlink()


def _is_waiting_for_ranks(process: Process) -> bool:
    is_alive = process.state == "running" and time.time() - process.saved < _STILL_WAITING_S
    return process.size > 1 and not process.calls and (is_alive or process.saved >= launched())


def _process_in(path: files.FilePath) -> Process | None:
    with suppress(OSError, ValueError):
        if os.path.getsize(path) <= _LARGEST_UNJOINED:
            return next(iter(files.read(path).processes), None)
    return None


def _identity(path: files.FilePath) -> tuple[int, int] | None:
    with suppress(OSError):
        return (status := os.stat(path)).st_ino, status.st_size
    return None


@contextmanager
def _in_turn(path: Path) -> Iterator[None]:
    """A lock that holds across hosts, as `flock` may not. A killed process's is taken over."""
    lock = path.with_name(f".{path.name}.lock")
    made, since = 0, time.monotonic()
    while time.monotonic() - since < _LONGEST_TURN_S:
        try:
            lock.mkdir()
            break
        except FileExistsError:
            with suppress(OSError):
                if made != (made := lock.stat().st_mtime_ns):
                    since = time.monotonic()
            time.sleep(0.01)
        except OSError:  # The save itself will say what is wrong, if anything is.
            break
    try:
        yield
    finally:
        with suppress(OSError):
            lock.rmdir()
