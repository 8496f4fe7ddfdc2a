"""Where a debugger stands, as its user sees it."""

from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np

from ..model import Location, Node, Value
from ..model.graph import Phase
from ..model.primitives import LOOPS
from ..model.text import for_stdout, printable
from ..render import units
from ..runtime.arrays import numbers_of
from .frames import UnavailableError
from .places import Place, Replay
from .summaries import summarise

_MOST_ROWS = 4
_MOST_SHARDS = 8


class ValueRow(NamedTuple):
    role: str
    name: str
    node: int | None
    type: str
    text: str


class Stop:
    """A line or an equation that is next to run. It prints with what that reads and gives."""

    def __init__(self, replay: Replay, place: Place) -> None:
        self._replay, self._place, self._outline = replay, place, replay.outline
        self.node: Node | None = place.node
        """The first equation in view. None once the run has ended."""
        self.reason = place.reason
        """The breakpoint that it stopped at, if any."""

    @property
    def finished(self) -> bool:
        return self.node is None

    @property
    def location(self) -> Location | None:
        if self.node is None:
            return None
        if at := self._place.library_line:
            for line in self.node.library_lines:
                if (line.file, line.line) == (at.file, at.line):
                    return line
        return self._outline.levels[self.node][self._place.depth].line

    @property
    def phase(self) -> Phase | None:
        return self.node.phase if self.node else None

    @property
    def steps(self) -> tuple[int, ...]:
        """The step of each loop around it, outermost first, from 0 in the order that they run."""
        return tuple(step for _, step, _ in self._loops())

    @property
    def shards(self) -> dict[str, int]:
        """Inside `shard_map` or `pmap`, the sizes of the mesh axes that lead each value's axes."""
        axes = self._replay.frame(self._place.frame_path).shard_axes
        return {name if isinstance(name, str) else "device": x for name, x in axes.items()}

    @property
    def stack(self) -> list[Location]:
        """The lines that led here, outermost first, and then its own."""
        levels = [
            x for node, _ in self._place.frame_path for x in self._outline.levels[node] if x.call
        ]
        levels += self._outline.levels[self.node][: self._place.depth + 1] if self.node else ()
        return list(dict.fromkeys(level.line for level in levels if level.line))

    @property
    def nodes(self) -> list[Node]:
        """The equations in view: one, or the rest of the line."""
        if self.node is None or self._place.is_equation:
            return [self.node] if self.node else []
        return self._outline.statement(self.node, self._place.depth)

    def _loops(self) -> list[tuple[Node, int, int]]:
        frame_path = self._place.frame_path
        return [
            (node, step, self._replay.frame(frame_path[:depth]).steps(node))
            for depth, (node, step) in enumerate(frame_path)
            if node.op in LOOPS
        ]

    def _rows(self) -> list[ValueRow]:
        body = self._outline.graph.body
        if self.node is None:
            names = body.output_names or [""] * len(body.outputs)
            return self._listing("returns", body.outputs, names)
        nodes = self.nodes
        reads, gives = self._outline.reads(nodes), self._outline.gives(nodes)
        return self._listing("reads", reads) + self._listing("gives", gives)

    def _notes(self) -> list[str]:
        given = self._outline.gives(self.nodes) if self.node else self._outline.graph.outputs
        return self._replay.notes_on(given)

    def _listing(
        self, role: str, values: Sequence[Value], names: Sequence[str] = ()
    ) -> list[ValueRow]:
        rows = []
        for value, name in zip(values[:_MOST_ROWS], names or [""] * _MOST_ROWS, strict=False):
            try:
                text, shards = self._texts_of(value)
            except UnavailableError as error:
                text, shards = f"unknown: it depends on {error.cause}", {}
            name = name or value.literal or self._outline.name_of(value)
            rows.append(ValueRow(role, name, value.producer, value.type.sharded_text, text))
            rows += [ValueRow("", f"  {shard}", None, "", x) for shard, x in shards.items()]
        if omitted := len(values[_MOST_ROWS:]):
            rows.append(ValueRow(role, f"{omitted:,} more", None, "", ""))
        return rows

    def _texts_of(self, value: Value) -> tuple[str, dict[str, str]]:
        """A value in brief, and inside `shard_map` each shard's own, if they differ."""
        array = self._replay.value_at(self._place.frame_path, value)
        if not self.shards:
            return summarise(array)._brief, {}
        stacked = np.asarray(numbers_of(array))
        parts = {index: stacked[index] for index in np.ndindex(*self.shards.values())}
        first = next(iter(parts.values()))
        if all(x.tobytes() == first.tobytes() for x in parts.values()):
            return f"on every shard: {summarise(first)._brief}", {}
        summaries = {index: summarise(x) for index, x in parts.items()}
        bad_first = sorted(parts, key=lambda x: not summaries[x].nan_count + summaries[x].inf_count)
        texts = {
            ", ".join(map("{}={}".format, self.shards, index)): summaries[index]._brief
            for index in sorted(bad_first[:_MOST_SHARDS])
        }
        if len(parts) > _MOST_SHARDS:
            texts[f"{len(parts) - _MOST_SHARDS:,} more"] = ""
        return f"on each of {len(parts):,} shards:", texts

    def _heading(self) -> str:
        if self.node is None:
            return f"{self._outline.graph.name} has finished"
        at = self.location
        parts = [f"{at}, in {at.function}" if at else self._outline.graph.name]
        parts += [f"{self.phase} pass"] * (self.phase != "forward")
        parts += [f"{x.call.name} step {step:,} of {count:,}" for x, step, count in self._loops()]
        return " · ".join(parts + [f"stopped at {self.reason}"] * bool(self.reason))

    @for_stdout
    def __str__(self) -> str:
        lines = [self._heading()]
        lines += [f"    {self.location.text}"] if self.location and self.location.text else []
        if self.node and self._place.is_equation:
            for inner in self.node.library_lines[:1]:
                if inner != self.location:
                    lines += [f"  which calls {inner}, in {inner.function}", f"    {inner.text}"]
            lines.append(f"    node {self.node.id}: {self.node.op}")
        rows = [
            (x.role, units.shorten(x.name, 44), "" if x.node is None else f"node {x.node}", *x[3:])
            for x in self._rows()
        ]
        widths = [max(map(len, column)) for column in zip(*rows, strict=True)]
        for row in rows:
            cells = (cell.ljust(width) for cell, width in zip(row, widths, strict=True) if width)
            lines.append("  ".join(cells).rstrip())
        return "\n".join(map(printable, lines + self._notes()))

    def __repr__(self) -> str:
        return printable(f"<Stop: {self._heading()}>")

    def _repr_pretty_(self, printer: Any, _cycle: bool) -> None:
        printer.text(str(self))
