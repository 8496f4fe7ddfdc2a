"""A state that stands still, because each update is too small for its dtype."""

from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from functools import cache
from typing import Any, NamedTuple

import numpy as np

from ...execute.frames import Frame, is_call
from ...execute.shards import DebuggerFrame
from ...model import Finding, Graph, Location, Node, Value
from ...model.primitives import BRANCHES, COPIES, LOOPS, MAPS, RESHAPES
from ...model.tensor import squeezed
from ...numerics import conditioning, errors
from ...numerics.errors import on_host
from ...numerics.origins import ADDITIONS
from ...pysource.sites import Sites
from ...recorder.entries import RecordedOperation, RunEntry, Series, strong
from ...render.numbers import distinct_texts
from ...replay.steps import Steps
from ..locations import EqnFrames
from ..programs import EAGER_ADDITIONS
from ..sentences import joined
from .trials import KIND, Trial, finding_at

_TITLE = "Updates round away"
_UNDIMINISHED = 0.3
_LEAST_CHAIN = 4
_NEGLIGIBLE = 1e-10
"""An update of this share of a value would not move it in any number of steps."""
_STEADY = 0.25
"""An update that changes by more than this when the state is nudged has converged."""
_AT_MINIMUM = 1e-4
"""So has a descent that is within this share of its minimum."""
_PASSING = COPIES | RESHAPES | {"select_n"}


@dataclass
class Updates:
    """The updates that one line makes in one call, by their sums of squares."""

    dtype: str
    repeats: int = 1
    """How often the line updates each element."""
    total: float = 0.0
    lost: float = 0.0
    example: tuple[float, float] = (0.0, 0.0)
    """An element that stood still, and its update."""
    names: list[str] = field(default_factory=list)
    finding: Finding | None = None
    is_steady: bool = True

    def add(self, name: str, old: np.ndarray, new: np.ndarray, update: np.ndarray) -> None:
        size, spacing = np.abs(update) / self.repeats, errors.eps_of(self.dtype) * np.abs(old)
        is_lost = (new == old) & (size <= spacing) & (size > _NEGLIGIBLE * np.abs(old))
        self.total += float(np.square(size).sum())
        self.lost += float(np.square(size[is_lost]).sum())
        if is_lost.any():
            self.names.append(name)
            index = np.unravel_index(np.argmax(np.where(is_lost, size, 0)), size.shape)
            self.example = max(self.example, (old[index].real, size[index]), key=lambda x: x[1])

    @property
    def is_stalled(self) -> bool:
        share = 0.5 if errors.eps_of(self.dtype) > errors.EPS32 else 0.99
        return self.is_steady and self.lost > share * self.total > 0

    def words(self) -> tuple[str, str, str]:
        old, update = (distinct_texts([float(x)])[0] for x in self.example)
        half = errors.eps_of(self.dtype) * 2 ** np.floor(np.log2(abs(self.example[0]))) / 2
        more = f" and {len(self.names) - 1:,} more" if len(self.names) > 1 else ""
        message = joined(
            f"{self.names[0]}{more}, kept in {self.dtype}, stay{'' if more else 's'} unchanged: "
            f"{self.lost / self.total:.0%} of the update is too small for that dtype, "
            "and rounds away.",
            f"An element of {old} gets an update of {update}, and needs about {half:.2g} to move.",
        )
        remedy = "Keep this state in float32, and convert a copy where 16 bits are wanted."
        if errors.eps_of(self.dtype) <= errors.EPS32:
            remedy = (
                "Keep the change apart from its large offset, or count the steps in an integer."
            )
        return _TITLE, message, remedy


def carried(steps: Steps, series: Series, trial: Trial) -> dict[int, int]:
    """For each result that the next call takes, the position of that argument.

    With only one call, a gradient step's results are paired with arguments that they equal.
    """
    run = trial.run
    if run.names is not None:
        return {}
    indices = steps.indices(series)[1]
    if series.count > 1 and len(indices) > 1:
        earlier, later = (steps.log.as_pure(int(x)) for x in indices[-2:])
        return {
            earlier.results.index(x): n
            for n, x in enumerate(later.arguments)
            if x in earlier.results
        }
    found = {}
    has_gradient = any(x.phase == "backward" for x in run.graph.nodes)
    for result in trial.results if has_gradient else ():
        if errors.eps_of(result.real.dtype) > errors.EPS32 and _addition(run.graph, result.value):
            for position, value in enumerate(run.graph.inputs):
                is_alike = (value.shape, value.dtype) == (result.value.shape, result.value.dtype)
                if (
                    is_alike
                    and np.mean(on_host(run.inputs[position]) == on_host(result.real)) > 0.5
                ):
                    found[result.position] = position
    return found


class _Holder(NamedTuple):
    node: Node
    carries: bool
    """Whether it is a loop that carries the sum from step to step."""


class _Addition(NamedTuple):
    node: Node
    holders: tuple[_Holder, ...]


def _addition(graph: Graph, result: Value) -> _Addition | None:
    """The sum that a value is, beneath any calls, loops, maps, copies and selections."""
    pending: list[tuple[Value, tuple[_Holder, ...]]] = [(result, ())]
    seen: set[Value] = set()
    while pending:
        value, holders = pending.pop()
        if value in seen or value.producer is None or not value.type.is_inexact:
            continue
        seen.add(value)
        node = graph.nodes[value.producer]
        if node.op in ADDITIONS:
            return _Addition(node, holders)
        bodies = node.bodies if is_call(node) or node.op in BRANCHES | MAPS else ()
        bodies = node.bodies[-1:] if node.op in LOOPS else bodies
        if bodies or node.op in _PASSING:
            alike = (x for x in node.inputs if squeezed(x.shape) == squeezed(value.shape))
            pending += reversed([(x, holders) for x in alike])
        position = node.outputs.index(value)
        for body in reversed(bodies):
            holder = _Holder(node, position < len(body.carries))
            pending.append((body.outputs[position], (*holders, holder)))
    return None


def _repeats(frame: Frame, holders: Sequence[_Holder]) -> int:
    """How often a sum is carried on. An inner loop counts as it runs in the first outer step."""
    if not any(x.carries for x in holders):
        return 1
    (node, carries), *inner = holders
    if node not in frame.body.nodes or not (steps := frame.steps(node)):
        return 1
    return (steps if carries else 1) * _repeats(frame.enter(node), inner)


def measured(trial: Trial, pairs: Mapping[int, int]) -> dict[Any, Updates]:
    """By line and dtype, what became of the updates of one call."""
    run, found = trial.run, dict[Any, Updates]()
    members: dict[Any, list[tuple[Value, Value, np.ndarray]]] = {}
    nodes: dict[Any, Node] = {}
    frame = run.frame(DebuggerFrame)
    for result in trial.results:
        if result.position not in pairs or not result.value.type.is_inexact:
            continue
        given, added = run.graph.inputs[pairs[result.position]], _addition(run.graph, result.value)
        if added is None or (given.shape, given.dtype) != (result.value.shape, result.value.dtype):
            continue
        node, holders = added
        old = on_host(run.inputs[pairs[result.position]])
        update = on_host(result.exact) - old
        loops = tuple(x.node for x in holders if x.carries)
        key = node.location, node.library_lines[:1], given.dtype, loops
        if key not in found:
            found[key] = Updates(given.dtype, _repeats(frame, holders))
        updates = found[key]
        updates.add(f"`{given.name or result.name}`", old, on_host(result.real), update)
        members.setdefault(key, []).append((given, result.value, result.exact))
        nodes.setdefault(key, node)
    for key, updates in found.items():
        if updates.is_stalled and _is_compensated(trial, members[key][0][1], pairs):
            updates.lost = 0.0
        if updates.is_stalled:
            updates.is_steady = _is_steady(trial, members[key], updates)
            updates.finding = finding_at(run, nodes[key], "update", *updates.words())
            updates.finding.phase = None  # An update belongs to neither pass.
    return found


def _is_compensated(trial: Trial, value: Value, pairs: Mapping[int, int]) -> bool:
    """Whether another part of the state keeps what rounds away, as in Kahan's summation."""
    alike = (x for x in trial.results if x.position in pairs and x.value.shape == value.shape)
    gaps = {x.value: on_host(x.real) - on_host(x.exact) for x in alike}
    lost = gaps.pop(value)
    rests = (np.linalg.norm(lost + sign * x) for x in gaps.values() for sign in (1, -1))
    return any(x < np.linalg.norm(lost) / 4 for x in rests)


def _is_steady(
    trial: Trial, members: Sequence[tuple[Value, Value, np.ndarray]], updates: Updates
) -> bool:
    nudged = next(conditioning.nudged_frames(trial.wide))
    plain = trial.wide.frame(0)
    olds, news = nudged.values([x[0] for x in members]), nudged.values([x[1] for x in members])
    change = 0.0
    for (given, _, exact), old, new in zip(members, olds, news, strict=True):
        before = on_host(exact) - on_host(plain.value(given))
        change += float(np.square(np.abs(on_host(new) - on_host(old) - before)).sum())
    steady = _STEADY
    if any(x.phase == "backward" for x in trial.run.graph.nodes):
        # A nudge is one rounding, so the minimum lies about 1 / `steady` roundings away.
        steady = min(steady, errors.eps_of(updates.dtype) / _AT_MINIMUM)
    return change < (steady * updates.repeats) ** 2 * updates.total


def _is_lasting(early: Updates | None, late: Updates) -> bool:
    """Whether it stands still at the end, and not because its updates have died down."""
    if not (late.is_stalled and early):
        return False
    return early.is_stalled or late.total >= _UNDIMINISHED**2 * early.total > 0


def findings(
    early: Mapping[Any, Updates],
    late: Mapping[Any, Updates],
    measure_midway: Callable[[], Mapping[Any, Updates]],
) -> Iterator[Finding]:
    """From a function's first call and its last, and if need be from one between them.

    A schedule that warms up and then decays has next to no update at either end.
    """
    midway = cache(measure_midway)
    for key, updates in late.items():
        if not (updates.finding and updates.is_stalled and key in early):
            continue
        may_last = not early[key].total or _is_lasting(early[key], updates)
        if may_last and _is_lasting(midway().get(key, early[key]), updates):
            yield updates.finding


def outside_jit(entries: Sequence[RunEntry], sites: Sites) -> Iterator[Finding]:
    """Follow each chain of sums in which one line adds to its own last result."""
    chains: dict[int, tuple[RecordedOperation, RecordedOperation, int]] = {}
    continued: set[int] = set()
    for entry in entries:
        for operation in () if entry.is_call else entry.operations:
            name = operation.params.get("name", operation.primitive.name)
            if name in EAGER_ADDITIONS and len(operation.args) == 2 and len(operation.results) == 1:
                first, last, length = chains.get(id(operation.args[0]), (operation, None, 0))
                if last and _line_of(last, sites) == _line_of(operation, sites):
                    continued.add(id(last))
                else:
                    first, length = operation, 0
                chains[id(operation.results[0])] = first, operation, length + 1
    for first, last, length in chains.values():
        if length < _LEAST_CHAIN or id(last) in continued:
            continue
        early, late = _of_operation(first), _of_operation(last)
        if late and _is_lasting(early, late) and (line := _line_of(last, sites)):
            yield Finding(KIND, "warning", line, *late.words(), cause="update")


def _line_of(operation: RecordedOperation, sites: Sites) -> Location | None:
    return EqnFrames.of([operation.source.traceback], sites).location


def _of_operation(operation: RecordedOperation) -> Updates | None:
    arrays: list[Any]
    old, update, new = arrays = [*map(strong, (*operation.args, *operation.results))]
    if not Trial.are_at_hand(arrays) or not errors.eps_of(new.dtype) or np.shape(old) != new.shape:
        return None
    updates = Updates(str(new.dtype))
    updates.add("The sum", on_host(old), on_host(new), np.broadcast_to(on_host(update), new.shape))
    return updates
