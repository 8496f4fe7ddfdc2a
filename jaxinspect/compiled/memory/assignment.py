"""Reads XLA's buffer assignment: which array is at which address of which allocation.

JAX gives it as a serialised `BufferAssignmentProto`, and ships no class to read that. The numbers
of the fields are those of XLA's `hlo.proto`.
"""

from collections import defaultdict
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any, NamedTuple

from ..hlo import Module
from .lifetimes import Place

_HOST_COLOUR = 5
_BYTES, _FIXED_WIDTHS = 2, {1: 8, 5: 4}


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


def protos_of(compiled: Any) -> Protos | None:
    """None for a back end that gives no buffer assignment."""
    serialised = getattr(compiled.memory_analysis(), "serialized_buffer_assignment_proto", None)
    if not serialised:
        return None
    [own, *_] = compiled.runtime_executable().hlo_modules()
    return Protos(serialised, own.as_serialized_hlo_module_proto())


def read_assignment(protos: Protos, module: Module) -> Assignment:
    names, assignment = _instruction_names(protos.module, module), _Message(protos.assignment)
    places: dict[int, Place | None] = {}
    for buffer in assignment.messages(1):
        where = next(buffer.messages(3), _Message(b""))
        name = where.text(2) or names.get(where.number(4), "")
        places[buffer.number(1)] = (name, where.numbers(3)) if name in module.instructions else None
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


def _instruction_names(module_proto: bytes, module: Module) -> dict[int, str]:
    """By id. The members of fusions are most of a module, and have no buffers."""
    fused = {y for x in module.instructions.values() if x.opcode == "fusion" for y in x.callees}
    computations = (x for field, x in _fields(module_proto) if field == 3)
    unfused = (x for x in computations if _first(x, 1).decode() not in fused)
    instructions = (x for each in unfused for field, x in _fields(each) if field == 2)
    return {_first(x, 35) or 0: _first(x, 1).decode() for x in instructions}


class _Message:
    """The fields of one protocol buffer, by number."""

    def __init__(self, data: bytes) -> None:
        self._fields: dict[int, list[Any]] = defaultdict(list)
        for field, value in _fields(data):
            self._fields[field].append(value)

    def number(self, field: int) -> int:
        return int(self._fields[field][-1]) if field in self._fields else 0

    def numbers(self, field: int) -> tuple[int, ...]:
        return tuple(y for x in self._fields.get(field, ()) for y in _unpacked(x))

    def text(self, field: int) -> str:
        return str(self._fields[field][-1], "utf-8") if field in self._fields else ""

    def messages(self, field: int) -> Iterator["_Message"]:
        return map(_Message, self._fields.get(field, ()))


def _fields(data: bytes) -> Iterator[tuple[int, Any]]:
    """Each field's number, with its integer or its bytes. Those of a fixed width are skipped."""
    position, end = 0, len(data)
    while position < end:
        key, position = _varint(data, position)
        if key & 7 in _FIXED_WIDTHS:
            position += _FIXED_WIDTHS[key & 7]
            continue
        number, position = _varint(data, position)
        if key & 7 == _BYTES:
            yield key >> 3, data[position : position + number]
            position += number
        else:
            yield key >> 3, number


def _first(data: bytes, field: int) -> Any:
    """One field's value, without reading what follows it."""
    return next((value for number, value in _fields(data) if number == field), None)


def _varint(data: bytes, position: int) -> tuple[int, int]:
    number, shift = data[position], 7
    if number < 128:
        return number, position + 1
    number -= 128
    while (byte := data[position := position + 1]) >= 128:
        number, shift = number | (byte - 128) << shift, shift + 7
    return number | byte << shift, position + 1


def _unpacked(packed: int | bytes) -> Iterator[int]:
    if isinstance(packed, int):
        yield packed
        return
    position = 0
    while position < len(packed):
        number, position = _varint(packed, position)
        yield number
