"""The files of a job of several processes: `run.jir` for rank 0, `run.rank1.jir` for rank 1."""

import glob
import os
import re
from pathlib import Path

from ..model import Log
from ..model.processes import Process
from . import files


def path_for(path: files.FilePath, rank: int) -> str:
    """Where a rank writes what was asked for at `path`."""
    if not rank or files.is_special(path):
        return os.fspath(path)
    stem, suffix = os.path.splitext(os.fspath(path).rstrip(os.sep))
    return f"{stem}.rank{rank}{suffix}"


def paths_of(path: files.FilePath) -> list[Path]:
    """The files at `path` and at those of its other ranks. They may be from several jobs."""
    given = Path(path)
    pattern = re.compile(rf"{re.escape(given.stem)}\.rank\d+{re.escape(given.suffix)}")
    others = given.parent.glob(f"{glob.escape(given.stem)}.rank*")
    return [*filter(Path.exists, [given]), *sorted(x for x in others if pattern.fullmatch(x.name))]


def read_job(path: files.FilePath) -> list[Log]:
    """The logs of the latest job that wrote to `path`, by rank."""
    first, *others = paths_of(path) or [Path(path)]
    logs = [files.read(path if first == Path(path) else first)]
    if not _is_of_a_rank(logs[0]):
        return logs
    logs += filter(_is_of_a_rank, map(files.read, others))
    latest = max((x.processes[0] for x in logs), key=lambda x: x.began)
    current = {x.rank: log for log in logs if _goes_with(x := log.processes[0], latest)}
    return [current[rank] for rank in sorted(current)]


def _goes_with(other: Process, latest: Process) -> bool:
    """All ranks of a job are alive at once, but a quick one may save before a slow one records."""
    is_counterpart = other.earlier_recordings == latest.earlier_recordings
    since = latest.launched if is_counterpart else latest.began
    return other.size == latest.size and other.saved >= since


def _is_of_a_rank(log: Log) -> bool:
    return len(log.processes) == 1 and log.processes[0].size > 1
