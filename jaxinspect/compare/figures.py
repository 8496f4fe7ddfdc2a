"""The counts, bytes and times of two sides, next to each other."""

from collections import defaultdict
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Literal

from ..model import Graph, Log
from ..model.memory import Memory
from ..model.text import for_stdout, printable
from ..model.timings import Profile, Timing, precise
from ..render import units
from ..render.collectives import Collectives
from ..render.tables import compiles_in
from ..render.timeline import Timeline, paced_step_s

Unit = Literal["count", "bytes", "seconds"]
Measures = dict[tuple[str, Unit], float]

_SHORTEST_TIMELINE_S = 0.1
_LEAST_MOVE = 0.1
_MOST_LINES = 3
_TEXTS: dict[Unit, Callable[[float], str]] = {
    "count": "{:,.0f}".format,
    "bytes": units.size,
    "seconds": lambda value: precise(value) if value else "-",
}


@dataclass(frozen=True, slots=True)
class Figure:
    """One count, size or time, on both sides."""

    name: str
    before: float
    after: float
    unit: Unit

    @for_stdout
    def __str__(self) -> str:
        return "{}: {} → {}".format(*_cells(self))

    def __repr__(self) -> str:
        return f"<Figure {self}>"


def figures_text(figures: Sequence[Figure]) -> str:
    rows = [("", "before", "after", ""), *map(_cells, figures)]
    width = max(units.columns(row[0]) for row in rows)
    lines = [
        f"{name}{' ' * (width - units.columns(name))}  {old:>9}  {new:>9}  {moved}".rstrip()
        for name, old, new, moved in rows
    ]
    return "\n".join(lines) if figures else ""


def _cells(figure: Figure) -> tuple[str, str, str, str]:
    """Its name, both values, and how far it moved."""
    before, after, text = figure.before, figure.after, _TEXTS[figure.unit]
    step = after - before
    if figure.unit == "seconds":
        moved = f"{step / before:+.0%}" if before and after else ""
    else:
        moved = "+-"[step < 0] + text(abs(step))
    return printable(figure.name), text(before), text(after), moved if step else ""


def figures_of(before: Measures, after: Measures) -> list[Figure]:
    """Pair the measures of two sides.

    One function's own counts are given only where they moved.
    """
    figures = [Figure(x[0], before.get(x, 0), after.get(x, 0), x[1]) for x in before | after]
    shown = [x for x in figures if x.before != x.after or (x.before and " of " not in x.name)]
    return sorted(shown, key=lambda x: (x.unit == "seconds", x.unit == "bytes"))


def graph_measures(graphs: Sequence[Graph]) -> Measures:
    """Measure the graphs of one side.

    Each function counts once, by its largest graph.
    """
    sizes: dict[str, int] = defaultdict(int)
    saved: dict[str, int] = defaultdict(int)
    for graph in graphs:
        sizes[graph.name] = max(sizes[graph.name], len(graph.nodes))
        saved[graph.name] = max(saved[graph.name], sum(x.nbytes for x in graph.residuals))
    return {
        ("equations", "count"): sum(sizes.values()),
        ("residual bytes", "bytes"): sum(saved.values()),
    }


def peak_measures(before: Sequence[Memory], after: Sequence[Memory]) -> tuple[Measures, Measures]:
    """The largest peak of each function that was measured on both sides."""
    if len(before) == len(after) == 1:
        key: tuple[str, Unit] = "peak bytes", "bytes"
        return {key: before[0].peak_bytes}, {key: after[0].peak_bytes}
    shared = {x.name for x in before} & {x.name for x in after}

    def largest(side: Sequence[Memory]) -> Measures:
        rising = sorted((x for x in side if x.name in shared), key=lambda x: x.peak_bytes)
        return {(f"peak bytes in {x.name}", "bytes"): x.peak_bytes for x in rising}

    return largest(before), largest(after)


def collective_measures(
    before: Sequence[Collectives], after: Sequence[Collectives]
) -> tuple[Measures, Measures]:
    """The collectives in one call of each function that was compiled on both sides."""
    is_one = len(before) == len(after) == 1
    shared = {x.name for x in before} & {x.name for x in after}

    def of_side(side: Sequence[Collectives]) -> Measures:
        measures: Measures = defaultdict(int)
        largest = {x.name: x for x in sorted(side, key=lambda x: x.total_bytes)}
        for name, rows in largest.items():
            where = "" if is_one else f" in {name}"
            for x in rows if is_one or name in shared else ():
                measures[f"collectives{where}", "count"] += x.count
                measures[f"collective bytes{where}", "bytes"] += x.total_bytes
                kind = f"{x.kind} over {', '.join(x.axes) or '?'}"
                measures[f"bytes of {kind}{where}", "bytes"] += x.total_bytes
        return dict(measures)

    return of_side(before), of_side(after)


def timeline_measures(before: Timeline | None, after: Timeline | None) -> list[Measures]:
    """The time of each kind, of a typical step, and of the lines that moved most."""
    if not (before and after) or max(before.seconds, after.seconds) < _SHORTEST_TIMELINE_S:
        return [{}, {}]
    sides: list[Measures] = [defaultdict(float), defaultdict(float)]
    lines: list[dict[str, float]] = [defaultdict(float), defaultdict(float)]
    for timeline, measures, by_line in zip((before, after), sides, lines, strict=True):
        for kind, seconds in timeline.by_kind.items():
            measures[f"timeline: {kind}", "seconds"] = seconds
        if step_s := paced_step_s(timeline):
            measures["timeline: a typical step", "seconds"] = step_s
        for row in timeline.by_line:  # By its text, as an edit above it moves a line.
            where = units.shorten(row.location.text, 40) or row.location
            by_line[f"timeline: {row.kind} in `{where}`"] += row.seconds
    moves = {x: abs(lines[1].get(x, 0) - lines[0].get(x, 0)) for x in lines[0] | lines[1]}
    least = _LEAST_MOVE * max(before.seconds, after.seconds)
    for name in sorted(moves, key=lambda x: -moves[x])[:_MOST_LINES]:
        for measures, by_line in zip(sides, lines, strict=True) if moves[name] >= least else ():
            measures[name, "seconds"] = by_line[name]
    return sides


def log_measures(log: Log) -> Measures:
    traces = [x for x in log.traces if not x.warm]
    compiles = compiles_in(log)
    measures: Measures = defaultdict(int)
    measures["traces", "count"] = len(traces)
    measures["compiles", "count"] = len(compiles)
    for entry in compiles:
        measures[f"compiles of {entry.name}", "count"] += 1
    for entry in log.cache_entries:
        if entry.cache == "compile":
            measures[f"calls of {entry.name}", "count"] += entry.hits + (not entry.warm)
    measures["callback calls", "count"] = sum(x.calls for x in log.callbacks)
    measures["tracing", "seconds"] = sum(x.seconds for x in traces if x.parent is None)
    measures["compiling", "seconds"] = sum(x.seconds for x in compiles)
    measures["in callbacks", "seconds"] = sum(x.seconds for x in log.callbacks)
    measures["whole recording", "seconds"] = log.seconds
    runs: list[Profile | Timing] = [*log.profiles, *log.timings]
    for timed in runs:
        measures[f"a run of {timed.name} on {timed.device}", "seconds"] = timed.run_s
    return measures
