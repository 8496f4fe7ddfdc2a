"""Timelines that are made up, so that no test depends on the clock."""

import jaxinspect as ji
from jaxinspect.model import Location, Log, Trace
from jaxinspect.model.timeline import Activity, HostTime, StepTimes
from jaxinspect.recording import log_in

SOURCE = """\
for batch in range(steps):
    batch = load("<b>train</b>")
    state, loss = step(state, batch)
    print(float(loss))
    noise = 0.9 * noise + 0.1
    save(state)
""".splitlines(keepends=True)
LOOP, LOAD, CALL, READ, NOISE, SAVE = (
    Location("train.py", n, "main", None, SOURCE) for n in range(1, 7)
)
TURN = [
    ("python", LOAD, 0.005, "idle"),
    ("dispatch", CALL, 0.001, "idle"),
    ("waiting", READ, 0.004, "busy"),
]


def host_time(turns, trace=None, overhead=0.0):
    """Each turn is a step, and a list of (kind, location, seconds, device)."""
    host, known, now, starts = HostTime(0, []), {}, 0.0, []
    own = Activity("dispatch", None, spent_by="jaxinspect")
    for turn in turns:
        starts.append(now)
        for kind, at, seconds, device in turn:
            loops = (LOOP,) if kind == "eager" else ()
            activity = known.setdefault((kind, at), Activity(kind, at, loops=loops))
            beside = overhead if kind == "dispatch" else 0.0
            activity.seconds += seconds
            own.seconds += beside
            now += seconds + beside
            host.ends.append(now)
            host.doing.append(activity)
            host.overheads.append(beside)
            host.device.append(device)
    host.samples, host.activities = len(host.ends), [*known.values(), own]
    seconds = [end - start for start, end in zip(starts, [*starts[1:], now], strict=True)]
    if trace:
        host.steps = StepTimes(trace, len(turns), [*range(1, len(turns))], starts[1:], seconds[1:])
    return host


def slow_loop():
    """100 steps of 10 ms, after a compile. Step 60 also saves, for 300 ms."""
    turns = [TURN] * 100
    turns[0] = [("tracing", CALL, 0.05, "unknown"), ("compiling", CALL, 0.15, "unknown"), *TURN]
    turns[60] = [*TURN, ("python", SAVE, 0.3, "idle")]
    return turns


def give_timeline(recording, turns, overhead=0.0):
    log = log_in(recording)
    host = host_time(turns, next(iter(log.traces), None), overhead)
    log.sections[HostTime], log.seconds = [host], host.seconds
    return recording


def made_up_recording(turns=None, overhead=0.0):
    log = Log([Trace(0, "step", "jit", None, CALL)])
    return give_timeline(ji.Recording(log), turns or slow_loop(), overhead)


def made_up_timeline():
    return made_up_recording().timeline
