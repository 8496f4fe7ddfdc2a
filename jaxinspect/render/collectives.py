"""The collectives and layouts of a compiled program, as text."""

from collections.abc import Hashable, Sequence
from dataclasses import dataclass, field

from ..model.collectives import Collective, PlacedArray, ShardingReport, Transfer
from ..model.text import printable
from . import units
from .rows import Rows
from .tables import table

_MOST_GROUPS = 20


class Collectives(Rows[Collective]):
    """What `Program.collectives` returns: a list of rows, which prints summed by line.

    collectives = program.collectives()
    print(collectives, collectives.arguments, sep="\\n\\n")
    """

    def __init__(self, report: ShardingReport) -> None:
        super().__init__(report.collectives, lambda _: report_text(report))
        self.name = report.name
        self.mesh = dict(report.mesh)
        """The size of each mesh axis."""
        self.backend = report.backend
        self.total_bytes = report.total_bytes
        """The sum of `nbytes * count` over the rows."""
        self.arguments: list[PlacedArray] = Rows(report.arguments, layouts_text)
        self.results: list[PlacedArray] = Rows(report.results, layouts_text)
        self.notes = list(report.notes)


@dataclass
class TransferGroup:
    """Transfers that differ only in their array, such as those of one line in every layer."""

    collective: Collective
    transfers: list[Transfer] = field(default_factory=list)
    count: int = 0
    total_bytes: int = 0

    @property
    def first(self) -> Transfer:
        return self.transfers[0]

    @property
    def kind(self) -> str:
        return self.collective.kind + (" (yours)" if self.collective.is_written else "")

    @property
    def times(self) -> str:
        return f"{self.count:,}" + ("" if self.collective.is_count_exact else "?")

    @property
    def names(self) -> str:
        names = [*dict.fromkeys(x.name for x in self.transfers if x.name)]
        more = f" and {len(names) - 1:,} more" if len(names) > 1 else ""
        return units.shorten(names[0], 48) + more if names else ""

    @property
    def change(self) -> str:
        before, after = (" and ".join(map(str, x)) for x in (self.first.before, self.first.after))
        if len(self.first.before) == 1 and self.first.after:
            old, new = self.first.before[0], self.first.after[0]
            after = str(new.layout) if new.layout and str(old.type) == str(new.type) else after
        return before if before == after else f"{before} → {after}"


def grouped(collectives: Sequence[Collective]) -> list[TransferGroup]:
    """Those that move most first."""
    groups: dict[Hashable, TransferGroup] = {}
    for collective in collectives:
        common = collective.kind, collective.axes, collective.is_written, collective.is_count_exact
        for x in collective.transfers:
            key = common, x.location, x.phase, x.nbytes, *map(str, (*x.before, *x.after))
            group = groups.setdefault(key, TransferGroup(collective))
            group.transfers.append(x)
            group.count += collective.count
            group.total_bytes += x.nbytes * collective.count
    return sorted(groups.values(), key=lambda x: (-x.total_bytes, x.first.node or 0))


def summary(report: ShardingReport) -> str:
    if not report.mesh:
        return f"{report.name} runs on one {report.backend} device, so it has no collectives."
    mesh = ", ".join(f"{name}={size}" for name, size in report.mesh.items())
    heading = f"{report.name} on mesh({mesh}), compiled for {report.backend}"
    if not report.collectives:
        return f"{heading}: no collectives."
    count, size = units.count(len(report.collectives), "collective"), units.size(report.total_bytes)
    return f"{heading}: {count}, {size} on each device in one call."


def report_text(report: ShardingReport) -> str:
    groups = grouped(report.collectives)
    shown, rest = groups[:_MOST_GROUPS], groups[_MOST_GROUPS:]
    rows = [
        (
            units.size(x.total_bytes),
            x.times,
            x.kind,
            ", ".join(x.collective.axes) or "?",
            x.first.phase,
            str(x.first.location or x.first.name or "no line"),
            units.shorten(x.first.location.text, 60) if x.first.location else "",
        )
        for x in shown
    ]
    lines = [printable(summary(report))]
    if rows:
        heading, *texts = table(
            ("bytes", "arrays", "kind", "over", "phase", "line", ""), rows, ""
        ).split("\n")
        lines.append(heading)
        for text, x in zip(texts, shown, strict=True):
            lines += [text, printable(f"    {f'{x.names}: ' if x.names else ''}{x.change}")]
    if rest:
        size = units.size(sum(x.total_bytes for x in rest))
        lines.append(f"… and {units.count(len(rest), 'more row')}, with {size}")
    return "\n".join([*lines, *map(printable, report.notes)])


def layouts_text(arrays: Sequence[PlacedArray]) -> str:
    """The largest on one device first."""
    rows = [
        (units.shorten(x.name, 60), str(x.type), str(x.layout or ""), units.size(x.nbytes))
        for x in sorted(arrays, key=lambda x: -x.nbytes)
    ]
    return table(("array", "type", "layout", "on each device"), rows, "No arrays.")
