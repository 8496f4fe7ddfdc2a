"""Sets the work of each measured operation against the rates that its device can reach."""

from collections import defaultdict
from collections.abc import Callable, Hashable, Iterable, Iterator, Mapping
from typing import Any

import numpy as np

from ..model import Graph, Node
from ..model.roofline import Roofline, Throughput
from ..model.timings import Profile, Share
from .arithmetic import is_counted, product_dtype, steps_of
from .attribution import Measured
from .bytes_moved import bytes_moved
from .ceilings import copy_rate, product_rate
from .hlo import CONTROL, NO_KERNEL, Instruction, Module

Amounts = np.ndarray[Any, np.dtype[np.float64]]
"""The `flops`, `nbytes`, `compute_s`, `memory_s` and `uncounted_s` of a `Throughput`."""
_PLAIN = "float32"
"""The dtype of the product that other arithmetic is set against."""


def roofline_of(
    profile: Profile,
    measured: list[Measured],
    module: Module,
    graph: Graph,
    boxes_of: Callable[[Node], Iterable[str]],
    devices: list[Any],
) -> Roofline:
    dtypes = {product_dtype(module, x) or _PLAIN for x in module.instructions.values()}
    products = {x: product_rate(devices[0], x) for x in sorted(dtypes | {_PLAIN})}
    tally = _Tally(module, products, copy_rate(devices[0]))
    counts = _executions(module, {x.operation.name: x.operation.calls for x in measured}, devices)
    for each in measured:
        tally.add(each, counts.get(each.operation.name, each.operation.calls))

    def rows(
        shares: list[Share],
        key_of: Callable[[Share], Hashable],
        keys_of: Callable[[Node], Iterable[Hashable]],
    ) -> list[Throughput]:
        sums: dict[Hashable, Amounts] = defaultdict(lambda: np.zeros(5))
        for number, amounts in tally.by_node.items():
            is_known = number is not None and number < len(graph.nodes)
            for key in keys_of(graph.nodes[number or 0]) if is_known else ():
                sums[key] += amounts
        return [
            Throughput(x.name, x.location, x.node, x.seconds, *sums[key_of(x)].tolist())
            for x in shares
        ]

    total = sum(tally.by_node.values(), np.zeros(5)).tolist()
    return Roofline(
        profile,
        products,
        tally.bytes_per_s,
        Throughput(profile.name, None, None, profile.operations_s, *total),
        rows(profile.by_box, lambda x: x.name, boxes_of),
        rows(profile.by_line, lambda x: x.location, lambda x: [x.location]),
    )


class _Tally:
    """FLOPs go to the node that asks for them. A fusion's bytes are divided as its time is."""

    def __init__(self, module: Module, products: Mapping[str, float], bytes_per_s: float) -> None:
        self._module, self._products, self.bytes_per_s = module, products, bytes_per_s
        self.by_node: dict[int | None, Amounts] = defaultdict(lambda: np.zeros(5))

    def add(self, measured: Measured, count: float) -> None:
        module, seconds = self._module, measured.operation.seconds
        instruction = module.instructions.get(measured.operation.name)
        if instruction and measured.has_measured_body:
            return
        kernels = [*_kernels(module, instruction, count)] if instruction else []
        members = [(y, times) for x, times in kernels for y in _members(module, x)]
        if not (members and all(times and is_counted(x) for x, times in members)):
            self._divide(measured, np.array([0, 0, 0, 0, seconds]))
            return
        nbytes = sum(times * bytes_moved(module, x) for x, times in kernels)
        self._divide(measured, np.array([0, nbytes, 0, nbytes / self.bytes_per_s, 0]))
        for member, times in members:
            if flops := times * steps_of(module, member):
                rate = self._products[product_dtype(module, member) or _PLAIN]
                amounts = np.array([flops, 0, flops / rate, 0, 0])
                if member.nodes and member.nodes[0] in measured.portions:
                    self.by_node[member.nodes[0]] += amounts
                else:
                    self._divide(measured, amounts)

    def _divide(self, measured: Measured, amounts: Amounts) -> None:
        for node, portion in measured.portions.items() or [(None, 1.0)]:
            self.by_node[node] += portion * amounts


def _kernels(
    module: Module, instruction: Instruction, count: float
) -> Iterator[tuple[Instruction, float]]:
    """A CPU runs a small loop as one event. Its steps count 0 where their number is not known."""
    if instruction.opcode in CONTROL:
        steps = 1 if instruction.opcode == "call" else instruction.trip_count or 0
        for member in module.inside(instruction):
            yield from _kernels(module, member, count * steps)
    elif instruction.opcode not in NO_KERNEL:
        yield instruction, count


def _members(module: Module, instruction: Instruction) -> Iterator[Instruction]:
    if instruction.opcode != "fusion":
        yield instruction
    for member in module.inside(instruction) if instruction.opcode == "fusion" else ():
        yield from _members(module, member)


def _executions(module: Module, calls: Mapping[str, float], devices: list[Any]) -> dict[str, float]:
    """How often each instruction runs in one call, on all devices.

    One instruction may launch several kernels, so events are counted only where the HLO does not
    say. Then the instruction with the fewest stands for its computation.
    """
    counts: dict[str, float] = defaultdict(float)

    def visit(members: list[Instruction], count: float | None) -> None:
        if count is None:
            count = min((calls[x.name] for x in members if x.name in calls), default=0)
        for x in members:
            counts[x.name] += count
            steps = 1 if x.opcode == "call" else x.trip_count if x.opcode == "while" else None
            for name in x.callees if x.opcode in CONTROL else ():
                body = module.computations[name].instructions
                visit(body, count * steps if steps and count else None)

    visit(module.entry.instructions, len(devices))
    return counts
