"""Where each buffer of an executable is, and for which part of the schedule it holds that place."""

import re
from bisect import bisect_left, bisect_right
from collections import Counter, defaultdict
from dataclasses import dataclass
from enum import Enum, auto

from ..hlo import Module
from .assignment import Assignment, Protos, Slot, read_assignment
from .lifetimes import Buffer, Lifetimes, buffers_in, parameter_number

_ALIASED_PARAMETER = re.compile(r"\}: \((\d+), \{")
_NEVER_IN_PLACE = ("dot", "convolution", "custom-call", "copy", "transpose", "all-", "collective")


class Space(Enum):
    ARGUMENT = auto()
    CONSTANT = auto()
    RESULT = auto()
    """A result, whose memory is set aside from the start."""
    BORROWED = auto()
    """A temporary in the memory of a result that is not written yet."""
    HEAP = auto()


@dataclass(frozen=True, slots=True)
class Placed:
    buffer: Buffer
    space: Space
    nbytes: int
    host: Buffer | None = None
    """The result whose memory it borrows."""
    slot: Slot | None = None


@dataclass(frozen=True)
class Layout:
    lifetimes: Lifetimes
    placed: list[Placed]
    total_bytes: int | None
    """All that XLA sets aside for one call on one device, if it says."""
    is_estimate: bool
    unread: int
    """Buffers of the assignment whose instruction is not in the HLO as it was read."""


def layout_of(protos: Protos | None, module: Module) -> Layout:
    if protos:
        return _assigned_layout(module, read_assignment(protos, module))
    return estimated_layout(module)


def _assigned_layout(module: Module, assignment: Assignment) -> Layout:
    lifetimes = Lifetimes(module, assignment.slots)
    by_slot = defaultdict(list)
    for buffer in lifetimes.buffers:
        slot = assignment.slots[buffer.place]
        by_slot[slot.allocation.number, slot.offset].append(buffer)
    for sharing in by_slot.values():
        _take_turns(sharing)

    results = set(buffers_in(lifetimes.results))
    hosts = {assignment.slots[x.place].allocation.number: x for x in results}
    placed, counted = [], set()
    for buffer in lifetimes.buffers:
        allocation, _, nbytes = slot = assignment.slots[buffer.place]
        if not allocation.is_on_device:
            continue
        if allocation.is_argument or allocation.is_constant:
            if allocation.number not in counted:  # Later ones are written over a donated argument.
                space = Space.ARGUMENT if allocation.is_argument else Space.CONSTANT
                placed.append(Placed(buffer, space, allocation.nbytes))
                counted.add(allocation.number)
        elif buffer in results:
            placed.append(Placed(buffer, Space.RESULT, allocation.nbytes))
        else:
            host = hosts.get(allocation.number)
            space = Space.BORROWED if host else Space.HEAP
            placed.append(Placed(buffer, space, nbytes, host, slot))
    total = sum(x.nbytes for x in assignment.allocations if x.is_on_device)
    return Layout(lifetimes, placed, total, False, assignment.unread)


def vacancies(layout: Layout, moment: int) -> Counter[Placed]:
    """The bytes of the heap that are empty at a moment, by the buffer that is there nearest to it.

    XLA sets the whole heap aside for the whole call, so these count towards the peak too.
    """
    heap = [(x, x.slot) for x in layout.placed if x.space is Space.HEAP and x.slot]
    heap.sort(key=lambda x: max(x[0].buffer.start - moment, moment - x[0].buffer.end, 0))
    edges = {slot.allocation.number: [0, slot.allocation.nbytes] for _, slot in heap}
    found = Counter[Placed]()
    for placed, (allocation, start, nbytes) in heap:
        free, end = edges[allocation.number], start + nbytes  # Each free range's start and end.
        first, last = bisect_left(free, start), bisect_right(free, end)
        covered = [start] * (first % 2) + free[first:last] + [end] * (last % 2)
        free[first:last] = [start] * (first % 2) + [end] * (last % 2)
        if not placed.buffer.start <= moment <= placed.buffer.end:
            found[placed] = sum(covered[1::2]) - sum(covered[::2])
    return +found


def _take_turns(sharing: list[Buffer]) -> None:
    """Of buffers at one address, make one of those that overlap, and part those that touch."""
    earlier = None
    for buffer in sharing:
        if earlier and buffer.start < earlier.end:
            earlier.absorb(buffer)
            continue
        if earlier and buffer.start == earlier.end:  # It is computed in place.
            earlier.end -= 1
        earlier = buffer


def estimated_layout(module: Module) -> Layout:
    """What an assignment could be: no gaps, and each operation in place where it can be."""
    lifetimes = Lifetimes(module, None)
    results, buffers = set(buffers_in(lifetimes.results)), lifetimes.buffers
    parameters = {x.name for x in module.entry.instructions if x.opcode == "parameter"}
    header = module.text.partition("\n")[0]
    donated = set(map(int, _ALIASED_PARAMETER.findall(header)))
    reusable: dict[tuple[int, int], list[Buffer]] = defaultdict(list)
    taken: dict[int, int] = defaultdict(int)
    placed = []
    for buffer in buffers:
        first, nbytes = module.instructions[buffer.place[0]], buffer.shape.nbytes
        if first.name in parameters:
            placed.append(Placed(buffer, Space.ARGUMENT, nbytes))
            taken[nbytes] += parameter_number(first) in donated
        elif first.opcode == "constant":
            placed.append(Placed(buffer, Space.CONSTANT, nbytes))
        elif buffer in results and taken[nbytes]:
            taken[nbytes] -= 1
        else:
            dying = reusable[buffer.start, nbytes]
            if dying and not first.opcode.startswith(_NEVER_IN_PLACE):
                dying.pop().end -= 1
            if buffer not in results:
                reusable[buffer.end, nbytes].append(buffer)
            placed.append(Placed(buffer, Space.RESULT if buffer in results else Space.HEAP, nbytes))
    return Layout(lifetimes, placed, None, True, 0)
