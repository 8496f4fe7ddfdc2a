"""The files of a job of several processes: `run.jir` for rank 0, `run.rank1.jir` for rank 1."""

import glob
import os
import re
from dataclasses import dataclass
from pathlib import Path

from ..model import Log
from ..model.processes import Process
from ..model.text import printable
from . import files


@dataclass
class Job:
    logs: list[Log]
    """By rank."""
    left_out: dict[int, str]
    """For each rank that has a file but no log here, the words that say why."""
    is_one_file: bool = False
    """True for a lone process, a merged copy, or one rank's file opened by its own name."""


def path_for(path: files.FilePath, rank: int) -> str:
    """Where a rank writes what was asked for at `path`."""
    if not rank or files.is_special(path):
        return os.fspath(path)
    stem, suffix = os.path.splitext(os.fspath(path).rstrip(os.sep))
    return f"{stem}.rank{rank}{suffix}"


def paths_of(path: files.FilePath) -> dict[int, Path]:
    """The files at `path` and at those of its other ranks. They may be from several jobs."""
    given = Path(path)
    pattern = re.compile(rf"{re.escape(given.stem)}\.rank([1-9]\d*){re.escape(given.suffix)}")
    others = given.parent.glob(f"{glob.escape(given.stem)}.rank*")
    found = {int(match[1]): x for x in others if (match := pattern.fullmatch(x.name))}
    return ({0: given} if given.exists() else {}) | dict(sorted(found.items()))


def read_job(path: files.FilePath) -> Job:
    """The latest job that wrote to `path`. One rank's damaged file costs only that rank."""
    paths = paths_of(path) or {0: Path(path)}
    logs: dict[int, Log] = {}
    errors: dict[int, OSError | ValueError] = {}
    for rank, file in paths.items():
        try:
            logs[rank] = files.read(file if rank else path)
        except (OSError, ValueError) as error:
            errors[rank] = error
    processes = {rank: log.processes[0] for rank, log in logs.items() if _is_of_a_rank(log)}
    if not processes or (0 in logs and 0 not in processes):
        if (first := min(paths)) in errors:
            raise errors[first]
        later = (rank for rank, x in processes.items() if x.saved > paths[first].stat().st_mtime)
        left_out = {x: f"{paths[x].name} was saved later." for x in later}
        return Job([logs[first]], left_out, is_one_file=True)
    if [*paths] == [0] and processes[0].rank:
        return Job([logs[0]], {}, is_one_file=True)
    latest = max(processes.values(), key=lambda x: x.began)
    why_not = {rank: _why_not_with(log, latest) for rank, log in logs.items()}
    current = {processes[x].rank: logs[x] for x, reason in why_not.items() if not reason}
    why_not |= {rank: _why_unreadable(error, paths[rank]) for rank, error in errors.items()}
    missing = (x for x in paths if why_not[x] and x not in current and x < latest.size)
    left_out = {x: f"{paths[x].name} {why_not[x]}" for x in missing}
    return Job([current[rank] for rank in sorted(current)], left_out)


def _why_not_with(log: Log, latest: Process) -> str:
    """All ranks of a job are alive at once, but a quick one may save before a slow one records."""
    if not _is_of_a_rank(log) or (other := log.processes[0]).size != latest.size:
        return "is from a job of another size."
    is_counterpart = other.earlier_recordings == latest.earlier_recordings
    if other.saved < (latest.launched if is_counterpart else latest.began):
        return (
            f"was saved before rank {latest.rank} began, so it is from an earlier job, or the "
            "clocks of their hosts disagree."
        )
    return ""


def _why_unreadable(error: OSError | ValueError, path: Path) -> str:
    """Without the path, since the sentence may go into a copy that has none."""
    if isinstance(error, OSError):
        return f"cannot be read: {error.strerror}."
    return str(error).split(f"{printable(path.name)} ", 1)[-1]


def _is_of_a_rank(log: Log) -> bool:
    return len(log.processes) == 1 and log.processes[0].size > 1
