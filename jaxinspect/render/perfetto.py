"""A timeline in the Trace Event Format, which Perfetto opens."""

import json
from itertools import groupby

from ..model.timeline import HostTime

_TRACKS = ("host", "device", "steps")


def trace_events(host: HostTime) -> str:
    events: list[dict[str, object]] = [
        {"ph": "M", "pid": 1, "tid": n, "name": "thread_name", "args": {"name": name}}
        for n, name in enumerate(_TRACKS, 1)
    ]

    def add(track: str, name: str, start: float, end: float, **args: str) -> None:
        # Perfetto drops a slice that overlaps its neighbour, even by a rounding error.
        first, last = round(start * 1e6), round(end * 1e6)
        if last > first:
            place = {"pid": 1, "tid": _TRACKS.index(track) + 1, "ts": first, "dur": last - first}
            events.append({"ph": "X", "name": name, **place, "args": args})

    for start, end, activity, overhead, _ in host.stretches():
        add("host", "jaxinspect", start, start + overhead)
        name = activity.kind if activity.spent_by == "program" else activity.spent_by
        if at := activity.location:
            add("host", f"{name} {at}", start + overhead, end, function=at.function, line=at.text)
        else:
            add("host", name, start + overhead, end)
    for state, group in groupby(host.stretches(), key=lambda x: x.device):
        if state == "busy":
            run = [*group]
            add("device", "busy", run[0].start, run[-1].end)
    if steps := host.steps:
        ended = 0.0
        for n, number in enumerate(steps.numbers):
            start, end = steps.window(n)
            add("steps", f"{steps.trace.name} {number}", max(start, ended), end)
            ended = end
    return json.dumps({"traceEvents": events}, separators=(",", ":"))
