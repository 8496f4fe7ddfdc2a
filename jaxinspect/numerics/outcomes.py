"""What every kind of comparison starts from, and what it gives."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from functools import cached_property
from typing import Any, NamedTuple

import jax

from ..execute.frames import UnavailableError
from ..execute.runs import NotReplayableError, Run
from ..jaxpr import jaxprs, side_effects
from ..model import Graph, Node, Value
from ..model.partings import ComparedRun
from ..recorder.entries import is_deleted
from .reports import result_names
from .shards import opened
from .sides import Side
from .sweeps import Observation, Sweep

Steps = Mapping[int, int]
"""By node id, the step of a loop."""


class BothValues(NamedTuple):
    ours: Any
    theirs: Any | None
    """None if the other side has no such value."""


@dataclass
class Outcome:
    data: ComparedRun
    values_of: Callable[[int, Steps], BothValues]
    """Computes a node's result again, on both sides. It raises `LookupError`."""


@dataclass
class Candidate:
    """A run to be compared, with what it really gave."""

    original: Run
    names: Sequence[str] = ()
    """The pytree path of each result."""
    notes: list[str] = field(default_factory=list)

    def __post_init__(self) -> None:
        self.shown = self.original.graph
        """The program's own graph, whose node ids the outcome has."""
        self.names = self.names or result_names(self.original.graph)
        trace = self.original.trace
        self.is_jitted = trace is not None and trace.kind == "jit"
        """Whether it runs as one compiled program. Otherwise only the `jit` calls in it do."""

    @cached_property
    def run(self) -> Run:
        """With each `shard_map` as a `vmap`, so that a search can look inside it."""
        return opened(self.original)

    @property
    def has_callbacks(self) -> bool:
        return side_effects.has_obstacle(self.original.jaxpr)

    @cached_property
    def real(self) -> list[Any | None]:
        """The results as it really runs. None for one that only a callback could give."""
        run = self.original
        kept = [None if x is None or is_deleted(x) else x for x in run.outputs]
        if kept and all(x is not None for x in kept):
            return kept
        if self.has_callbacks and run.answers:
            return kept or [None] * len(self.names)
        side = Side(run)
        with side.computing():
            return [*self.function()(*map(side.argument, run.inputs, run.jaxpr.in_avals))]

    def function(self) -> Callable[..., list[Any]]:
        """The program, with no side effect and no donation."""
        stripped = side_effects.strip_effects(self.original.jaxpr)

        def evaluate(*arrays: Any) -> list[Any]:
            return jaxprs.evaluate(stripped, arrays)

        return jax.jit(evaluate) if self.is_jitted else evaluate

    def results(self, stepped: Sequence[Any]) -> list[Any]:
        """The compiled results where there are any, else those of one operation at a time."""
        pairs = zip(self.real, stepped, strict=True)
        return [y if x is None or isinstance(y, UnavailableError) else x for x, y in pairs]

    def drawn(self, number: int) -> int | None:
        """The id in the program's own graph of a node of `run`."""
        if self.run.graph is self.shown:
            return number
        node = self.run.graph.nodes[number]
        on_line = self._by_line.get((node.location, node.phase), [])
        return next((x.id for x in on_line if x.op == node.op), None)

    @cached_property
    def _by_line(self) -> dict[Any, list[Node]]:
        found: dict[Any, list[Node]] = {}
        for node in self.shown.nodes:
            found.setdefault((node.location, node.phase), []).append(node)
        return found

    def note_gaps(self, arrays: Sequence[Any], sweep: Sweep) -> None:
        """Say what needs a callback, and which loops were not followed step by step."""
        pairs = zip(self.names, arrays, strict=True)
        if lost := [(x, y.cause) for x, y in pairs if isinstance(y, UnavailableError)]:
            more = f" and {len(lost) - 1:,} more" if len(lost) > 1 else ""
            self.notes.append(
                f"Not compared: `{lost[0][0]}{more}`, which depends on {lost[0][1]}. A comparison "
                "runs no callback. Record the call, and compare `recording.program(...)`."
            )
        for loop in sweep.compiled_loops:
            self.notes.append(f"The long loop at {loop.location} was compiled, and run as a whole.")

    def nothing_to_compare(self, arrays: Sequence[Any]) -> Exception:
        cause = next((x.cause for x in arrays if isinstance(x, UnavailableError)), None)
        return NotReplayableError(
            self.original.name,
            f"all of its results depend on {cause}" if cause else "it has no result to compare",
            "A comparison runs no callback. Record the call, and compare `recording.program(...)`, "
            "which has what the callbacks returned."
            if cause
            else "Return an array from it.",
        )

    def outcome(self, data: ComparedRun, values_of: Callable[[int, Steps], BothValues]) -> Outcome:
        """Finish `data`, whose node ids are those of `run`."""
        data.notes = [*dict.fromkeys(self.notes)]
        data.trace, data.step = self.original.trace, self.original.number
        if self.run.graph is self.shown:
            return Outcome(data, values_of)
        numbers = {x: y for x in data.errors if (y := self.drawn(x)) is not None}
        errors: dict[int, float] = {}
        for own, drawn in numbers.items():
            errors[drawn] = max(errors.get(drawn, 0.0), data.errors[own])
        data.errors, back = errors, {y: x for x, y in numbers.items()}
        for row in data.results:
            row.node = None if row.node is None else self.drawn(row.node)
        if data.first:
            data.first.node = None if data.first.node is None else self.drawn(data.first.node)
            steps = data.first.loop_steps.items()
            data.first.loop_steps = {y: n for x, n in steps if (y := self.drawn(x)) is not None}
        return Outcome(data, lambda node, steps: values_of(back[node], steps))


def node_of(at: Observation | None) -> int | None:
    return at.node.id if at and at.node else None


def observed(graph: Graph, sweep: Sweep, number: int, steps: Steps) -> Observation:
    """A node's first result, at these steps of its loops or else at their first."""
    found = [x for x in sweep.observations if x.node and x.node.id == number]
    found = [x for x in found if x.value in graph.nodes[number].outputs]
    if not found:
        raise LookupError("No result depends on this operation, or it is in a long loop.")

    def misses(at: Observation) -> int:
        pairs = zip(at.place[::2], at.place[1::2], strict=True)
        return sum(abs(step - steps.get(loop, 0)) for loop, step in pairs)

    return min(found, key=misses)


def value_at(side: Side, place: Sequence[int], value: Value) -> Any:
    return side.frame(0).at(place).value(value)
