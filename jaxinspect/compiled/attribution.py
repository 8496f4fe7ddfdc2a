"""From the profiler's events to the time of each operation, and of the nodes that made it."""

import statistics
from collections import defaultdict
from dataclasses import dataclass

from ..model import Graph
from ..model.timings import Operation
from . import costs
from .events import ProfilerEvent
from .hlo import CONTROL, Module
from .rewritten import restore_nodes


@dataclass(frozen=True)
class Measured:
    operation: Operation
    seconds_by_node: dict[int, float]
    last_run: list[ProfilerEvent]
    portions: dict[int, float]
    """The fraction of its time that each node is estimated to take."""
    has_measured_body: bool
    """Whether it is a loop, branch or call whose operations have events of their own."""


def measure(
    events: list[ProfilerEvent], runs: int, module: Module, graph: Graph, *, is_nested: bool
) -> list[Measured]:
    """Each operation, slowest first. `is_nested` says that a loop's event spans its body's."""
    restore_nodes(module, graph)
    by_name: dict[str, list[ProfilerEvent]] = defaultdict(list)
    for event in events:
        by_name[event.operation].append(event)
    totals = {name: _typical_seconds(found, runs) for name, found in by_name.items()}
    measured = []
    for name, found in by_name.items():
        seconds, portions, instruction = totals[name], {}, module.instructions.get(name)
        has_body = False
        if instruction:
            body = [totals[x.name] for x in module.inside(instruction) if x.name in totals]
            if has_body := bool(body and instruction.opcode in CONTROL):
                seconds = max(seconds - sum(body), 0) if is_nested else seconds
                portions = dict.fromkeys(instruction.nodes[:1], 1.0) or costs.portions(
                    module, instruction
                )
            else:
                portions = costs.portions(module, instruction)
        if any(node >= len(graph.nodes) for node in portions):  # Past the graph's limit.
            portions = {}
        other = "transfer" if name.startswith("Memcpy") else "kernel"
        kind, line = (instruction.opcode, instruction.line) if instruction else (other, None)
        nodes = tuple(sorted(portions, key=lambda node: -portions[node]))
        operation = Operation(name, kind, seconds, len(found) / runs, nodes, line)
        by_node = {node: seconds * portion for node, portion in portions.items()}
        last_run = found[len(found) - len(found) // runs :]
        measured.append(Measured(operation, by_node, last_run, portions, has_body))
    return sorted(measured, key=lambda x: -x.operation.seconds)


def _typical_seconds(events: list[ProfilerEvent], runs: int) -> float:
    """The median over runs, so that one run that the system interrupted does not count."""
    durations = [event.duration_ns / 1e9 for event in events]
    length, odd = divmod(len(durations), runs)
    if odd:
        return sum(durations) / runs
    return statistics.median(sum(durations[n * length : (n + 1) * length]) for n in range(runs))
