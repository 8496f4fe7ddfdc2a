"""A row for each task, and the text twin of the live table."""

import math
from collections.abc import Sequence
from dataclasses import dataclass, field, replace

from ...model.findings import Severity
from ...render import tables, units
from .board import Board, Slot
from .columns import arguments_of, metrics_of
from .results import digest_of, headline

_POINTS = 48
_BARS = "▁▂▃▄▅▆▇█"
_BARS_SHOWN = 12


@dataclass(frozen=True)
class Row:
    label: str
    state: str
    value: str
    """The result in brief, or the latest loss."""
    curve: list[float | None]
    """The loss, from 0 at its lowest to 1 at its highest. None where it is not finite."""
    steps: int
    compile: str
    run: str
    error: str
    findings: list[tuple[Severity, str]]
    arguments: list[tuple[str, str]] = field(default_factory=list)
    metrics: list[tuple[str, str]] = field(default_factory=list)


def table_row(board: Board, slot: Slot, points: int = _POINTS) -> Row:
    """With its arguments and metrics in columns of their own, in place of one label and value."""
    row, result = row_of(slot, points), slot.result
    metrics = metrics_of(result.value) if result and row.state == "done" else {}
    return replace(
        row,
        label=slot.label if board.is_named else str(slot.task.key),
        value="" if metrics else row.value,
        arguments=[*arguments_of(board, slot).items()],
        metrics=[*metrics.items()],
    )


def row_of(slot: Slot, points: int = _POINTS) -> Row:
    state, result, steps = slot.state, slot.result, len(slot.losses)
    curve = _scaled(slot.losses, points)
    if result is None:
        latest = f"{slot.losses[-1]:.4g}" if steps else ""
        run = units.duration(slot.seconds) if state == "running" else ""
        return Row(slot.label, state, latest, curve, steps, "", run, "", [])
    digest = digest_of(result)
    return Row(
        slot.label,
        state,
        digest.brief if result.error is None else "",
        curve,
        steps,
        units.duration(result.compile_s) if digest.packed else "",
        units.duration(result.run_s) if result.run_s else "",
        "" if result.error is None else units.shorten(headline(result.error), 200),
        digest.findings,
    )


def _scaled(losses: Sequence[float], points: int) -> list[float | None]:
    """On a logarithmic scale where all are positive, since most losses fall by factors."""
    steps = len(losses)
    count = min(steps, points)
    sample = [losses[i * (steps - 1) // max(count - 1, 1)] for i in range(count)]
    if all(x > 0 for x in sample if math.isfinite(x)):
        sample = [math.log(x) if x > 0 else x for x in sample]
    finite = [x for x in sample if math.isfinite(x)] or [0.0]
    low, span = min(finite), max(finite) - min(finite)
    return [
        (round((x - low) / span, 3) if span else 0.5) if math.isfinite(x) else None for x in sample
    ]


def bars(curve: Sequence[float | None]) -> str:
    return "".join("×" if x is None else _BARS[round(x * (len(_BARS) - 1))] for x in curve)


def table_text(board: Board, slots: Sequence[Slot]) -> str:
    shown = [table_row(board, slot, _BARS_SHOWN) for slot in slots]
    arguments = [name for name, _ in shown[0].arguments] if shown else []
    metrics = [*dict.fromkeys(name for x in shown for name, _ in x.metrics)]
    heading = "task", *arguments, "state", "loss", "value", *metrics, "compile", "run", "findings"
    rows = [
        (
            *(x.label, *(text for _, text in x.arguments), x.state, bars(x.curve), x.value),
            *(dict(x.metrics).get(name, "") for name in metrics),
            *(x.compile, x.run, _remark(x)),
        )
        for x in shown
    ]
    used = [index for index in range(len(heading)) if any(row[index] for row in rows)]
    kept = [[row[index] for index in used] for row in (heading, *rows)]
    return f"{board.summary()}\n{tables.table(kept[0], kept[1:], '')}".rstrip()


def _remark(row: Row) -> str:
    said = [row.error] * bool(row.error) + [f"{level}: {title}" for level, title in row.findings]
    more = f" (and {len(said) - 1} more)" if len(said) > 1 else ""
    return units.shorten(said[0], 100) + more if said else ""
