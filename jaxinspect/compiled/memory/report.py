"""From XLA's buffers to the user's lines: the `Memory` of a compiled program."""

import os
import re
from collections import Counter, defaultdict
from dataclasses import dataclass
from functools import cached_property, partial
from typing import Any

import numpy as np

from ...model import Tensor
from ...model.memory import ROLES, Memory, MemoryRow, Role, common_path
from ...model.primitives import TRANSPARENT
from ...render import units
from ..arithmetic import flops_of
from ..hlo import ArrayShape, Instruction
from ..overlap import side_by_side
from ..programs import CompiledProgram, Origin, xla_totals
from .assignment import protos_of
from .layout import Layout, Placed, Space, layout_of, vacancies
from .lifetimes import Buffer, buffers_in, is_workspace, parameter_number, result_in_body

_REST = "padding and XLA's own buffers"
_POINTS = 400
_FURTHEST = 12
_MOST_STEPS = 48
_MOVES = {"bitcast", "reshape", "copy", "transpose", "broadcast", "convert", "select"}
_DTYPES = {"f": "float", "bf": "bfloat", "s": "int", "u": "uint", "c": "complex"}
_FIXED = (Space.ARGUMENT, Space.CONSTANT, Space.RESULT)


@dataclass(frozen=True, slots=True)
class PeakArray:
    """An array that is alive at the peak."""

    nbytes: int
    role: Role
    type: Tensor
    origin: Origin
    name: str = ""
    """The path of an argument, or of a result that no line makes."""
    is_vacant: bool = False
    """True for room that is kept for an array of another moment."""


class Peak:
    """The moment at which a program's buffers hold the most, and what they hold then."""

    def __init__(self, program: CompiledProgram) -> None:
        self._program = program
        self._phases: dict[str, bool] = {}
        read_protos = partial(protos_of, program.compiled, program.dump)
        module, protos = side_by_side(lambda: program.hlo, read_protos)
        self.layout = layout = layout_of(protos, module)
        self._origins = {x.buffer: self._origin_of(x) for x in layout.placed}
        roles = [*map(self._role_of, layout.placed)]
        self.curves = _curves(layout, roles)
        totals = self.curves.sum(0)
        ties = np.flatnonzero(totals == totals.max())
        self.moment = int(ties[self.curves[ROLES.index("results"), ties].argmin()])
        self.nbytes = peak_bytes_of(program.compiled, layout)
        self.arrays = self._alive(roles)

    def _alive(self, roles: list[Role]) -> list[PeakArray]:
        pairs = zip(self.layout.placed, roles, strict=True)
        alive = [(x, role) for x, role in pairs if _is_alive(x, self.moment)]
        lent: Counter[Buffer | None] = Counter()
        for placed, _ in alive:
            lent[placed.host] += placed.nbytes
        found = []
        for placed, role in alive:
            buffer = placed.buffer
            if (nbytes := placed.nbytes - lent[buffer]) > 0:
                name = self._argument_name(buffer) if role == "arguments" else ""
                origin = Origin() if name else self._origins[buffer]
                if role == "results" and origin.node is None:  # The copy of an argument.
                    name = self._result_names.get(buffer, "")
                name = name or ("a library's workspace" if is_workspace(buffer) else "")
                found.append(PeakArray(nbytes, role, _tensor_of(buffer.shape), origin, name))
        for placed, nbytes in vacancies(self.layout, self.moment).items():
            tensor, origin = _tensor_of(placed.buffer.shape), self._origins[placed.buffer]
            found.append(PeakArray(nbytes, "temporary", tensor, origin, is_vacant=True))
        return sorted(found, key=lambda x: -x.nbytes)

    @cached_property
    def _result_names(self) -> dict[Buffer, str]:
        held = self.layout.lifetimes.results
        parts = ([*buffers_in(x)] for x in (held if isinstance(held, tuple) else (held,)))
        arrays = (x for x in parts if not any(y.shape.dtype == "token" for y in x))
        pairs = zip(arrays, self._program.output_names, strict=False)
        return {buffer: name for buffers, name in pairs for buffer in buffers}

    def _argument_name(self, buffer: Buffer) -> str:
        number = self._input_of(buffer)
        return "" if number is None else self._program.input_names[number]

    def _input_of(self, buffer: Buffer) -> int | None:
        name, path = buffer.place
        parameter = self._program.hlo.instructions[name]
        if parameter.opcode != "parameter":
            return None
        return path[0] if path else self._program.input_of(parameter_number(parameter))

    def _role_of(self, placed: Placed) -> Role:
        buffer = placed.buffer
        if placed.space is Space.ARGUMENT:
            return "constants" if self._input_of(buffer) is None else "arguments"
        if placed.space in _FIXED:
            return "results" if placed.space is Space.RESULT else "constants"
        is_forward = self._origins[buffer].phase != "backward"
        is_saved = is_forward and any(map(self._is_backward, buffer.readers))
        return "saved" if is_saved else "temporary"

    def _is_backward(self, instruction: Instruction) -> bool:
        if instruction.name not in self._phases:
            self._phases[instruction.name] = (
                self._program.origin_of(instruction).phase == "backward"
            )
        return self._phases[instruction.name]

    def _origin_of(self, placed: Placed) -> Origin:
        """The line that makes an array's values or, where XLA made it up, one that reads it."""
        buffer, origin_of = placed.buffer, self._program.origin_of
        if placed.space is Space.ARGUMENT and self._input_of(buffer) is not None:
            return Origin()
        origin = self._maker_of(buffer.writer, buffer.place[1])
        others = (origin_of(x) for x in buffer.readers[:_FURTHEST])
        return origin if origin.location else next((x for x in others if x.location), origin)

    def _maker_of(self, writer: Instruction, path: tuple[int, ...]) -> Origin:
        """What a loop stacks goes by the line in its body that makes it."""
        program, instructions = self._program, self._program.hlo.instructions
        fallback, current, fusions = program.origin_of(writer), writer, list[Instruction]()
        is_stacked = False
        for _ in range(_MOST_STEPS):
            opcode, operands = current.opcode, current.operands
            if opcode == "fusion" and (members := program.hlo.inside(current)):
                fusions.append(current)
                current = members[-1]
                continue
            if opcode == "parameter" and fusions:
                following = fusions.pop().operands[parameter_number(current)]
            elif opcode == "tuple" and path and path[0] < len(operands):
                following, path = operands[path[0]], path[1:]
                fallback = program.origin_of(instructions.get(following, writer))
            elif opcode == "dynamic-update-slice" and self._is_of_loop(current):
                following, is_stacked = operands[1], True
            elif is_stacked and opcode in _MOVES and self._is_of_loop(current):
                following = operands[opcode == "select"]
            elif is_stacked and (inner := result_in_body(program.hlo, current)):
                following, fallback = inner, program.origin_of(instructions[operands[0]])
            else:
                is_carry = opcode in ("get-tuple-element", "parameter")
                own = program.origin_of(current)
                return own if is_stacked and own.location and not is_carry else fallback
            current = instructions.get(following, current)
        return fallback

    def _is_of_loop(self, instruction: Instruction) -> bool:
        """Whether it was made for a loop or a call itself, and not for an equation inside."""
        node = self._program.origin_of(instruction).node
        return node is None or self._program.graph.nodes[node].op in TRANSPARENT


def peak_of(program: CompiledProgram) -> Peak:
    if Peak not in program.reports:
        program.reports[Peak] = Peak(program)
    peak: Peak = program.reports[Peak]
    return peak


def peak_bytes_of(compiled: Any, layout: Layout) -> int:
    if layout.total_bytes is not None:
        return layout.total_bytes
    alive = int(_curves(layout, ["temporary"] * len(layout.placed)).sum(0).max())
    constants = sum(x.nbytes for x in layout.placed if x.space is Space.CONSTANT)
    return max(alive, (xla_totals(compiled) or 0) + constants)


def _is_alive(placed: Placed, moment: int) -> bool:
    return placed.space in _FIXED or placed.buffer.start <= moment <= placed.buffer.end


def _curves(layout: Layout, roles: list[Role]) -> np.ndarray[Any, Any]:
    """The bytes of each role at each instruction of the schedule."""
    changes = np.zeros((len(ROLES), len(layout.lifetimes.order) + 2), np.int64)
    for placed, role in zip(layout.placed, roles, strict=True):
        row, buffer = ROLES.index(role), placed.buffer
        if placed.space in _FIXED:
            changes[row, 0] += placed.nbytes
            continue
        for each, sign in [(row, 1), (ROLES.index("results"), -1)][: 2 if placed.host else 1]:
            changes[each, buffer.start] += sign * placed.nbytes
            changes[each, buffer.end + 1] -= sign * placed.nbytes
    return changes.cumsum(1)[:, : max(len(layout.lifetimes.order), 1)]


def _tensor_of(shape: ArrayShape) -> Tensor:
    name = re.sub(r"^[a-z]+(?=\d)", lambda kind: _DTYPES.get(kind[0], kind[0]), shape.dtype)
    return Tensor(shape.dimensions, "bool" if name == "pred" else name, shape.nbytes)


def report_of(program: CompiledProgram) -> Memory:
    """It has no `advise` yet."""
    peak, device = peak_of(program), program.devices[0]
    rows = _rows(peak.arrays)
    if gaps := peak.nbytes - sum(x.nbytes for x in rows):
        rows.append(MemoryRow(_REST, gaps, "temporary"))
    by_role, by_module, by_node = Counter[str](), Counter[str](), Counter[int]()
    for row in rows:
        by_role[row.role] += row.nbytes
    for array in (x for x in peak.arrays if x.origin.node is not None):
        by_node[array.origin.node or 0] += array.nbytes
        by_module[array.origin.module] += array.nbytes
    points, order = _points(peak), peak.layout.lifetimes.order
    unread = peak.layout.unread + program.hlo.unread
    return Memory(
        program.name,
        device.platform,
        len(program.devices),
        peak.nbytes,
        {role: by_role[role] for role in ROLES},
        sorted(rows, key=lambda x: -x.nbytes),
        {path: nbytes for path, nbytes in by_module.most_common() if path},
        dict(by_node),
        {role: curve[points].tolist() for role, curve in zip(ROLES, peak.curves, strict=True)},
        points.index(peak.moment),
        program.origin_of(order[peak.moment]).location if order else None,
        limit_of(device),
        flops_of(program.compiled, program.hlo),
        peak.layout.is_estimate,
        unread,
        _notes(program, peak, unread),
        trace=program.trace,
    )


def _rows(arrays: list[PeakArray]) -> list[MemoryRow]:
    groups = defaultdict(list)
    for array in arrays:
        groups[array.name, array.role, array.origin.location, array.is_vacant].append(array)
    rows = []
    for (name, role, location, is_vacant), alike in groups.items():
        largest = max(alike, key=lambda x: x.type.nbytes)
        title = name or (f"room kept for {largest.type}" if is_vacant else str(largest.type))
        row = partial(MemoryRow, title, sum(x.nbytes for x in alike), role)
        module = common_path([*{x.origin.module for x in alike if x.type == largest.type}])
        rows.append(row(location, len(alike), largest.type, module, largest.origin.node))
    return rows


def _points(peak: Peak) -> list[int]:
    """The fullest instruction of each stretch of the schedule."""
    totals = peak.curves.sum(0)
    stretches = np.array_split(np.arange(len(totals)), min(len(totals), _POINTS))
    return [peak.moment if peak.moment in x else int(x[totals[x].argmax()]) for x in stretches]


def limit_of(device: Any) -> int | None:
    """For a CPU, the memory of the host."""
    if device.platform == "cpu" and hasattr(os, "sysconf"):
        return os.sysconf("SC_PAGE_SIZE") * os.sysconf("SC_PHYS_PAGES")
    return (device.memory_stats() or {}).get("bytes_limit")


def _notes(program: CompiledProgram, peak: Peak, unread: int) -> list[str]:
    notes = [*program.notes]
    if peak.layout.is_estimate:
        notes.append(
            "An estimate: this back end gives no buffer assignment, so each array is taken to live "
            "from its instruction to its last reader."
        )
    if unread:
        notes.append(
            f"{units.count(unread, 'part')} of the HLO could not be read. Their bytes are "
            + ("missing from this estimate." if peak.layout.is_estimate else "counted as padding.")
        )
    is_narrow = any(x.type.dtype in ("bfloat16", "float16") for x in peak.arrays)
    if is_narrow and program.devices[0].platform == "cpu":
        notes.append("The CPU widens 16-bit floats to compute on them. An accelerator needs less.")
    return notes
