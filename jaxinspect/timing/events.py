"""Finds one module's operations among the profiler's events, on a CPU or a GPU."""

import re
from collections.abc import Iterator
from typing import Any, NamedTuple

from ..compat.profiler import reading_events
from .hlo import Module

_GPU_PLANE = "/device:GPU:"
_END = "end: "


class Event(NamedTuple):
    operation: str
    """The name of an HLO instruction, else of a kernel or a transfer."""
    track: str
    start_ns: float
    duration_ns: float


def events_of(data: Any, module: Module, platform: str) -> list[Event]:
    """The events in a `ProfileData`, in order of their starts."""
    with reading_events():
        found = _on_cpu(data, module) if platform == "cpu" else _on_gpu(data, module)
        return sorted(found, key=lambda event: event.start_ns)


def _on_cpu(data: Any, module: Module) -> Iterator[Event]:
    """Work that is spread over threads outlasts its event. A second event marks its true end."""
    begun, ends = [], {}
    for line in (line for plane in data.planes for line in plane.lines):
        for event in line.events:
            name = event.name
            if name in module.instructions:
                stats = dict(event.stats)
                if stats.get("hlo_module") == module.name:
                    found = Event(name, line.name, event.start_ns, event.duration_ns)
                    begun.append((stats.get("_p"), found))
            elif name.startswith(_END) and (link := dict(event.stats).get("_c")) is not None:
                ends[link] = event.start_ns
    for link, found in begun:
        yield found._replace(duration_ns=max(found.duration_ns, ends.get(link, 0) - found.start_ns))


def _on_gpu(data: Any, module: Module) -> Iterator[Event]:
    """Each kernel and copy is an event on its stream. Other lines only sum those up again."""
    kernels = {re.sub(r"[.-]", "_", name): name for name in module.instructions}
    for plane in (plane for plane in data.planes if plane.name.startswith(_GPU_PLANE)):
        events, is_ours = [], False
        for line in (line for line in plane.lines if line.name.startswith("Stream #")):
            track = f"GPU {plane.name.removeprefix(_GPU_PLANE)}, {line.name}"
            for event in line.events:
                stats = dict(event.stats)
                if stats.get("hlo_module", module.name) != module.name:
                    continue
                # In a CUDA graph, `hlo_op` is the whole command buffer, or is missing. There, a
                # kernel that XLA wrote still has its instruction's name.
                operation = stats.get("hlo_op")
                if operation not in module.instructions or operation.startswith("command_buffer"):
                    operation = kernels.get(event.name, event.name)
                is_ours |= "hlo_module" in stats or operation in module.instructions
                events.append(Event(operation, track, event.start_ns, event.duration_ns))
        yield from events if is_ours else ()
