"""A column and a row make a table by accident.

A table that is meant has one of these marks: the program inserts the column's last axis itself,
both sides are one array, or the table is used as a table. One with none of them, which is only
ever summed up whole, is an accident.
"""

import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from itertools import permutations
from typing import Any

from ..execute.runs import Run
from ..hooks import tags
from ..jaxpr.jaxprs import Equation, open_jaxpr
from ..model import Finding, Location
from ..model.primitives import COPIES, ELEMENTWISE, RESHAPES
from ..model.tensor import squeezed
from ..pysource.sites import Sites
from .check import Check
from .locations import locate, node_at
from .programs import LocatingAnalysis, distinct_runs
from .sentences import joined

Shape = tuple[int, ...]
_LINEAR = frozenset({"mul", "div", "neg", "convert_element_type"})


@dataclass(eq=False)
class _Table:
    """The result of one equation that combines a column with a row."""

    path: tuple[Equation, ...]
    column: Shape
    row: Shape
    shape: Shape
    is_summed: bool = False
    is_meant: bool = False


@dataclass(frozen=True)
class _Layout:
    """What is known of how an array came by its axes."""

    tables: frozenset[tuple[_Table, tuple[int, ...]]] = frozenset()
    """Those that it comes from, each with its axes that are not summed yet, from the end."""
    broadcast: Equation | None = None
    """The equation that made it, if that only stretched another array."""
    reduction: Equation | None = None
    """The equation that made it, if that reduced another array."""
    has_inserted_axis: bool = False
    """Whether the program asked for an axis of size 1, as `x[:, None]` does."""
    elements: object = None
    """The variable whose elements it has, if it only arranges them otherwise."""


class _Tables(LocatingAnalysis[_Layout]):
    bottom = _Layout()

    def __init__(self, sites: Sites) -> None:
        super().__init__(sites)
        self.found: dict[tuple[int, ...], _Table] = {}

    def join(self, facts: Sequence[_Layout]) -> _Layout:
        known = [x for x in facts if x is not self.bottom]
        if all(x == known[0] for x in known):
            return known[0] if known else self.bottom
        tables = frozenset(x for fact in known for x in fact.tables)
        return _Layout(tables, has_inserted_axis=any(x.has_inserted_axis for x in known))

    def apply(self, eqn: Equation, operands: Sequence[_Layout]) -> Sequence[_Layout]:
        if tags.marks_of(eqn.source_info.name_stack).is_backward:
            return [self.bottom] * len(eqn.outvars)
        # Named here, so that an array keeps its identity inside a call.
        pairs = zip(operands, eqn.invars, strict=True)
        return super().apply(
            eqn, [x if x.elements else replace(x, elements=id(y)) for x, y in pairs]
        )

    def transfer(self, eqn: Equation, operands: Sequence[_Layout]) -> Sequence[_Layout]:
        op = eqn.primitive.name
        if op in COPIES:
            return operands
        if op in ELEMENTWISE:
            return [self._combine(eqn, operands)]
        if op == "reduce_sum":
            return [_Layout(_summed(operands[0], eqn.params["axes"], eqn), reduction=eqn)]
        for table, _ in (x for operand in operands for x in operand.tables):
            table.is_meant = True
        if op in RESHAPES:
            return [self._arrange(eqn, operands[0])]
        is_reduction = op.startswith(("reduce_", "argm"))
        return [_Layout(reduction=eqn) if is_reduction else self.bottom] * len(eqn.outvars)

    def _arrange(self, eqn: Equation, operand: _Layout) -> _Layout:
        before, after = _shape(eqn.invars[0]), _shape(eqn.outvars[0])
        is_keepdims = operand.reduction is not None and self._is_one_call(operand.reduction, eqn)
        is_promoted = after[len(after) - len(before) :] == before
        is_inserted = after.count(1) > before.count(1) and not (is_promoted or is_keepdims)
        return _Layout(
            broadcast=eqn if eqn.primitive.name == "broadcast_in_dim" else None,
            has_inserted_axis=is_inserted or operand.has_inserted_axis,
            elements=operand.elements,
        )

    def _combine(self, eqn: Equation, operands: Sequence[_Layout]) -> _Layout:
        shape = _shape(eqn.outvars[0])
        tables = {x for operand in operands for x in operand.tables}
        for table, axes in tables:
            if len(axes) == 1:  # Each row has been summed, and now counts by itself.
                table.is_meant |= eqn.primitive.name not in _LINEAR
            else:
                others = zip(operands, eqn.invars, strict=True)
                table.is_meant |= any(_is_true_table(x, _shape(y), axes) for x, y in others)
        if _has_twin_axes(shape):
            tables.update(self._new_tables(eqn, operands))
        alike = (x for x, y in zip(operands, eqn.invars, strict=True) if _shape(y) == shape)
        return _Layout(frozenset(tables), has_inserted_axis=any(x.has_inserted_axis for x in alike))

    def _new_tables(
        self, eqn: Equation, operands: Sequence[_Layout]
    ) -> Iterator[tuple[_Table, tuple[int, ...]]]:
        given = [self._as_given(*pair, eqn) for pair in zip(operands, eqn.invars, strict=True)]
        depth = sum(map(tags.vmap_depth, self.path))
        for (column, tall, first), (row, flat, second) in permutations(given, 2):
            shape = _shape(eqn.outvars[0])
            # All members of an ensemble share the row, so look at one member.
            if is_shared := tall == first and len(tall) == depth + 2 and {*second[:depth]} == {1}:
                tall, first, second, shape = (x[depth:] for x in (tall, first, second, shape))
                flat = squeezed(flat)
            if len(tall) <= len(flat) or squeezed(tall) != squeezed(flat):
                continue
            pairs = enumerate(zip(first, second, strict=False))
            axes = tuple(n - len(first) for n, (x, y) in pairs if x != y)
            # Under vmap over one side, the column is just the batch.
            is_mapped = len(tall) == 2 and depth > 0 and not is_shared
            is_meant = column.has_inserted_axis or column.elements == row.elements or is_mapped
            if len(axes) == 2 and not is_meant:
                key = tuple(map(id, self.path))
                yield self.found.setdefault(key, _Table(tuple(self.path), tall, flat, shape)), axes

    def _as_given(self, operand: _Layout, atom: Any, eqn: Equation) -> tuple[_Layout, Shape, Shape]:
        """An operand, its shape before JAX broadcast it, and that with the result's rank."""
        if not (operand.broadcast and self._is_one_call(operand.broadcast, eqn)):
            return operand, _shape(atom), _shape(atom)
        before = _shape(operand.broadcast.invars[0])
        sizes = dict(zip(operand.broadcast.params["broadcast_dimensions"], before, strict=True))
        return operand, before, tuple(sizes.get(n, 1) for n in range(len(_shape(atom))))

    def _is_one_call(self, first: Equation, second: Equation) -> bool:
        """Whether one call into JAX made both equations."""
        return self.frames_of([first]).whole[:1] == self.frames_of([second]).whole[:1]


def _shape(atom: Any) -> Shape:
    return tuple(getattr(atom.aval, "shape", ()))


def _has_twin_axes(shape: Shape) -> bool:
    return len(set(squeezed(shape))) < len(squeezed(shape))


def _is_true_table(operand: _Layout, shape: Shape, axes: Sequence[int]) -> bool:
    """Whether an operand varies along both axes for reasons of its own."""
    is_full = len(shape) >= -min(axes) and all(shape[axis] != 1 for axis in axes)
    return is_full and not (operand.tables or operand.broadcast)


def _summed(
    operand: _Layout, summed: Sequence[int], eqn: Equation
) -> frozenset[tuple[_Table, tuple[int, ...]]]:
    gone = [axis - len(_shape(eqn.invars[0])) for axis in summed]
    left = {
        (table, tuple(x + sum(y > x for y in gone) for x in axes if x not in gone))
        for table, axes in operand.tables
    }
    for table, axes in left:
        table.is_summed |= not axes
    return frozenset(x for x in left if x[1])


def _may_make_table(primitive: Any, shapes: Sequence[Shape]) -> bool:
    if primitive.name == "select_n":  # `where` has stretched its operands already.
        return _has_twin_axes(shapes[0])
    if primitive.name not in ELEMENTWISE or len(shapes) < 2:
        return False
    first, second = shapes[:2]
    short, long = sorted(map(squeezed, (first, second)), key=len)
    is_batch_of_columns = (1,) in (first[-1:], second[-1:]) and long[-1:] == short
    return first != second and short != () and (short == long or is_batch_of_columns)


class Broadcasts(Check):
    kind = "broadcast"

    def findings(self) -> Iterator[Finding]:
        seen = set()
        for run in distinct_runs(self.runs, _may_make_table):
            analysis = _Tables(self.sites)
            analysis.run(run.jaxpr, [analysis.bottom] * len(open_jaxpr(run.jaxpr).invars))
            for table in analysis.found.values():
                at = analysis.frames_of(table.path).location or run.location
                if table.is_summed and not table.is_meant and at not in seen:
                    seen.add(at)
                    yield self._finding(table, run, at)

    def _finding(self, table: _Table, run: Run, at: Location | None) -> Finding:
        shape, count = table.shape, math.prod(table.row)
        message = joined(
            f"A column of shape {table.column} meets a row of shape {table.row} here, and "
            f"broadcasting makes a table of shape {shape}.",
            "So each element is combined with every other, not with its own partner, and the sum "
            f"that follows has {math.prod(shape):,} terms in place of {count:,}.",
        )
        remedy = (
            f"Give both one shape: `.reshape({table.row})` or `.squeeze()` on the column. If all "
            "pairs are meant, say so with `x[:, None]` in this function."
        )
        title = f"Shapes {table.column} and {table.row} broadcast to {shape}"
        finding = Finding(self.kind, "warning", at, title, message, remedy, "forward", run.trace)
        finding.cause = "column-and-row"
        finding.node = node_at(run.trace, at, table.path[-1].primitive.name)
        if run.trace and run.trace.graph and finding.node is not None:
            locate(finding, run.trace.graph.nodes[finding.node])
        return finding
