"""From the profiler's events to the time of each operation, node, line and box."""

import itertools
import statistics
from collections import defaultdict
from collections.abc import Callable, Hashable, Iterable
from dataclasses import dataclass, replace
from typing import TypeVar

from ..model import Graph, Location, Node
from ..model.timings import Operation, Share, Span
from ..render.box import Box
from ..render.calls import CONTROL_FLOW
from ..render.grouping import group
from .events import Event
from .hlo import CONTROL, Module

K = TypeVar("K", bound=Hashable)
_NAMED_KINDS = ("function", "module", "library", "scope")


@dataclass(frozen=True)
class Measured:
    operation: Operation
    seconds_by_node: dict[int, float]
    last_run: list[Event]


def measure(
    events: list[Event], runs: int, module: Module, graph: Graph, *, is_nested: bool
) -> list[Measured]:
    """Each operation, slowest first. `is_nested` says that a loop's event spans its body's."""
    _restore_products(module, graph)
    by_name: dict[str, list[Event]] = defaultdict(list)
    for event in events:
        by_name[event.operation].append(event)
    totals = {name: _typical_seconds(found, runs) for name, found in by_name.items()}
    measured = []
    for name, found in by_name.items():
        seconds, portions, instruction = totals[name], {}, module.instructions.get(name)
        if instruction:
            body = [totals[x.name] for x in module.inside(instruction) if x.name in totals]
            if body and instruction.opcode in CONTROL:
                seconds = max(seconds - sum(body), 0) if is_nested else seconds
                portions = dict.fromkeys(instruction.nodes[:1], 1.0)
            else:
                portions = module.portions(instruction)
        if any(node >= len(graph.nodes) for node in portions):  # Past the graph's limit.
            portions = {}
        other = "transfer" if name.startswith("Memcpy") else "kernel"
        kind, line = (instruction.opcode, instruction.line) if instruction else (other, None)
        nodes = tuple(sorted(portions, key=lambda node: -portions[node]))
        operation = Operation(name, kind, seconds, len(found) / runs, nodes, line)
        by_node = {node: seconds * portion for node, portion in portions.items()}
        last_run = found[len(found) - len(found) // runs :]
        measured.append(Measured(operation, by_node, last_run))
    return sorted(measured, key=lambda x: -x.operation.seconds)


def _restore_products(module: Module, graph: Graph) -> None:
    """XLA folds a transpose into the product before it, and names the whole after the transpose."""

    def product_behind(number: int) -> int:
        is_transpose = number < len(graph.nodes) and graph.nodes[number].op == "transpose"
        source = graph.nodes[number].inputs[0].producer if is_transpose else None
        return source if source is not None and graph.nodes[source].op == "dot_general" else number

    for instruction in module.instructions.values():
        if instruction.opcode in ("dot", "custom-call"):
            instruction.nodes[:] = map(product_behind, instruction.nodes)


def _typical_seconds(events: list[Event], runs: int) -> float:
    """The median over runs, so that one run that the system interrupted does not count."""
    durations = [event.duration_ns / 1e9 for event in events]
    length, odd = divmod(len(durations), runs)
    if odd:
        return sum(durations) / runs
    return statistics.median(sum(durations[n * length : (n + 1) * length]) for n in range(runs))


def shares(
    measured: list[Measured],
    graph: Graph,
    keys_of: Callable[[Node], Iterable[K]],
    describe: Callable[[K], tuple[str, Location | None]],
) -> list[Share]:
    """The time of each key, slowest first. A node counts towards every one of its keys."""
    seconds: dict[K, dict[int, float]] = defaultdict(lambda: defaultdict(float))
    shared: dict[K, float] = defaultdict(float)
    for each in measured:
        members: dict[K, list[int]] = defaultdict(list)
        for node, part in each.seconds_by_node.items():
            for key in keys_of(graph.nodes[node]):
                seconds[key][node] += part
                members[key].append(node)
        for key, nodes in members.items():
            if len(nodes) < len(each.seconds_by_node):
                shared[key] += sum(each.seconds_by_node[node] for node in nodes)
    found = []
    for key, parts in seconds.items():
        name, location = describe(key)
        backward = sum(x for node, x in parts.items() if graph.nodes[node].phase == "backward")
        slowest = max(parts, key=parts.__getitem__)
        found.append(Share(name, sum(parts.values()), backward, shared[key], slowest, location))
    return sorted(found, key=lambda share: -share.seconds)


def by_line(measured: list[Measured], graph: Graph) -> list[Share]:
    return shares(measured, graph, lambda x: [x.location], lambda x: (str(x or "inside JAX"), x))


def by_box(measured: list[Measured], graph: Graph) -> list[Share]:
    """A box takes in the boxes inside it, its repeats, and the backward pass of all those."""
    names: dict[int, tuple[str, ...]] = {}
    locations: dict[str, Location | None] = {}

    def visit(box: Box, path: tuple[str, ...]) -> None:
        if box.node:
            names[box.node.id] = path
        for child in box.children:
            is_control = child.node and child.node.op in CONTROL_FLOW
            is_jit = child.node and child.children and child.kind != "operation"
            if child.kind in _NAMED_KINDS or is_control or is_jit:
                name = " › ".join([*path[-1:], child.stem or child.label])
                locations.setdefault(name, child.location)
                visit(child, (*path, name))
            else:
                visit(child, path)

    def keys_of(node: Node) -> tuple[str, ...]:
        return names.get(node.id if node.primal is None else node.primal, ())

    visit(group(graph), ())
    return shares(measured, graph, keys_of, lambda name: (name, locations[name]))


def spans_of(measured: list[Measured], graph: Graph) -> list[Span]:
    """The last profiled run, with each operation under the name of its slowest node."""
    origin = min((event.start_ns for x in measured for event in x.last_run), default=0.0)
    spans = []
    for each in measured:
        nodes = [graph.nodes[node] for node in each.operation.nodes[:1]]
        label = "".join(f"{node.op} at {node.location or 'no line'}" for node in nodes)
        spans += [
            Span(x.operation, x.track, (x.start_ns - origin) / 1e9, x.duration_ns / 1e9, label)
            for x in each.last_run
        ]
    return _nested(sorted(spans, key=lambda span: (span.start, -span.seconds)))


def _nested(spans: list[Span]) -> list[Span]:
    """A viewer needs a track's spans to nest. One that would straddle another gets a new lane."""
    open_ends: dict[str, list[float]] = defaultdict(list)
    placed = []
    for span in spans:
        end = span.start + span.seconds
        for lane in itertools.count(1):
            track = span.track if lane == 1 else f"{span.track}, lane {lane}"
            ends = open_ends[track]
            while ends and ends[-1] <= span.start:
                ends.pop()
            if not ends or end <= ends[-1]:
                break
        ends.append(end)
        placed.append(replace(span, track=track))
    return placed
