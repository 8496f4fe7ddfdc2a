"""Finds one module's operations among the profiler's events, on a CPU or a GPU."""

from bisect import bisect_left
from collections.abc import Iterator
from typing import Any, NamedTuple

from .hlo import Module
from .kernel_names import KernelNames, Launch
from .profiler import reading_events

_GPU_PLANE = "/device:GPU:"
_END = "end: "
_NEW_TASK = "ThreadpoolListener::StartRegion"


class ProfilerEvent(NamedTuple):
    operation: str
    """The name of an HLO instruction, else of a kernel or a transfer."""
    track: str
    start_ns: float
    duration_ns: float


def events_of(data: Any, module: Module, platform: str) -> list[ProfilerEvent]:
    """The events in a `ProfileData`, in order of their starts."""
    with reading_events():
        found = _on_cpu(data, module) if platform == "cpu" else _on_gpu(data, module)
        return sorted(found, key=lambda event: event.start_ns)


def _on_cpu(data: Any, module: Module) -> Iterator[ProfilerEvent]:
    """The module's events on the CPU.

    Work that is spread over threads outlasts its event, and a later one marks its end.
    """
    begun: list[tuple[int | None, ProfilerEvent]] = []
    marks: dict[int | None, tuple[float, list[ProfilerEvent]]] = {}
    for line in (line for plane in data.planes for line in plane.lines):
        task: list[ProfilerEvent] = []
        for event in sorted(line.events, key=lambda event: event.start_ns):
            name = event.name
            if name == _NEW_TASK:
                task = []
            elif name in module.instructions:
                stats = dict(event.stats)
                if stats.get("hlo_module") == module.name:
                    task.append(ProfilerEvent(name, line.name, event.start_ns, event.duration_ns))
                    begun.append((stats.get("_p"), task[-1]))
            elif name.startswith(_END) and (link := dict(event.stats).get("_c")) is not None:
                marks[link] = event.start_ns, task
    for link, found in begun:
        yield _extended(found, *marks[link], module) if link in marks else found


def _extended(
    event: ProfilerEvent, mark_ns: float, task: list[ProfilerEvent], module: Module
) -> ProfilerEvent:
    """Lengthen an event to the time when its operation really ended.

    The thread that finishes an operation may run what waited for it before it leaves the mark.

    So the operation ended when that thread's task first turned to something else.
    """
    launched_ns = event.start_ns + event.duration_ns
    if mark_ns <= launched_ns:
        return event
    body = module.names_within(event.operation)
    later = range(bisect_left(task, launched_ns, key=lambda x: x.start_ns), len(task))
    turn_ns = next((task[n].start_ns for n in later if task[n].operation not in body), mark_ns)
    return event._replace(duration_ns=min(turn_ns, mark_ns) - event.start_ns)


def _on_gpu(data: Any, module: Module) -> Iterator[ProfilerEvent]:
    """The module's events on each GPU.

    Each kernel and copy is an event on its stream. Other lines only sum those up again.
    """
    names = KernelNames(module)
    for plane in (plane for plane in data.planes if plane.name.startswith(_GPU_PLANE)):
        events, is_ours = [], False
        for line in (line for line in plane.lines if line.name.startswith("Stream #")):
            track = f"GPU {plane.name.removeprefix(_GPU_PLANE)}, {line.name}"
            pairs = [(x, dict(x.stats)) for x in sorted(line.events, key=lambda x: x.start_ns)]
            pairs = [x for x in pairs if x[1].get("hlo_module", module.name) == module.name]
            launches = [Launch(x.name, y.get("hlo_op", "")) for x, y in pairs]
            for (event, stats), name in zip(pairs, names.instructions_of(launches), strict=True):
                is_ours |= "hlo_module" in stats or name is not None
                operation = name or event.name
                events.append(ProfilerEvent(operation, track, event.start_ns, event.duration_ns))
        yield from events if is_ours else ()
