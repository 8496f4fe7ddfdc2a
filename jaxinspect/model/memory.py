"""What a compiled program keeps on one device, and what a recording saw stay alive."""

import re
from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from typing import Any, Literal, cast, get_args

from .events import Trace
from .location import Location
from .paths import is_index, steps_of
from .tensor import Tensor
from .text import for_stdout, printable, size

Role = Literal["arguments", "results", "saved", "temporary", "constants"]
ROLES: tuple[Role, ...] = get_args(Role)
_ROWS_PRINTED = 12


@dataclass(frozen=True, slots=True)
class MemoryRow:
    """The arrays of one line and role, or one argument, that are alive at the peak."""

    name: str
    """An argument's pytree path. For a line, the type of its largest array."""
    nbytes: int
    role: Role
    location: Location | None = None
    count: int = 1
    """How many arrays it stands for."""
    type: Tensor | None = None
    """Of the largest of them, on one device. None for bytes that hold no array."""
    module: str = ""
    """The layer that made them. `[*]` stands for several indices."""
    node: int | None = None
    """The id of the node that made the largest."""

    def __repr__(self) -> str:
        place = f" at {self.location}" if self.location else ""
        return printable(f"<MemoryRow {self.name}{place}: {size(self.nbytes)}, {self.role}>")


@dataclass(frozen=True, slots=True)
class Advice:
    """A change to a program, with what XLA made of the changed program."""

    location: Location | None
    """The line to edit."""
    action: str
    peak_bytes: int
    flops: float
    """How many more one device does in a call, with each step of a loop counted."""
    node: int | None = None

    def __repr__(self) -> str:
        return printable(f"<Advice at {self.location}: {self.action}: {size(self.peak_bytes)}>")


@dataclass(eq=False, repr=False)
class Memory:
    """The memory of one call on one device, as XLA laid it out.

        memory = program.memory()
        print(memory.peak_bytes, memory.by_line[0].location)

    It prints as a table of what is alive at the peak. `by_role` and `by_line` sum to `peak_bytes`.
    """

    name: str
    backend: str
    """The platform that it was compiled for, such as "cpu" or "gpu"."""
    devices: int
    peak_bytes: int
    by_role: dict[str, int]
    by_line: list[MemoryRow]
    by_module: dict[str, int] = field(default_factory=dict)
    """The bytes at the peak that each layer made, largest first."""
    by_node: dict[int, int] = field(default_factory=dict)
    schedule: dict[str, list[int]] = field(default_factory=dict)
    """For each role, its bytes at evenly spaced points of XLA's schedule."""
    peak_point: int = 0
    """The index of the peak in those lists."""
    peak_location: Location | None = None
    """The line that is running at the peak."""
    limit_bytes: int | None = None
    """The memory of the device that it was compiled for, if that is known."""
    flops: float = 0.0
    is_estimate: bool = False
    """True if XLA gave no buffer assignment, so that lifetimes were worked out from the HLO."""
    unread: int = 0
    """How many lines of HLO, and buffers of XLA's, could not be read or placed."""
    notes: list[str] = field(default_factory=list)
    advice: list[Advice] | None = None
    """What `advise` last returned."""
    trace: Trace | None = None

    # A function of the budget. It is code, so it is no field and is not saved.
    _adviser = cast(Any, None)

    def advise(self, budget_bytes: float | None = None) -> list[Advice]:
        """Compile each likely change, and return those that lower the peak, the best first.

            print(program.memory().advise(80 * 2**30))

        It tries a checkpoint around each function and loop that saves much, and donating each
        argument that a result can replace. With a budget, it combines changes until one fits, and
        the best is the cheapest that does. Each try costs a compile, and runs nothing.
        """
        if self._adviser is None:
            raise RuntimeError(
                "This report was loaded from a file, which holds no code to compile. Call "
                "advise() before save(), and read `advice` afterwards."
            )
        advice: list[Advice] = self._adviser(budget_bytes)
        return advice

    @property
    def unattributed_bytes(self) -> int:
        """The bytes at the peak that belong to no line and no argument."""
        return sum(x.nbytes for x in self.by_line if not (x.location or x.role == "arguments"))

    @property
    def heading(self) -> str:
        where = (
            self.backend if self.devices == 1 else f"each of {self.devices} {self.backend} devices"
        )
        about = "an estimated " if self.is_estimate else ""
        text = f"{self.name} needs {about}{size(self.peak_bytes)} at its peak, on {where}"
        has_limit = self.limit_bytes and self.backend != "cpu"
        return text + (f", of {size(self.limit_bytes or 0)}" if has_limit else "")

    @for_stdout
    def __str__(self) -> str:
        rows = folded_rows(self.by_line)
        count = min(sum(x.nbytes >= self.peak_bytes / 200 for x in rows), _ROWS_PRINTED)
        shown, rest = rows[:count], rows[count:]
        if rest:
            total = sum(x.nbytes for x in rest)
            shown.append(MemoryRow("all the rest", total, "temporary"))
        lines = [self.heading, " · ".join(f"{x} {size(n)}" for x, n in self.by_role.items() if n)]
        for number, row in enumerate(shown):
            share = row.nbytes / self.peak_bytes if self.peak_bytes else 0
            role = row.role if number < count else ""
            lines.append(f"{size(row.nbytes):>9} {share:4.0%}  {role:<9}  {_row_text(row)}")
        return "\n".join(map(printable, lines + self.notes))

    def _repr_pretty_(self, printer: Any, _cycle: bool) -> None:
        printer.text(str(self))

    def __repr__(self) -> str:
        return printable(f"<Memory of {self.name} on {self.backend}: {size(self.peak_bytes)}>")


def count_text(row: MemoryRow) -> str:
    """What follows the name of a row that stands for several arrays."""
    if row.count == 1:
        return ""
    if row.role == "arguments":
        return f" ({row.count:,} arrays)"
    is_alike = row.type and row.nbytes == row.count * row.type.nbytes
    return f" ×{row.count:,}" if is_alike else f" and {row.count - 1:,} more"


def _row_text(row: MemoryRow) -> str:
    name = row.name + count_text(row)
    return f"{name}  {row.location}  {row.location.text[:60]}".strip() if row.location else name


def folded_rows(rows: Sequence[MemoryRow], most: int = 6) -> list[MemoryRow]:
    """The rows with the arguments gathered into at most `most` subtrees, where that is possible."""
    given = [(steps_of(x.name), x) for x in rows if x.role == "arguments"]
    depth, deepest = 1, max((len(steps) for steps, _ in given), default=0)
    while depth < deepest and len({steps[: depth + 1] for steps, _ in given}) <= most:
        depth += 1
    groups: dict[tuple[str, ...], list[MemoryRow]] = {}
    for steps, row in given:
        groups.setdefault(steps[:depth], []).append(row)
    folded = [
        replace(x[0], name="".join(steps), nbytes=sum(y.nbytes for y in x), count=len(x))
        if len(x) > 1
        else x[0]
        for steps, x in groups.items()
    ]
    return sorted([*folded, *(x for x in rows if x.role != "arguments")], key=lambda x: -x.nbytes)


def common_path(paths: Sequence[str]) -> str:
    """One path for several, with `[*]` or `_*` where they differ only in a number."""
    steps = []
    for alike in zip(*map(steps_of, paths), strict=False):
        shapes = {"[*]" if is_index(x) else re.sub(r"_\d+(?=('\])?$)", "_*", x) for x in alike}
        if len(shapes) > 1:
            break
        steps.append(alike[0] if len(set(alike)) == 1 else shapes.pop())
    return "".join(steps)


@dataclass(eq=False, slots=True)
class AliveGroup:
    """The live arrays of one type."""

    type: Tensor
    counts: list[int]
    """How many there were in each sample."""
    growth: float = 0.0
    """Bytes for each call, if there are ever more of them. Else 0."""
    like: str = ""
    """A result of a recorded function that has this type, which may be where they come from."""

    def __repr__(self) -> str:
        return f"<AliveGroup {self.type} ×{max(self.counts):,}>"


@dataclass(eq=False, repr=False)
class AliveArrays:
    """The JAX arrays that the program held, sampled just after some of a recording's calls.

    Those that only the recording keeps are left out. A sharded array counts whole.
    """

    calls: list[int]
    """For each sample, how many calls of jitted functions had been made."""
    nbytes: list[int]
    groups: list[AliveGroup]
    """Those that grow first, then the largest."""

    @property
    def growth(self) -> float:
        """Bytes for each call."""
        return sum(x.growth for x in self.groups)

    @property
    def heading(self) -> str:
        trend = f"growing by {size(round(self.growth))} a call" if self.growth else "not growing"
        return f"Up to {size(max(self.nbytes))} of arrays stay alive between calls, {trend}"

    @for_stdout
    def __str__(self) -> str:
        lines = [self.heading]
        for x in self.groups[:_ROWS_PRINTED]:
            count = max(x.counts)
            growth = f"+{size(round(x.growth))} a call" if x.growth else ""
            words = f"{x.type} ×{count:,}", growth, x.like and f"like {x.like}"
            lines.append(f"{size(count * x.type.nbytes):>9}  {'  '.join(filter(None, words))}")
        return "\n".join(map(printable, lines))

    def _repr_pretty_(self, printer: Any, _cycle: bool) -> None:
        printer.text(str(self))

    def __repr__(self) -> str:
        return f"<AliveArrays: up to {size(max(self.nbytes))}>"
