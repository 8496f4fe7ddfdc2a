"""Rough costs of HLO instructions, by which the profiler divides and plans what it measures."""

import math
import re
from collections import Counter
from collections.abc import Iterator

from .hlo import CONTROL, Instruction, Module

_CONTRACTED = re.compile(r"lhs_contracting_dims=\{([\d,]*)\}")
_FREE = {"parameter", "constant", "tuple", "get-tuple-element", "bitcast", "reshape", "broadcast"}
_GATHERING = {"reduce", "reduce-window", "dot", "convolution", "tuple", "scatter", "sort", "fusion"}
"""These read more elements than their first result has."""
_COSTLY = {"exponential", "exponential-minus-one", "log", "log-plus-one", "logistic", "power"}
_COSTLY |= {"erf", "sine", "cosine", "tan", "tanh", "atan2", "sqrt", "rsqrt", "cbrt", "gather"}
_COSTLY_COST = 8
_PRODUCTS_PER_ADDITION = 8
"""A matrix product does about this many multiplications in the time of one elementwise step."""


def portions(module: Module, instruction: Instruction) -> dict[int, float]:
    """The fraction of an instruction's time that each node is estimated to take."""
    costs: Counter[int] = Counter()
    members = list(_members(module, instruction))
    needed = _needed(members)
    for member in members:
        for node in member.nodes:
            costs[node] += _cost(module, member, needed[member.name])
    written = members[-1].size
    if costs.total() < written:  # Most of the work is to write out a broadcast.
        costs.update(dict.fromkeys(members[-1].nodes, written))
    costs = +costs or Counter(instruction.nodes) or Counter(list(costs))
    total = costs.total()
    return {node: cost / total for node, cost in costs.items()}


def count_events(module: Module, members: list[Instruction] | None = None) -> int:
    """About how many operations one run has. A loop of unknown length counts once."""
    total = 0
    for x in module.entry.instructions if members is None else members:
        total += x.opcode not in _FREE
        # The CPU compiles a small loop as one kernel.
        if x.opcode in CONTROL and "xla_cpu_small_call" not in x.text:
            total += (1 if x.trip_count is None else x.trip_count) * count_events(
                module, module.inside(x)
            )
    return total


def _members(module: Module, instruction: Instruction) -> Iterator[Instruction]:
    if not (inside := module.inside(instruction)):
        yield instruction
    for member in inside:
        yield from _members(module, member)


def _needed(members: list[Instruction]) -> dict[str, int]:
    """How many elements of each member a fusion computes. Before a slice, it is not all."""
    wanted: dict[str, float] = {}
    needed = {}
    for member in reversed(members):
        count = int(min(member.size, wanted.get(member.name, math.inf)))
        needed[member.name] = count
        for name in member.operands:
            wanted[name] = max(
                wanted.get(name, 0), math.inf if member.opcode in _GATHERING else count
            )
    return needed


def _cost(module: Module, member: Instruction, elements: int) -> int:
    """Estimate an instruction's cost in elementwise steps. It only divides a measured time."""
    shapes = [
        module.instructions[x].dimensions for x in member.operands if x in module.instructions
    ]
    if member.opcode in _FREE:
        return 0
    if member.opcode == "dot" and shapes and (axes := _CONTRACTED.search(member.text)):
        depth = math.prod(shapes[0][axis] for axis in map(int, filter(None, axes[1].split(","))))
        return elements * max(depth // _PRODUCTS_PER_ADDITION, 1)
    if member.opcode == "convolution" and len(shapes) > 1:
        depth = math.prod(shapes[1]) // max((1, *shapes[1]))
        return elements * max(depth // _PRODUCTS_PER_ADDITION, 1)
    if member.opcode in ("reduce", "reduce-window") and shapes:
        return math.prod(shapes[0])
    if member.opcode == "dynamic-update-slice" and len(shapes) > 1:
        return math.prod(shapes[1])
    return elements * (_COSTLY_COST if member.opcode in _COSTLY else 1)
