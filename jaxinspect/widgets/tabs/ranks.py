"""The Ranks tab: where each process of a job stands."""

from ...model.processes import Process
from ...render.processes import process_rows
from ..catalog import Json
from . import Report, Tab


def _data(report: Report) -> Json:
    processes = report.subject.log.processes
    pairs = zip(processes, process_rows(processes), strict=True)
    return {"ranks": [_row(process, *cells[1:]) for process, cells in pairs]}


def _row(process: Process, calls: str, shared: str, standing: str) -> Json:
    line = process.location.text if process.location else ""
    return {"rank": process.rank, "calls": calls, "shared": shared, "state": standing, "line": line}


TAB = Tab("Ranks", 65, _data, lambda report, _: len(report.subject.log.processes) > 1)
