"""The files of a job of several processes: `run.jir` for rank 0, `run.rank1.jir` for rank 1."""

import glob
import os
import re
from contextlib import suppress
from dataclasses import dataclass, field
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
    unjoined: dict[str, Process] = field(default_factory=dict)
    """By file name, the processes that may have died before they joined it."""


def path_for(path: files.FilePath, rank: int) -> str:
    """Where a rank writes what was asked for at `path`."""
    if not rank or files.is_special(path):
        return os.fspath(path)
    stem, suffix = os.path.splitext(os.fspath(path).rstrip(os.sep))
    return f"{stem}.rank{rank}{suffix}"


def unjoined_path(path: files.FilePath, process: Process) -> str:
    """Where the recording of a process that died with no rank is kept, if `path` is another's."""
    stem, suffix = os.path.splitext(path)
    return f"{stem}.unjoined-{process.nonce:08x}{suffix}"


def unjoined_paths(path: files.FilePath) -> list[Path]:
    given = Path(path)
    stem, suffix = glob.escape(given.stem), glob.escape(given.suffix)
    return sorted(given.parent.glob(f"{stem}.unjoined-{'[0-9a-f]' * 8}{suffix}"))


def rerun_mark(path: files.FilePath) -> Path:
    """It is there from the launch of a run that will replace `path` until its first save."""
    return Path(path).with_name(f".{Path(path).name}.rerun")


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
    lone = logs[0].processes[0] if 0 in logs and logs[0].processes else None
    if lone and any(
        lone.may_be_rank_beside(x.launched, x.size) and lone.launched <= x.saved
        for x in processes.values()
    ):
        del logs[0], paths[0]
    if not processes or (0 in logs and 0 not in processes):
        if (first := min(paths)) in errors:
            raise errors[first]
        later = (rank for rank, x in processes.items() if x.saved > paths[first].stat().st_mtime)
        left_out = {x: f"{paths[x].name} was saved later." for x in later}
        unjoined = _unjoined(path, lone, lone.launched, 1) if lone and lone.size == 1 else {}
        return Job([logs[first]], left_out, is_one_file=True, unjoined=unjoined)
    if [*paths] == [0] and processes[0].rank:
        return Job([logs[0]], {}, is_one_file=True)
    latest = max(processes.values(), key=lambda x: x.began)
    why_not = {rank: _why_not_with(log, latest) for rank, log in logs.items()}
    current = {processes[x].rank: logs[x] for x, reason in why_not.items() if not reason}
    why_not |= {rank: _why_unreadable(error, paths[rank]) for rank, error in errors.items()}
    missing = (x for x in paths if why_not[x] and x not in current and x < latest.size)
    left_out = {x: f"{paths[x].name} {why_not[x]}" for x in missing}
    job = Job([current[rank] for rank in sorted(current)], left_out)
    if len(current) < latest.size:
        launched = min(x.processes[0].launched for x in job.logs)
        job.unjoined = _unjoined(path, lone, launched, latest.size)
    return job


def _unjoined(
    path: files.FilePath, at_path: Process | None, launched: float, size: int
) -> dict[str, Process]:
    """Those that failed beside a process of this launch. One that failed all alone is no rank."""
    found: dict[str, Process] = {}
    for file in unjoined_paths(path):
        with suppress(OSError, ValueError, IndexError):
            found[file.name] = files.read(file).processes[0]
    found |= {Path(path).name: at_path} if at_path else {}
    found = {name: x for name, x in found.items() if x.may_be_rank_beside(launched, size)}
    return found if size > 1 or len(found) > 1 else {}


def _why_not_with(log: Log, latest: Process) -> str:
    """All ranks of a job are alive at once, but a quick one may save before a slow one records."""
    if not _is_of_a_rank(log) or (other := log.processes[0]).size != latest.size:
        return "is from a job of another size."
    if _are_different(other.coordinator, latest.coordinator):
        return f"is from another job than rank {latest.rank}'s: it has another coordinator."
    is_counterpart = other.earlier_recordings == latest.earlier_recordings
    if other.saved < (latest.launched if is_counterpart else latest.began):
        return (
            f"was saved before rank {latest.rank} began, so it is from an earlier job, or the "
            "clocks of their hosts disagree."
        )
    return ""


def _are_different(*addresses: str) -> bool:
    """Jobs that run at once cannot share an address, but one host can go by several names."""
    hosts, _, ports = zip(*(x.rpartition(":") for x in addresses), strict=True)
    numbers = {x for x in hosts if re.fullmatch(r"[\d.]+|\[.*]", x)}
    names = {x.partition(".")[0].lower() for x in hosts if x not in numbers}
    return any(len({*x} - {""}) > 1 for x in (ports, numbers, names))


def _why_unreadable(error: OSError | ValueError, path: Path) -> str:
    """Without the path, since the sentence may go into a copy that has none."""
    if isinstance(error, OSError):
        return f"cannot be read: {error.strerror}."
    return str(error).split(f"{printable(path.name)} ", 1)[-1]


def _is_of_a_rank(log: Log) -> bool:
    return len(log.processes) == 1 and log.processes[0].size > 1
