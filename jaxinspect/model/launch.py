"""When this process was launched, which tells its job's files from those of an earlier one."""

import logging
import os
import time
from functools import cache
from pathlib import Path


def launched() -> float:
    """A time in the life of this process, as early as can be known, in seconds since 1970."""
    return _launched(os.getpid())


@cache
def _launched(_pid: int) -> float:
    started, times = _started(), os.times()
    # A shell that ran other commands first keeps its age when it becomes Python by `exec`.
    if started and not times.children_user + times.children_system:
        return started
    record = logging.makeLogRecord({})  # It knows when `logging` was loaded, which JAX imports.
    return max(started, record.created - record.relativeCreated / 1000)


def _started() -> float:
    """When Linux forked it, or 0 where that is not known."""
    try:
        ticks = int(Path("/proc/self/stat").read_bytes().rpartition(b")")[2].split()[19])
        age = time.clock_gettime(time.CLOCK_BOOTTIME) - (ticks + 1) / os.sysconf("SC_CLK_TCK")
    except (OSError, AttributeError, LookupError, ValueError):
        return 0.0
    return time.time() - age if ticks else 0.0
