"""What the kernel does for the Run tab. JAX loads only when it is asked to do something."""

from functools import partial
from typing import TYPE_CHECKING, Any

from ...model.progress import Progress
from ...render import units
from ...render.subject import Subject
from ..catalog import Json
from ..run_data import comparison_data, comparisons_in, profile_data
from ..sessions import run_at, trace_of
from ..subcalls import find_subcall
from . import Handler, Report, Tab

if TYPE_CHECKING:
    from ...execute.runs import Run

_MOST_COMPARISONS = 20
_MOST_PROFILES = 4


def _data(report: Report) -> Json:
    """The latest of what has been measured already."""
    comparisons = comparisons_in(report.subject.log.timings)[-_MOST_COMPARISONS:]
    profiles = report.subject.log.profiles[-_MOST_PROFILES:]
    return {"measured": [*map(comparison_data, comparisons), *map(profile_data, profiles)]}


def _devices(_subject: Subject, _params: Json, _progress: Progress) -> Json:
    from ...runtime.devices import NO_GPU, local_devices

    devices = local_devices()
    has_accelerator = any(device.platform != "cpu" for device in devices)
    return {"devices": [*map(_device_data, devices)], "advice": "" if has_accelerator else NO_GPU}


def _device_data(device: Any) -> Json:
    from ...runtime.devices import label_of

    stats = device.memory_stats() or {}
    facts = [] if device.device_kind == device.platform else [device.device_kind]
    if "bytes_limit" in stats:
        facts.append(f"{units.size(stats['bytes_in_use'])} of {units.size(stats['bytes_limit'])}")
    return {"label": label_of(device), "facts": ", ".join(facts)}


def _measure(what: str, subject: Subject, params: Json, progress: Progress) -> Json:
    from ...compiled.profiles import profile
    from ...compiled.stopwatch import time_run
    from ...compiled.timing_inputs import NotTimeableError
    from ...execute.runs import NotReplayableError

    devices = params["devices"] or None
    try:
        run, part = _target(subject, params, progress)
        if what == "time":
            answer = comparison_data(time_run(run, devices, progress=progress, **part))
        else:
            answer = profile_data(profile(run, devices and devices[0], progress=progress, **part))
    except (NotReplayableError, NotTimeableError) as error:
        return {"unavailable": str(error)}
    if params.get("call") is not None:
        answer["notes"] = [f"On the arguments of step {run.number:,}.", *answer["notes"]]
    return answer | {"caveat": run.caveat}


def _target(subject: Subject, params: Json, progress: Progress) -> tuple["Run", Json]:
    """The run, and the options that choose a part of it."""
    from ...execute.runs import NotReplayableError

    assert subject.kernel is not None
    if "callback" not in params:
        trace = trace_of(subject, params["trace"])
        part: Json = {key: params[key] for key in ("nodes", "name") if key in params}
        return run_at(subject, trace, params.get("call"), progress), part
    callback = next(x for x in subject.log.callbacks if x.id == params["callback"])
    found = find_subcall(subject, callback, params.get("call"), progress)
    if found is None:
        raise NotReplayableError(callback.name, "no call of it with these types was kept")
    run, node = found
    types = ", ".join(map(str, callback.arguments))
    has_namesake = sum(x.name == callback.name for x in subject.log.callbacks) > 1
    name = units.shorten(f"{callback.name}({types})", 60) if has_namesake else callback.name
    return run, {"nodes": [node.id], "name": name}


_REQUESTS: dict[str, Handler] = {
    "devices": _devices,
    "time": partial(_measure, "time"),
    "profile": partial(_measure, "profile"),
}
TAB = Tab("Run", 80, _data, lambda report, _: not report.subject.debugger, _REQUESTS)
