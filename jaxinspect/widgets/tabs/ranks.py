"""The Ranks tab: where each process of a job stands."""

from ...model.processes import Process
from ...render import units
from ...render.processes import missing_ranks, process_rows
from ..catalog import Json
from . import Report, Tab

_MOST_MISSING = 16


def _data(report: Report) -> Json:
    processes = report.subject.log.processes
    newest = max((x.saved for x in processes), default=0.0)
    pairs = zip(processes, process_rows(processes), strict=True)
    rows = [_row(process, newest, *cells[1:]) for process, cells in pairs]
    if len(missing := missing_ranks(processes)) <= _MOST_MISSING:
        blank = dict.fromkeys(("calls", "shared", "line", "age"), "")
        rows += [{"rank": x, "state": "is not in this recording", **blank} for x in missing]
    return {"ranks": sorted(rows, key=lambda x: x["rank"])}


def _row(process: Process, newest: float, calls: str, shared: str, standing: str) -> Json:
    """Running ranks save at different moments, which alone makes their counts differ."""
    is_older = process.state == "running" and newest - process.saved >= 1
    return {
        "rank": process.rank,
        "calls": calls,
        "shared": shared,
        "state": standing,
        "line": process.location.text if process.location else "",
        "age": f"saved {units.duration(newest - process.saved)} earlier" if is_older else "",
    }


TAB = Tab("Ranks", 65, _data, lambda report, _: len(report.subject.log.processes) > 1)
