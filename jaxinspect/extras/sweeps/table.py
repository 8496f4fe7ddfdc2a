"""A sweep's table: a row for each task, with the arguments that vary and the metrics."""

import dataclasses
import math
import numbers
import weakref
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, field, replace
from itertools import islice
from typing import Any

import numpy as np

from ...model.findings import Severity
from ...model.text import printable
from ...render import tables, units
from ...render.numbers import distinct_texts
from .results import Training, headline, summary_of
from .state import SweepState, TaskSlot
from .tasks import Task, in_brief

_POINTS = 48
_BARS = "▁▂▃▄▅▆▇█"
_BARS_SHOWN = 12
_MOST_METRICS = 16
_MOST_ITEMS = 8
_DEEPEST = 4
_varying: "weakref.WeakKeyDictionary[SweepState, list[str]]" = weakref.WeakKeyDictionary()


@dataclass(frozen=True)
class TaskRow:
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


def table_row(sweep: SweepState, slot: TaskSlot, points: int = _POINTS) -> TaskRow:
    """Return a task's row with a column for each argument and metric."""
    row, result = row_of(slot, points), slot.result
    metrics = metrics_of(result.value) if result and row.state == "done" else {}
    return replace(
        row,
        label=slot.label if sweep.is_named else str(slot.task.key),
        value="" if metrics else row.value,
        arguments=[*arguments_of(sweep, slot).items()],
        metrics=[*metrics.items()],
    )


def row_of(slot: TaskSlot, points: int = _POINTS) -> TaskRow:
    """Return a task's compact row, with one label and one value."""
    state, result, steps = slot.state, slot.result, len(slot.losses)
    curve = _scaled(slot.losses, points)
    if result is None:
        latest = f"{slot.losses[-1]:.4g}" if steps else ""
        run = units.duration(slot.seconds) if state == "running" else ""
        return TaskRow(slot.label, state, latest, curve, steps, "", run, "", [])
    summary = summary_of(result)
    return TaskRow(
        slot.label,
        state,
        summary.brief if result.error is None else "",
        curve,
        steps,
        units.duration(result.compile_s) if summary.packed else "",
        units.duration(result.run_s) if result.run_s else "",
        "" if result.error is None else units.shorten(headline(result.error), 200),
        summary.findings,
    )


def _scaled(losses: Sequence[float], points: int) -> list[float | None]:
    """Sample the losses and scale them to [0, 1], logarithmically if all are positive."""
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


def table_text(sweep: SweepState, slots: Sequence[TaskSlot]) -> str:
    shown = [table_row(sweep, slot, _BARS_SHOWN) for slot in slots]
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
    return f"{sweep.summary()}\n{tables.table(kept[0], kept[1:], '')}".rstrip()


def _remark(row: TaskRow) -> str:
    said = [row.error] if row.error else []
    said += [f"{level}: {title}" for level, title in row.findings]
    more = f" (and {len(said) - 1} more)" if len(said) > 1 else ""
    return units.shorten(said[0], 100) + more if said else ""


def arguments_of(sweep: SweepState, slot: TaskSlot) -> dict[str, str]:
    """Return the task's arguments that vary over the sweep. Dicts and dataclasses are flattened."""
    if sweep not in _varying:
        _varying[sweep] = _varying_paths([x.task for x in sweep.slots])
    own = _flat_arguments(slot.task)
    return {printable(path): in_brief(own[path]) if path in own else "" for path in _varying[sweep]}


def metrics_of(value: Any) -> dict[str, str]:
    """Return the numbers inside a task's value, by path. A value that is one number has none."""
    if isinstance(value, Training):
        if value.metrics is None:
            return {}
        named = value.metrics if isinstance(value.metrics, Mapping) else {"metric": value.metrics}
        value = {"cost": value.cost, **named}
    scalars = ((path, x) for path, x in _fields(value, "", lists=True) if path and _is_number(x))
    return {
        printable(path): distinct_texts([np.asarray(x).item()])[0]
        for path, x in islice(scalars, _MOST_METRICS)
    }


def _varying_paths(tasks: list[Task]) -> list[str]:
    rows = [*map(_flat_arguments, tasks)]

    def varies(path: str) -> bool:
        if any(path not in row for row in rows):
            return True
        is_key = (_is_same(row[path], task.key) for row, task in zip(rows, tasks, strict=True))
        if path == "tag" and all(is_key):  # The task's name, which a dict of tasks passes on.
            return False
        return not all(_is_same(row[path], rows[0][path]) for row in rows)

    return [*filter(varies, dict.fromkeys(path for row in rows for path in row))]


def _flat_arguments(task: Task) -> dict[str, Any]:
    return dict(_fields(task.arguments, "", lists=False))


def _is_same(a: Any, b: Any) -> bool:
    """Arrays and the user's objects are compared by identity, since `==` may do anything."""
    if type(a) is type(b) and type(a) in (list, tuple):
        return len(a) == len(b) and all(map(_is_same, a, b))
    return a is b or (type(a) is type(b) and isinstance(a, str | numbers.Number) and bool(a == b))


def _fields(value: Any, path: str, lists: bool, depth: int = 0) -> Iterator[tuple[str, Any]]:
    dot = f"{path}." if path else ""
    if isinstance(value, Mapping):
        parts = [(f"{dot}{key}", x) for key, x in value.items()]
    elif dataclasses.is_dataclass(value) and not isinstance(value, type):
        parts = [(dot + x.name, getattr(value, x.name, None)) for x in dataclasses.fields(value)]
    elif isinstance(value, tuple) and hasattr(value, "_fields"):
        parts = [(dot + name, x) for name, x in zip(value._fields, value, strict=True)]
    elif lists and isinstance(value, list | tuple) and len(value) <= _MOST_ITEMS:
        parts = [(f"{path}[{index}]", x) for index, x in enumerate(value)]
    else:
        parts = []
    if path and (not parts or depth == _DEEPEST):
        yield path, value
        return
    for inner, part in parts:
        yield from _fields(part, inner, lists, depth + 1)


def _is_number(value: Any) -> bool:
    if isinstance(value, numbers.Number):
        return True
    if getattr(value, "shape", None) != () or (hasattr(value, "is_deleted") and value.is_deleted()):
        return False
    return isinstance(getattr(value, "dtype", None), np.dtype)  # A random key's is not.
