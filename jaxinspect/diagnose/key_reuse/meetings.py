"""What became of two draws from one key: whether, and how, they came together again."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, Literal

import numpy as np

from ...compat.keys import identity_of
from ...recorder.entries import Entry, Operation, is_deleted, strong
from .uses import Use, is_key_like

History = Sequence[tuple[Entry, Operation]]
_COMPARING = {"eq", "ne", "equal", "not_equal", "array_equal", "isclose", "allclose", "_isclose"}
_SUBTRACTING = {
    "sub", "subtract", "lt", "le", "gt", "ge", "less", "less_equal", "greater", "greater_equal",
}  # fmt: skip
_COLLECTING = {"concatenate", "stack", "_stack"}


@dataclass
class Meeting:
    how: Literal["never", "combined", "compared", "subtracted", "collected"] = "never"
    is_copy: bool = False
    """Whether what was collected, or else the last thing that came of each, is equal."""
    is_read: bool = False
    """Whether any operation read what the first gave."""
    is_experiment: bool = False
    """Whether the first led to a result of its own: a score, or a transformed function's."""


def meeting_of(first: Use, second: Use, history: History) -> Meeting:
    if first.number == second.number:
        return Meeting("combined", is_read=True)
    ours = {identity_of(x) for x in map(strong, first.operation.results)}
    theirs: set[int] = set()
    ends = [first.operation, second.operation]
    is_array = bool(first.shape) or first.entry.is_call
    meeting = Meeting(is_experiment=first.entry.is_call and _has_score(first.operation))
    for number in range(first.number + 1, len(history)):
        entry, operation = history[number]
        args = [*map(strong, operation.args)]
        mine, others = ([x for x in args if identity_of(x) in side] for side in (ours, theirs))
        if number == second.number and not all(map(is_key_like, mine)):
            meeting.how = "combined"
            break
        if mine and others:
            name = operation.params.get("name", operation.primitive.name)
            are_scores = is_array and all(getattr(x, "size", 1) == 1 for x in (*mine, *others))
            is_collected = name in _COLLECTING or are_scores
            if name in _COMPARING | _SUBTRACTING:
                meeting.how = "compared" if name in _COMPARING else "subtracted"
            else:
                meeting.how = "collected" if is_collected else "combined"
            meeting.is_copy = is_collected and _is_equal(mine[0], others[0])
            break
        results = {identity_of(x) for x in map(strong, operation.results) if x is not None}
        if number == second.number or others:
            theirs |= results
            ends[1] = operation
        elif mine:
            ours |= results
            ends[0] = operation
            meeting.is_read = True
            is_own_run = entry.trace is not None and entry is not first.entry
            meeting.is_experiment |= is_own_run or (is_array and _has_score(operation))
    else:
        pairs = zip(*[map(strong, x.results) for x in ends], strict=False)
        meeting.is_copy = all(_is_equal(x, y) for x, y in pairs)
    return meeting


def _has_score(operation: Operation) -> bool:
    return any(getattr(x, "shape", None) == () and not is_key_like(x) for x in operation.results)


def _is_equal(ours: Any, theirs: Any) -> bool:
    is_plain = not any(x is None or is_deleted(x) or is_key_like(x) for x in (ours, theirs))
    return is_plain and np.array_equal(ours, theirs)
