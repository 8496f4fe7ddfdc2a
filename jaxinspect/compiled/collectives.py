"""The report on a compiled program's layouts and collectives."""

import re
from collections.abc import Iterator
from dataclasses import dataclass

from ..model.collectives import Collective, ShardingReport, Transfer
from ..render import units
from ..runtime.devices import label_of
from .collective_ops import CollectiveOp, collective_ops, unread_collectives
from .hlo import Instruction, arrays_in, parse_shape
from .layouts import layouts_of
from .meshes import Geometry
from .programs import CompiledProgram
from .transfers import WRITTEN, Movement, Movements

_LAST_NAME = re.compile(r'op_name="[^"]*?([\w]+)"')
_UNREAD = re.compile(r"\s*(?:ROOT )?%?(\S*) = (.*?)(?: [^ (]+\(|$)")


@dataclass(frozen=True)
class Traffic:
    report: ShardingReport
    movements: list[tuple[Collective, Movement]]
    """Each transfer, with its value and node in the graph."""


def sharding_report(program: CompiledProgram) -> ShardingReport:
    return traffic_of(program).report


def traffic_of(program: CompiledProgram) -> Traffic:
    if Traffic not in program.reports:
        made = program.reports[Traffic] = _traffic(program)
        program.reports[ShardingReport] = made.report
        if program.log:
            program.log.section(ShardingReport).append(made.report)
    traffic: Traffic = program.reports[Traffic]
    return traffic


def _traffic(program: CompiledProgram) -> Traffic:
    layouts = layouts_of(program)
    ops = collective_ops(program.hlo, lambda loop: _scan_length(program, loop))
    movements = Movements(program, layouts) if ops else None
    rows, pairs = [], []
    for op in ops:
        assert movements
        axes = _axes_of(op, layouts.geometry)
        moved = sorted(movements.of(op, axes), key=lambda x: -x.transfer.nbytes)
        nbytes, name = sum(x.nbytes for x in op.results), op.instruction.name
        counts = op.count, op.is_count_exact
        transfers = tuple(x.transfer for x in moved)
        row = Collective(op.kind, axes, nbytes, *counts, _is_written(op, moved), name, transfers)
        rows.append(row)
        pairs += [(row, x) for x in moved]
    rows += map(_unread, unread_collectives(program.hlo))
    rows.sort(key=lambda x: -x.total_bytes)
    report = ShardingReport(
        program.name,
        layouts.devices[0].platform,
        layouts.geometry.meshes[0] if len(layouts.devices) > 1 else {},
        tuple(map(label_of, layouts.devices)),
        layouts.arguments,
        layouts.results,
        rows,
        [*program.notes, *_notes(program, rows)],
        program.trace,
    )
    return Traffic(report, pairs)


def _scan_length(program: CompiledProgram, loop: Instruction) -> int | None:
    number = program.origin_of(loop).node
    node = None if number is None else program.graph.nodes[number]
    found = re.search(r"\blength=(\d+)", node.params) if node and node.op == "scan" else None
    is_unrolled = node and re.search(r"\bunroll=(?!1\b)", node.params)
    return int(found[1]) if found and not is_unrolled else None


def _axes_of(op: CollectiveOp, geometry: Geometry) -> tuple[str, ...]:
    """Empty if its groups cannot be read."""
    try:
        groups = op.instruction.replica_groups
        return () if groups is None else geometry.axes_of(groups, op.kind == "collective-permute")
    except (ValueError, KeyError):
        return ()


def _is_written(op: CollectiveOp, moved: list[Movement]) -> bool:
    if node := moved[0].node:
        return bool(WRITTEN.fullmatch(node.op))
    found = _LAST_NAME.search(op.instruction.text)
    return bool(found and WRITTEN.fullmatch(found[1]))


def _unread(line: str) -> Collective:
    found = _UNREAD.match(line)
    try:
        nbytes = sum(x.nbytes for x in arrays_in(parse_shape(found[2]))) if found else 0
    except IndexError:
        nbytes = 0
    transfer = Transfer("", nbytes, None, None, "forward", (), ())
    return Collective("unread", (), nbytes, 1, False, False, found[1] if found else "", (transfer,))


def _notes(program: CompiledProgram, rows: list[Collective]) -> Iterator[str]:
    if unread := sum(x.kind == "unread" for x in rows):
        lines = units.count(unread, "instruction")
        yield f"{lines} could not be read. Each is counted once, by the bytes of its type."
    if any(not x.is_count_exact and x.kind != "unread" for x in rows):
        yield "A count with ? takes a branch, or a loop of unknown length, to run once."
    if any(not x.is_written for x in rows) and not (
        program.has_nodes and program.dump.unpartitioned
    ):
        yield "The layouts of intermediate arrays are not known, so one device's shapes are shown."
