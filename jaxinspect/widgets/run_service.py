"""What the kernel does for the Run tab. JAX loads only when it is asked to do something."""

from collections.abc import Callable, Iterable, Iterator
from functools import partial
from typing import TYPE_CHECKING, Any, Protocol, runtime_checkable

from ..model import Callback, Trace
from ..model.progress import Progress
from ..render import units
from ..render.subject import Subject
from .catalog import Json
from .run_data import comparison_data, comparisons_in, profile_data
from .sessions import trace_of

if TYPE_CHECKING:
    from ..execute.runs import Run

_MOST_COMPARISONS = 20
_MOST_PROFILES = 4


@runtime_checkable
class _KeepsRuns(Protocol):
    """The kernel of a recording. That of a program has a run only for each stage."""

    @property
    def runs(self) -> Iterable["Run"]: ...


def data(subject: Subject) -> Json:
    """The latest of what has been measured already."""
    comparisons = comparisons_in(subject.log.timings)[-_MOST_COMPARISONS:]
    profiles = subject.log.profiles[-_MOST_PROFILES:]
    return {"measured": [*map(comparison_data, comparisons), *map(profile_data, profiles)]}


def _devices(_subject: Subject, _params: Json, _progress: Progress) -> Json:
    from ..calls.devices import NO_GPU, local_devices

    devices = local_devices()
    has_accelerator = any(device.platform != "cpu" for device in devices)
    return {"devices": [*map(_device_data, devices)], "advice": "" if has_accelerator else NO_GPU}


def _device_data(device: Any) -> Json:
    from ..compat.devices import label_of

    stats = device.memory_stats() or {}
    facts = [] if device.device_kind == device.platform else [device.device_kind]
    if "bytes_limit" in stats:
        facts.append(f"{units.size(stats['bytes_in_use'])} of {units.size(stats['bytes_limit'])}")
    return {"label": label_of(device), "facts": ", ".join(facts)}


def _measure(what: str, subject: Subject, params: Json, progress: Progress) -> Json:
    from ..execute.runs import NotReplayableError
    from ..timing.profiles import profile
    from ..timing.stopwatch import time_run
    from ..timing.work import NotTimeableError

    devices = params["devices"] or None
    try:
        run, part = _target(subject, params)
        if what == "time":
            return comparison_data(time_run(run, devices, progress=progress, **part))
        return profile_data(profile(run, devices and devices[0], progress=progress, **part))
    except (NotReplayableError, NotTimeableError) as error:
        return {"unavailable": str(error)}


def _target(subject: Subject, params: Json) -> tuple["Run", Json]:
    """The run, and the options that choose a part of it."""
    from ..execute.runs import NotReplayableError

    assert subject.kernel is not None
    if "callback" not in params:
        trace = trace_of(subject, params["trace"])
        part: Json = {key: params[key] for key in ("nodes", "name") if key in params}
        return subject.kernel.run_of(trace), part
    callback = next(x for x in subject.log.callbacks if x.id == params["callback"])
    for run in _runs_around(subject, callback):
        for node in run.graph.nodes:
            is_here = node.title == callback.name and node.location == callback.location
            if node.op == "accelerate" and is_here:
                return run, {"nodes": [node.id], "name": callback.name}
    raise NotReplayableError(callback.name, "no call of it was kept")


def _runs_around(subject: Subject, callback: Callback) -> Iterator["Run"]:
    """The runs that may hold a subcall. One that plain Python made belongs to no trace."""
    assert subject.kernel is not None
    trace: Trace | None = callback.trace
    while trace and trace.parent:
        trace = trace.parent
    if trace:
        yield subject.kernel.run_of(trace)
    elif isinstance(subject.kernel, _KeepsRuns):
        yield from (run for run in subject.kernel.runs if run.trace is None)


REQUESTS: dict[str, Callable[[Subject, Json, Progress], Json]] = {
    "devices": _devices,
    "time": partial(_measure, "time"),
    "profile": partial(_measure, "profile"),
}
