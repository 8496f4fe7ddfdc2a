"""The Timeline tab: where the wall time went."""

from ...model import Location
from ...model.timeline import HostTime
from ...render.timeline import Step, Timeline, running_ahead_text
from ..catalog import Catalog, Json
from . import Report, Tab


def _data(report: Report) -> Json:
    log = report.subject.log
    if report.subject.is_program or log.is_empty or not log.sections.get(HostTime):
        return {"timeline": None}
    host: HostTime = log.sections[HostTime][0]
    timeline, catalog = Timeline(host), Catalog()
    rows: dict[tuple[str, Location | None], int] = {}
    seconds: dict[int, float] = {}
    row_of = {}
    for x in host.activities + host.doing:
        lane = x.kind if x.spent_by == "program" else x.spent_by
        row_of[x] = rows.setdefault((lane, x.location), len(rows))
    for x in host.activities:
        seconds[row_of[x]] = seconds.get(row_of[x], 0) + x.seconds
    overhead_row = rows.setdefault(("jaxinspect", None), len(rows))

    def step_data(step: Step) -> Json:
        parts = [[rows[x.kind, x.location], x.seconds] for x in step.by_line]
        rest = {"jaxinspect": step.overhead_s, "debugger": step.paused_s}
        rest["python"] = step.unattributed_s
        parts += [[rows.setdefault((x, None), len(rows)), y] for x, y in rest.items() if y > 0]
        return {"number": step.number, "seconds": step.seconds, "parts": parts}

    steps = None
    if (times := host.steps) and timeline.typical_step and timeline.slowest_step:
        steps = {
            "trace": times.trace.id,
            "count": times.count,
            "numbers": times.numbers,
            "starts": times.starts,
            "seconds": times.seconds,
            "note": running_ahead_text(host),
            "typical": step_data(timeline.typical_step),
            "slowest": step_data(timeline.slowest_step),
        }
    data = {
        "seconds": host.seconds,
        "samples": host.samples,
        "rank": next((x.rank for x in log.processes if x.size > 1), None),
        "rows": [
            {"lane": lane, "place": catalog.place(at), "seconds": seconds.get(n, 0)}
            for (lane, at), n in rows.items()
        ],
        "overheadRow": overhead_row,
        "ends": host.ends,
        "doing": [row_of[x] for x in host.doing],
        "overheads": host.overheads,
        "device": host.device,
        "steps": steps,
        "perfetto": timeline.to_trace(),
    }
    return {"timeline": data | catalog.tables()}


TAB = Tab("Timeline", 65, _data, lambda _, data: data["timeline"] is not None)
