"""Reads optimised HLO text: what each instruction is, what it calls, and which nodes made it.

The page of a loaded recording reads its profiles with this, so it must not import JAX.
"""

import math
import re
from collections import Counter
from collections.abc import Iterator
from dataclasses import dataclass

_COMPUTATION = re.compile(r"(ENTRY )?%?([\w.-]+) .*\{$")
_INSTRUCTION = re.compile(r"\s+(?:ROOT )?%?([\w.-]+) = (.*?) ([a-z][\w-]*)\((.*)")
_CALLEES = re.compile(
    r"\b(?:calls|body|condition|to_apply|\w+_computations?)=(\{[^}]*\}|%?[\w.-]+)"
)
_NAME = re.compile(r"[\w.-]+")
_DIMENSIONS = re.compile(r"\[([\d,]*)\]")
_OP_NAME = re.compile(r'op_name="((?:[^"\\]|\\.)*)"')
_MARK = re.compile(r"(?<![^/])node_(\d+)(?![^/])")  # As compat/marking.py writes it.
_CONTRACTED = re.compile(r"lhs_contracting_dims=\{([\d,]*)\}")
_TRIPS = re.compile(r'"known_trip_count":\{"n":"(\d+)"')

CONTROL = ("while", "conditional", "call")
_OPENED = ("fusion", "call")
_FREE = {"parameter", "constant", "tuple", "get-tuple-element", "bitcast", "reshape", "broadcast"}
_GATHERING = {"reduce", "reduce-window", "dot", "convolution", "tuple", "scatter", "sort", "fusion"}
"""These read more elements than their first result has."""
_DEAR = {"exponential", "exponential-minus-one", "log", "log-plus-one", "logistic", "power", "erf"}
_DEAR |= {"sine", "cosine", "tan", "tanh", "atan2", "sqrt", "rsqrt", "cbrt", "gather"}
_DEAR_COST = 8
_PRODUCTS_PER_ADDITION = 8
"""A matrix product does about this many multiplications in the time of one elementwise step."""


@dataclass(frozen=True, slots=True)
class Instruction:
    name: str
    opcode: str
    shape: tuple[int, ...]
    """Of its first result."""
    operands: list[str]
    callees: list[str]
    nodes: list[int]
    line: int
    text: str


class Module:
    def __init__(self, text: str) -> None:
        self.name = _NAME.findall(text[:1000])[1]
        self.instructions: dict[str, Instruction] = {}
        self._computations: dict[str, list[Instruction]] = {}
        self._entry: list[Instruction] = []
        self._within: dict[str, set[str]] = {}
        members: list[Instruction] = []
        for number, line in enumerate(text.split("\n")):
            if found := _INSTRUCTION.match(line):
                members.append(_instruction(found, number))
                self.instructions[members[-1].name] = members[-1]
            elif found := _COMPUTATION.match(line):
                members = self._computations[found[2]] = []
                self._entry = members if found[1] else self._entry

    def dataflow(self) -> tuple[list[Instruction], dict[str, list[Instruction]]]:
        """The instructions in order, with calls opened, and the operands of each by its name."""
        order: list[Instruction] = []
        operands: dict[str, list[Instruction]] = {}
        values: dict[str, Instruction] = {}

        def visit(members: list[Instruction], given: list[Instruction | None] | None) -> None:
            for member in members:
                read = [values.get(name) for name in member.operands]
                if member.opcode in _OPENED and (inside := self.inside(member)):
                    visit(inside, read)
                    value = values.get(inside[-1].name)
                elif member.opcode == "parameter" and given is not None:
                    number = int(member.text.partition(")")[0])
                    value = given[number] if number < len(given) else None
                else:
                    order.append(value := member)
                    operands[member.name] = [x for x in read if x]
                if value:
                    values[member.name] = value

        fused = {y for x in self.instructions.values() if x.opcode in _OPENED for y in x.callees}
        for name, members in self._computations.items():
            if name not in fused:
                visit(members, None)
        return order, operands

    def inside(self, instruction: Instruction) -> list[Instruction]:
        """The members of a fusion, or the instructions that a loop, branch or call runs."""
        if instruction.opcode not in ("fusion", "async-start", *CONTROL):
            return []
        return [x for name in instruction.callees for x in self._computations.get(name, ())]

    def names_within(self, name: str) -> set[str]:
        """The instructions inside this one, at any depth."""
        if name not in self._within:
            inside = [x.name for x in self.inside(self.instructions[name])]
            self._within[name] = set(inside).union(*map(self.names_within, inside))
        return self._within[name]

    def portions(self, instruction: Instruction) -> dict[int, float]:
        """The fraction of an instruction's time that each node is estimated to take."""
        costs: Counter[int] = Counter()
        members = list(self._members(instruction))
        needed = self._needed(members)
        for member in members:
            for node in member.nodes:
                costs[node] += self._cost(member, needed[member.name])
        written = math.prod(members[-1].shape)
        if costs.total() < written:  # Most of the work is to write out a broadcast.
            costs.update(dict.fromkeys(members[-1].nodes, written))
        costs = +costs or Counter(instruction.nodes) or Counter(list(costs))
        total = costs.total()
        return {node: cost / total for node, cost in costs.items()}

    def count_events(self, members: list[Instruction] | None = None) -> int:
        """About how many operations one run has. A loop of unknown length counts once."""
        total = 0
        for x in self._entry if members is None else members:
            total += x.opcode not in _FREE
            # The CPU compiles a small loop as one kernel.
            if x.opcode in CONTROL and "xla_cpu_small_call" not in x.text:
                trips = _TRIPS.search(x.text)
                total += int(trips[1] if trips else 1) * self.count_events(self.inside(x))
        return total

    def _members(self, instruction: Instruction) -> Iterator[Instruction]:
        if not (inside := self.inside(instruction)):
            yield instruction
        for member in inside:
            yield from self._members(member)

    def _needed(self, members: list[Instruction]) -> dict[str, int]:
        """How many elements of each member a fusion computes. Before a slice, it is not all."""
        wanted: dict[str, float] = {}
        needed = {}
        for member in reversed(members):
            count = int(min(math.prod(member.shape), wanted.get(member.name, math.inf)))
            needed[member.name] = count
            for name in member.operands:
                wanted[name] = max(
                    wanted.get(name, 0), math.inf if member.opcode in _GATHERING else count
                )
        return needed

    def _cost(self, member: Instruction, elements: int) -> int:
        """Roughly, in elementwise steps. It only divides a measured time."""
        shapes = [self.instructions[x].shape for x in member.operands if x in self.instructions]
        if member.opcode in _FREE:
            return 0
        if member.opcode == "dot" and shapes and (axes := _CONTRACTED.search(member.text)):
            depth = math.prod(shapes[0][axis] for axis in _integers(axes[1]))
            return elements * max(depth // _PRODUCTS_PER_ADDITION, 1)
        if member.opcode == "convolution" and len(shapes) > 1:
            depth = math.prod(shapes[1]) // max((1, *shapes[1]))
            return elements * max(depth // _PRODUCTS_PER_ADDITION, 1)
        if member.opcode in ("reduce", "reduce-window") and shapes:
            return math.prod(shapes[0])
        if member.opcode == "dynamic-update-slice" and len(shapes) > 1:
            return math.prod(shapes[1])
        return elements * (_DEAR_COST if member.opcode in _DEAR else 1)


def _instruction(found: re.Match[str], line: int) -> Instruction:
    name, result, opcode, rest = found.groups()
    shape = _DIMENSIONS.search(result)
    attributes = rest.partition(", metadata={")[0]
    return Instruction(
        name,
        opcode,
        _integers(shape[1]) if shape else (),
        re.findall(r"%([\w.-]+)", rest.partition(")")[0]),
        [x for callees in _CALLEES.findall(attributes) for x in _NAME.findall(callees)],
        nodes_of_line(rest),
        line,
        rest,
    )


def nodes_of_line(line: str) -> list[int]:
    """The nodes in an instruction's metadata. Merged instructions have one name each."""
    op_name = _OP_NAME.search(line)
    found = map(_MARK.findall, op_name[1].split(";") if op_name else ())
    return [int(marks[-1]) for marks in found if marks]


def _integers(text: str) -> tuple[int, ...]:
    return tuple(int(x) for x in text.split(",") if x)
