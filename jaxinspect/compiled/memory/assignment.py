"""Reads XLA's buffer assignment: which array is at which address of which allocation.

It is a serialised `BufferAssignmentProto`. The numbers of the fields are those of `hlo.proto`.
"""

from dataclasses import dataclass
from typing import Any, NamedTuple

from ..dumps import Dump
from ..hlo import Module
from ..modules import module_proto_of
from ..protobuf import Message, fields, first
from .lifetimes import Place

_HOST_COLOUR = 5


class Allocation(NamedTuple):
    number: int
    nbytes: int
    is_argument: bool
    is_constant: bool
    is_on_device: bool
    """False for one that is on a thread's stack, or offloaded to the host."""


class Slot(NamedTuple):
    allocation: Allocation
    offset: int
    nbytes: int


@dataclass(frozen=True)
class Assignment:
    allocations: list[Allocation]
    slots: dict[Place, Slot]
    unread: int
    """The buffers whose instruction is not known."""


class Protos(NamedTuple):
    assignment: bytes
    module: bytes


def protos_of(compiled: Any, dump: Dump) -> Protos | None:
    """None if neither the executable nor the dump has a buffer assignment."""
    if assignment := first(dump.assigned, 3):
        return Protos(assignment, first(dump.assigned, 1))
    serialised = getattr(compiled.memory_analysis(), "serialized_buffer_assignment_proto", None)
    return Protos(serialised, module_proto_of(compiled)) if serialised else None


def read_assignment(protos: Protos, module: Module) -> Assignment:
    names, assignment = _instruction_names(protos.module, module), Message(protos.assignment)
    places: dict[int, Place] = {}
    for buffer in assignment.messages(1):
        where = next(buffer.messages(3), Message(b""))
        name = where.text(2) or names.get(where.number(4), "")
        if name in module.instructions or name in module.starts:
            places[buffer.number(1)] = _place_in_text(module, name, where.numbers(3))
    allocations, slots, unread = [], {}, 0
    for given in assignment.messages(3):
        is_on_device = not given.number(3) and given.number(8) != _HOST_COLOUR
        flags = bool(given.number(5)), bool(given.number(12)), is_on_device
        allocations.append(allocation := Allocation(given.number(1), given.number(2), *flags))
        for assigned in given.messages(9):
            if place := places.get(assigned.number(1)):
                slots[place] = Slot(allocation, assigned.number(2), assigned.number(3))
            else:
                unread += is_on_device
    return Assignment(allocations, slots, unread)


def _place_in_text(module: Module, name: str, path: tuple[int, ...]) -> Place:
    """A start gives a tuple, whose second part is the result of the instruction that it runs."""
    if name in module.starts:
        name, path = module.starts[name], (1, *path)
    if name not in module.started_fusions:
        return name, path
    return (name, path[1:]) if path[:1] == (1,) else ("", path)  # The rest holds no array.


def _instruction_names(module_proto: bytes, module: Module) -> dict[int, str]:
    """By id. The members of fusions are most of a module, and have no buffers."""
    fused = {y for x in module.instructions.values() if x.opcode == "fusion" for y in x.callees}
    computations = (x for field, x in fields(module_proto) if field == 3)
    unfused = (x for x in computations if first(x, 1).decode() not in fused)
    instructions = (x for each in unfused for field, x in fields(each) if field == 2)
    return {first(x, 35) or 0: first(x, 1).decode() for x in instructions}
