"""Where a job's processes stand, as text."""

from collections.abc import Sequence

from ..model.processes import Process, ranks_text
from . import units


def missing_ranks(processes: Sequence[Process]) -> set[int]:
    return set(range(processes[0].size)) - {x.rank for x in processes} if processes else set()


def job_summary(processes: Sequence[Process]) -> list[str]:
    """The parts that a job of several processes, or an unfinished one, adds to the summary line."""
    parts, size = [], processes[0].size if processes else 1
    if size > 1:
        present = ranks_text(x.rank for x in processes)
        parts.append(f"{present} of {size}" if missing_ranks(processes) else f"{size} ranks")
    if size > 1 and (failed := [x.rank for x in processes if x.has_raised]):
        parts.append(f"an exception on {ranks_text(failed)}")
    states = {x.state for x in processes}
    if "killed" in states:
        parts.append("ended by a signal")
    elif "running" in states:
        parts.append("saved while running")
    return parts


def standing(process: Process) -> str:
    """A predicate, such as `has made no call for 12 s, and is at train.py:40`."""
    place = f" at {process.location}" if process.location else ""
    if process.has_ended:
        error = f": {process.error.rstrip('.')}" if process.error else ""
        return f"raised {process.inside}{place}{error}" if process.has_raised else "has ended"
    place += f", inside `{process.inside}`" if process.inside else ""
    idle = f"no call for {units.duration(process.idle_s)}"
    if process.state == "killed":
        return f"was ended by a signal{place}" + (f", after {idle}" if process.is_stalled else "")
    return f"has made {idle}, and stands{place}" if process.is_stalled else f"is running{place}"


def process_rows(processes: Sequence[Process]) -> list[tuple[str, str, str, str]]:
    return [
        (str(x.rank), f"{x.calls:,}", f"{sum(y.count for y in x.shared_calls):,}", standing(x))
        for x in processes
    ]
