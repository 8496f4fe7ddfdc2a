"""The columns that tell a sweep's tasks apart: the arguments that vary, and the metrics."""

import dataclasses
import numbers
import weakref
from collections.abc import Iterator, Mapping
from itertools import islice
from typing import Any

import numpy as np

from ...model.text import printable
from ...render.numbers import distinct_texts
from .board import Board, Slot
from .outcome import Training
from .tasks import Task, in_brief

_MOST_METRICS = 16
_MOST_ITEMS = 8
_DEEPEST = 4
_varying: "weakref.WeakKeyDictionary[Board, list[str]]" = weakref.WeakKeyDictionary()


def arguments_of(board: Board, slot: Slot) -> dict[str, str]:
    """Those that differ among the tasks. A dict or a dataclass has a column for each field."""
    if board not in _varying:
        _varying[board] = _varying_paths([x.task for x in board.slots])
    own = _flat_arguments(slot.task)
    return {printable(path): in_brief(own[path]) if path in own else "" for path in _varying[board]}


def metrics_of(value: Any) -> dict[str, str]:
    """The numbers inside a task's value, by path. A value that is one number has none."""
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
