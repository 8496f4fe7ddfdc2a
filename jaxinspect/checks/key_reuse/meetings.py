"""What became of two draws from one key: whether, and how, they came together again."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, Literal

import numpy as np

from ...jaxpr import jaxprs
from ...recorder.entries import Entry, Operation, is_deleted, strong
from ...runtime.keys import identity_of
from .uses import Use, is_key_like

History = Sequence[tuple[Entry, Operation]]
How = Literal["never", "combined", "compared", "subtracted", "selected", "collected"]
_COMPARING = {"eq", "ne", "equal", "not_equal", "array_equal", "isclose", "allclose", "_isclose"}
_SUBTRACTING = {
    "sub", "subtract", "lt", "le", "gt", "ge", "less", "less_equal", "greater", "greater_equal",
}  # fmt: skip
_SELECTING = {"select_n", "_where"}
_COLLECTING = {"concatenate", "stack", "_stack"}


@dataclass
class Meeting:
    how: How = "never"
    are_scores: bool = False
    """Whether each had been reduced to one number by then."""
    is_copy: bool = False
    """Whether what was collected, or else the last thing that came of each, is equal."""
    is_read: bool = False
    """Whether any operation read what the first gave."""
    is_experiment: bool = False
    """Whether the first led to a result of its own, or both look at one state as it evolves."""


def meeting_of(first: Use, second: Use, history: History) -> Meeting:
    if first.number == second.number:
        how, are_scores = _how_within(first, second)
        return Meeting(how, are_scores, is_read=True)
    ours, theirs = _identities(first.operation.results), set[int]()
    ends = [first.operation, second.operation]
    is_array = bool(first.shape) or first.entry.is_call
    meeting = Meeting(is_experiment=first.entry.is_call and _has_score(first.operation))
    meeting.is_experiment |= first.entry.is_call and _has_evolved(first, second, history)
    for number in range(first.number + 1, len(history)):
        entry, operation = history[number]
        args = [*map(strong, operation.args)]
        mine, others = ([x for x in args if identity_of(x) in side] for side in (ours, theirs))
        if number == second.number and not all(map(is_key_like, mine)):
            meeting.how = "combined"
            break
        if mine and others:
            meeting.how = _how(operation, identity_of(args[0]) in ours | theirs)
            sizes = {getattr(x, "size", 1) for x in (*mine, *others)}
            meeting.are_scores = is_array and sizes == {1}
            if meeting.how == "combined" and meeting.are_scores:
                meeting.how = "collected"
            meeting.is_copy = meeting.how == "collected" and _is_equal(mine[0], others[0])
            break
        if number == second.number or others:
            theirs |= _identities(operation.results)
            ends[1] = operation
        elif mine:
            ours |= _identities(operation.results)
            ends[0] = operation
            meeting.is_read = True
            is_own_run = entry.trace is not None and entry is not first.entry
            meeting.is_experiment |= is_own_run or (is_array and _has_score(operation))
    else:
        pairs = zip(*[map(strong, x.results) for x in ends], strict=False)
        meeting.is_copy = all(_is_equal(x, y) for x, y in pairs)
    return meeting


def _how(operation: Any, is_first_drawn: bool) -> How:
    """Of an operation or an equation that takes both. A selection's first operand is its test."""
    name = operation.params.get("name", operation.primitive.name)
    if name in _SELECTING and not is_first_drawn:
        return "selected"
    if name in _COMPARING | _SUBTRACTING:
        return "compared" if name in _COMPARING else "subtracted"
    return "collected" if name in _COLLECTING else "combined"


def _how_within(first: Use, second: Use) -> tuple[How, bool]:
    """Two draws of one program belong together, unless it compares them or takes only one."""
    pairs = zip(first.route, second.route, strict=False)
    depth = next((n for n, (x, y) in enumerate(pairs) if x[1:] != y[1:]), 0)
    if not depth or any(x != y for x, y in zip(first.steps, second.steps, strict=False)):
        return "combined", False
    holder = first.route[depth - 1]
    body = jaxprs.open_jaxpr(jaxprs.bodies_of(holder.eqn)[holder.body or 0][1])
    ours, theirs = ({*map(id, x.route[depth].eqn.outvars)} for x in (first, second))
    for eqn in body.eqns:
        sides = [x for x in (ours, theirs) if not x.isdisjoint(map(id, eqn.invars))]
        if len(sides) > 1:
            how = _how(eqn, id(eqn.invars[0]) in ours | theirs)
            are_scores = bool(first.shape) and not any(x.aval.shape for x in eqn.invars)
            return "combined" if how == "collected" else how, are_scores
        for side in sides:
            side.update(map(id, eqn.outvars))
    return "combined", False


def _has_evolved(first: Use, second: Use, history: History) -> bool:
    """Whether other calls made the second's arguments from the first's, as training does."""
    given = _identities([x for x in first.operation.args if not is_key_like(strong(x))])
    evolved: set[int] = set()
    for _, operation in history[first.number + 1 : second.number]:
        if not (given | evolved).isdisjoint(_identities(operation.args)):
            evolved |= _identities(operation.results)
    return not evolved.isdisjoint(_identities(second.operation.args))


def _identities(arrays: Sequence[Any]) -> set[int]:
    return {identity_of(x) for x in map(strong, arrays) if hasattr(x, "shape")}


def _has_score(operation: Operation) -> bool:
    return any(getattr(x, "shape", None) == () and not is_key_like(x) for x in operation.results)


def _is_equal(ours: Any, theirs: Any) -> bool:
    is_plain = not any(x is None or is_deleted(x) or is_key_like(x) for x in (ours, theirs))
    return is_plain and np.array_equal(ours, theirs)
