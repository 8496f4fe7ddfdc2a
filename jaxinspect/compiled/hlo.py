"""A typed model of optimised HLO, parsed from its text.

The page of a loaded recording reads its profiles with this, so it must not import JAX.
"""

import math
import re
from collections import defaultdict
from collections.abc import Iterator, Mapping
from dataclasses import dataclass, field
from functools import cached_property, lru_cache
from typing import NamedTuple

from .replica_groups import Groups, parse_groups

_COMPUTATION = re.compile(r"(ENTRY )?%?([\w.-]+) .*\{$")
_INSTRUCTION = re.compile(r"\s+(ROOT )?%?([\w.-]+) = (.*?) ([a-z][\w-]*)\((.*)")
_CALLEES = re.compile(
    r"\b(?:calls|body|condition|to_apply|\w+_computations?)=(\{[^}]*\}|%?[\w.-]+)"
)
_NAME = re.compile(r"[\w.-]+")
_OPERAND = re.compile(r"%([\w.-]+)")
_SHAPE_PART = re.compile(r"([a-z]\w*)\[([^\]]*)\](?:\{[^}]*\})?|([()])")
_OP_NAME = re.compile(r'op_name="([^"\\]*(?:\\.[^"\\]*)*)"')
# It starts with plain text, which `re` searches for many times faster than for a look-behind.
_NODE_ID = re.compile(r"node_(?<![^/]node_)(\d+)(?![^/])")
_MERGED_NAMES = re.compile(r"/\((node_\d+/.*)\)$")
"""Combined collectives are named `common/(node_7/psum:node_8/psum)`."""
_ELEMENT = re.compile(r"\), index=(\d+)")
_TRIP_COUNT = re.compile(r'"known_trip_count":\{"n":"(\d+)"')
_GROUPS = re.compile(r", (?:replica_groups|source_target_pairs)=")

_OPENED = ("fusion", "call")
CONTROL = ("while", "conditional", "call")
NO_KERNEL = frozenset({"parameter", "constant", "tuple", "get-tuple-element", "bitcast"})


@dataclass(frozen=True, slots=True)
class ArrayShape:
    dtype: str
    """In XLA's spelling, such as `bf16`, `pred` or `token`."""
    dimensions: tuple[int, ...]
    """On one device. A dynamic dimension has its bound."""

    @property
    def size(self) -> int:
        return math.prod(self.dimensions)

    @property
    def nbytes(self) -> int:
        """With elements of under a byte packed, and without a layout's padding."""
        width = re.search(r"\d+", self.dtype)
        bits = int(width[0]) if width else 8 if self.dtype == "pred" else 0
        return -(-self.size * bits // 8)


Shape = ArrayShape | tuple["Shape", ...]


def arrays_in(shape: Shape) -> Iterator[ArrayShape]:
    """The leaves of a shape, in order."""
    if isinstance(shape, ArrayShape):
        yield shape
    else:
        for element in shape:
            yield from arrays_in(element)


@dataclass(eq=False, slots=True)
class Instruction:
    name: str
    opcode: str
    shape: Shape
    operands: tuple[str, ...]
    callees: tuple[str, ...]
    nodes: list[int]
    """The ids of the graph's nodes that it was made from. XLA merges some, and loses others."""
    is_root: bool
    line: int
    text: str
    """All that follows the opcode's bracket: the operands and the attributes."""

    @property
    def dimensions(self) -> tuple[int, ...]:
        """Those of its first result."""
        return next((x.dimensions for x in arrays_in(self.shape)), ())

    @property
    def size(self) -> int:
        """The number of elements of its first result."""
        return math.prod(self.dimensions)

    @property
    def replica_groups(self) -> Groups | None:
        """None unless it is a collective. For a permute, each group is a source and its target."""
        found = _GROUPS.search(_without_metadata(self.text))
        return parse_groups(self.text[found.end() :]) if found else None

    @property
    def holds_operands(self) -> bool:
        """Whether it is an asynchronous start whose tuple has its operands, then its results."""
        shape = self.shape
        if not (self.opcode.endswith("-start") and isinstance(shape, tuple) and shape[1:]):
            return False
        # Before XLA wrapped it like the others, a sum's start gave only its results.
        is_old_sum = self.opcode == "all-reduce-start" and not isinstance(shape[0], tuple)
        return not (is_old_sum or self.opcode == "copy-start")

    @property
    def element(self) -> int:
        """Which part a `get-tuple-element` takes."""
        found = _ELEMENT.search(self.text)
        return int(found[1]) if found else 0

    @property
    def trip_count(self) -> int | None:
        """That of a loop, if XLA knows it."""
        found = _TRIP_COUNT.search(self.text)
        return int(found[1]) if found else None


@dataclass(frozen=True, slots=True)
class Computation:
    name: str
    instructions: list[Instruction] = field(default_factory=list)
    """In a scheduled module, in the order that they run."""

    @property
    def root(self) -> Instruction:
        return next((x for x in self.instructions if x.is_root), self.instructions[-1])


class Dataflow(NamedTuple):
    """A module with its fusions and calls opened. The keys are the names of instructions."""

    order: list[Instruction]
    operands: dict[str, list[Instruction]]
    users: dict[str, list[Instruction]]


class Module:
    """An HLO module, from the text that `Compiled.as_text()` gives."""

    def __init__(self, text: str, starts: Mapping[str, str] | None = None) -> None:
        header, *lines = text.split("\n")
        self.text = text
        self.starts = starts or {}
        """The text hides each instruction that runs asynchronously. By its name, what starts it."""
        self.name = _NAME.findall(text[:1000])[1]
        self.is_scheduled = "is_scheduled=true" in header
        self.computations: dict[str, Computation] = {}
        self.instructions: dict[str, Instruction] = {}
        self.entry = computation = Computation("")
        self.unread = 0
        """How many lines of its computations could not be parsed."""
        self._names_within: dict[str, set[str]] = {}
        for number, line in enumerate(lines, 1):
            if instruction := parse_instruction(line, number):
                computation.instructions.append(instruction)
                self.instructions[instruction.name] = instruction
            elif found := _COMPUTATION.match(line):
                computation = self.computations[found[2]] = Computation(found[2])
                self.entry = computation if found[1] else self.entry
            elif computation.name and " = " in line:
                self.unread += 1

    def inside(self, instruction: Instruction) -> list[Instruction]:
        """The members of a fusion, or the instructions that a loop, branch or call runs."""
        if instruction.opcode not in ("fusion", "async-start", *CONTROL):
            return []
        called = (self.computations[x] for x in instruction.callees if x in self.computations)
        return [member for computation in called for member in computation.instructions]

    def names_within(self, name: str) -> set[str]:
        """The instructions inside this one, at any depth."""
        if name not in self._names_within:
            inside = [x.name for x in self.inside(self.instructions[name])]
            self._names_within[name] = set(inside).union(*map(self.names_within, inside))
        return self._names_within[name]

    @cached_property
    def started_fusions(self) -> set[str]:
        found = filter(None, map(self.instructions.get, self.starts.values()))
        return {x.name for x in found if x.opcode == "fusion"}

    @cached_property
    def dataflow(self) -> Dataflow:
        flow = Dataflow([], {}, defaultdict(list))
        values: dict[str, Instruction] = {}

        def visit(members: list[Instruction], given: list[Instruction | None] | None) -> None:
            for member in members:
                if member.opcode in _OPENED and (inside := self.inside(member)):
                    visit(inside, [*map(values.get, member.operands)])
                    value = values.get(inside[-1].name)
                elif member.opcode == "parameter" and given is not None:
                    number = int(member.text.partition(")")[0])
                    value = given[number] if number < len(given) else None
                else:
                    flow.order.append(value := member)
                    read = [values[x] for x in member.operands if x in values]
                    if member.opcode == "get-tuple-element" and read and read[0].opcode == "tuple":
                        element = read[0].operands[member.element :][:1]
                        read = [values[x] for x in element if x in values]
                    flow.operands[member.name] = read
                    for operand in read:
                        flow.users[operand.name].append(member)
                if value:
                    values[member.name] = value

        fused = {y for x in self.instructions.values() if x.opcode in _OPENED for y in x.callees}
        for computation in self.computations.values():
            if computation.name not in fused:
                visit(computation.instructions, None)
        return flow

    def __repr__(self) -> str:
        return f"<HLO module {self.name}: {len(self.instructions):,} instructions>"


def parse_instruction(text: str, line: int) -> Instruction | None:
    if not (found := _INSTRUCTION.match(text)):
        return None
    root, name, shape, opcode, rest = found.groups()
    arguments, _, attributes = _without_metadata(rest).partition(")")
    operands, callees = tuple(_OPERAND.findall(arguments)), _callees(attributes)
    nodes, result = nodes_of_line(rest), parse_shape(shape)
    # A GPU copies a loop's slices on another stream. They read as a fusion and a view of it.
    if opcode == "fusion-start" and isinstance(result, tuple):
        opcode, result = "fusion", result[1]
    elif opcode == "fusion-done":
        opcode = "bitcast"
    return Instruction(name, opcode, result, operands, callees, nodes, bool(root), line, rest)


@lru_cache(maxsize=256)
def _callees(attributes: str) -> tuple[str, ...]:
    return tuple(x for names in _CALLEES.findall(attributes) for x in _NAME.findall(names))


def _without_metadata(text: str) -> str:
    """Metadata holds the user's names, which could be taken for attributes."""
    return text.partition(", metadata={")[0]


@lru_cache(maxsize=4096)
def parse_shape(text: str) -> Shape:
    open_tuples: list[list[Shape]] = [[]]
    for dtype, dimensions, bracket in _SHAPE_PART.findall(text):
        if bracket == "(":
            open_tuples.append([])
        elif bracket == ")":
            closed = tuple(open_tuples.pop())
            open_tuples[-1].append(closed)
        else:
            sizes = tuple(map(int, re.findall(r"\d+", dimensions)))
            open_tuples[-1].append(ArrayShape(dtype, sizes))
    return open_tuples[0][0]


def nodes_of_line(line: str) -> list[int]:
    """The node ids in an instruction's metadata. Merged instructions have one name each."""
    op_name = _OP_NAME.search(line)
    return [*_nodes_named(op_name[1])] if op_name else []


@lru_cache(maxsize=1024)
def _nodes_named(op_name: str) -> tuple[int, ...]:
    names = op_name.split(";")
    if ":node_" in op_name and (merged := _MERGED_NAMES.search(op_name)):
        names = merged[1].split(":")
    return tuple([int(ids[-1]) for ids in map(_NODE_ID.findall, names) if ids])
