"""When each buffer of a scheduled HLO module is written, and when it is last read.

Loops, branches and calls are laid out once in one sequence, as XLA does to assign buffers.
"""

import re
from collections.abc import Container, Iterator
from dataclasses import dataclass, field

from ..hlo import ArrayShape, Computation, Instruction, Module, Shape

Place = tuple[str, tuple[int, ...]]
"""An instruction's name, and the path to one array in its result."""

_VIEWS = {"bitcast", "opt-barrier", "add-dependency", "domain", "get-tuple-element", "tuple"}
_BODY = re.compile(r"\bbody=%?([\w.-]+)")
_CONDITION = re.compile(r"\bcondition=%?([\w.-]+)")


@dataclass(eq=False, slots=True)
class Buffer:
    place: Place
    shape: ArrayShape
    writer: Instruction
    """What gives it its contents. For the carry of a loop, that is in the loop's body."""
    start: int
    end: int
    readers: list[Instruction] = field(default_factory=list)
    merged_into: "Buffer | None" = None

    @property
    def own(self) -> "Buffer":
        """The buffer that this one has become part of."""
        buffer = self
        while buffer.merged_into:
            buffer = buffer.merged_into
        return buffer

    def absorb(self, later: "Buffer") -> None:
        """Take in a buffer that is written in the same memory."""
        self.start, self.end = min(self.start, later.start), max(self.end, later.end)
        self.writer, later.merged_into = later.writer, self
        self.readers += later.readers


Held = list[Buffer] | tuple["Held", ...]
"""The buffers behind an instruction's result, in the shape of that result."""


def buffers_in(held: Held) -> Iterator[Buffer]:
    if isinstance(held, tuple):
        for part in held:
            yield from buffers_in(part)
    else:
        yield from (x.own for x in held)


class Lifetimes:
    """`assigned` has the places that XLA gave a buffer of their own, where that is known."""

    def __init__(self, module: Module, assigned: Container[Place] | None) -> None:
        self._module, self._assigned = module, assigned
        self.order: list[Instruction] = []
        self._buffers: list[Buffer] = []
        self.results = self._visit(module.entry, None)
        for buffer in buffers_in(self.results):
            buffer.end = len(self.order) - 1

    @property
    def buffers(self) -> list[Buffer]:
        return [x for x in self._buffers if x.merged_into is None]

    def _visit(self, computation: Computation, given: list[Held] | None) -> Held:
        held: dict[str, Held] = {}
        for instruction in computation.instructions:
            operands = [held.get(name, []) for name in instruction.operands]
            if instruction.opcode == "parameter" and given is not None:
                number = parameter_number(instruction)
                held[instruction.name] = given[number] if number < len(given) else []
            elif instruction.opcode in _VIEWS:
                held[instruction.name] = _view(instruction, operands)
            else:
                held[instruction.name] = self._run(instruction, operands)
        return held[computation.root.name] if computation.instructions else ()

    def _run(self, instruction: Instruction, operands: list[Held]) -> Held:
        computations = self._module.computations
        bodies = [computations[x] for x in instruction.callees if x in computations]
        if instruction.opcode == "call" and bodies:
            return self._visit(bodies[0], operands)
        if instruction.opcode == "while" and len(bodies) == 2:
            test = _CONDITION.search(instruction.text)
            bodies.sort(key=lambda x: not (test and x.name == test[1]))
            self._visit(bodies[0], operands)
            carry = _carried(operands[0], self._visit(bodies[1], operands))
            self._advance(instruction, carry)
            return carry
        if instruction.opcode == "conditional" and bodies and len(bodies) == len(operands) - 1:
            self._advance(instruction, operands[0])
            for body, operand in zip(bodies, operands[1:], strict=True):
                result = self._visit(body, [operand])
                self._advance(instruction, result)
            return result
        self._advance(instruction, tuple(operands))
        for buffer in buffers_in(tuple(operands)):
            buffer.readers.append(instruction)
        return self._define(instruction, instruction.shape, (), operands)

    def _advance(self, instruction: Instruction, read: Held) -> None:
        for buffer in buffers_in(read):
            buffer.end = len(self.order)
        self.order.append(instruction)

    def _define(
        self, writer: Instruction, shape: Shape, path: tuple[int, ...], operands: list[Held]
    ) -> Held:
        if not isinstance(shape, ArrayShape):
            return tuple(self._define(writer, x, (*path, n), operands) for n, x in enumerate(shape))
        place, now = (writer.name, path), len(self.order) - 1
        if _is_passed_on(writer, path) if self._assigned is None else place not in self._assigned:
            passed = [*dict.fromkeys(buffers_in(tuple(operands)))]
            return [x for x in passed if x.shape == shape][-1:] or passed
        self._buffers.append(Buffer(place, shape, writer, now, now))
        return [self._buffers[-1]]


def is_workspace(buffer: Buffer) -> bool:
    """A call of cuBLAS or cuDNN gives its scratch space as a last result of bytes, never read."""
    results, shape = buffer.writer.shape, buffer.shape
    is_last = isinstance(results, tuple) and buffer.place[1] == (len(results) - 1,)
    is_bytes = shape.dtype in ("s8", "u8") and len(shape.dimensions) == 1
    is_unused = buffer.start == buffer.end and not buffer.readers
    return buffer.writer.opcode == "custom-call" and is_last and is_bytes and is_unused


def parameter_number(parameter: Instruction) -> int:
    return int(parameter.text.partition(")")[0])


def result_in_body(module: Module, element: Instruction) -> str | None:
    """For one of a loop's results, the name of the instruction that gives it in the loop's body."""
    is_element = element.opcode == "get-tuple-element"
    loop = module.instructions.get(element.operands[0]) if is_element else None
    body = _BODY.search(loop.text) if loop and loop.opcode == "while" else None
    if not (body and body[1] in module.computations):
        return None
    root = module.computations[body[1]].root
    return root.operands[element.element] if root.opcode == "tuple" else None


def _view(instruction: Instruction, operands: list[Held]) -> Held:
    if instruction.opcode == "tuple":
        return tuple(operands)
    whole, is_element = operands[0] if operands else [], instruction.opcode == "get-tuple-element"
    return whole[instruction.element] if is_element and isinstance(whole, tuple) else whole


def _is_passed_on(instruction: Instruction, path: tuple[int, ...]) -> bool:
    """An asynchronous operation hands its operands and its result from its start to its end."""
    is_operand = instruction.holds_operands and path[:1] == (0,)
    return is_operand or instruction.opcode.endswith(("-done", "-update"))


def _carried(before: Held, after: Held) -> Held:
    """A loop's carry. One that a step updates in place is one buffer from start to end."""
    if isinstance(before, tuple) and isinstance(after, tuple):
        return tuple(map(_carried, before, after))
    for old, new in zip(buffers_in(before), buffers_in(after), strict=False):
        if old is not new and old.start <= new.start <= old.end:
            old.absorb(new)
    return after
