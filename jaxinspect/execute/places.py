"""Where in a run something happens, and the way to the frame that has its values."""

from collections.abc import Callable, Sequence
from functools import cached_property
from itertools import islice
from typing import Any, NamedTuple

from ..model import Location, Node, Value
from ..model.primitives import BRANCHES, LOOPS
from .frames import Frame, UnavailableError, is_call
from .mismatches import Mismatch, first_changed, real_results, worst_element
from .outline import Outline
from .runs import Run

_MOST_NODES_TO_LOCATE = 300
"""In a larger graph the search compiles for too long to start unasked."""
_MOST_NOTES = 2

Trail = tuple[tuple[Node, int], ...]
"""The nodes that were entered, outermost first, each with its step."""
StepOf = Callable[[Node, int], int]
"""Chooses a step, given a loop and how many it has."""


class Place(NamedTuple):
    """It holds no array, so a long history of places is small."""

    trail: Trail
    node: Node | None
    """None once the run has ended."""
    depth: int = 0
    """Which of the node's levels is in view."""
    is_equation: bool = False
    """Whether only the node is in view, rather than the rest of its line."""
    reason: str = ""
    """The breakpoint that stopped the run here."""
    library_line: Location | None = None
    """That breakpoint's line, if it is in an installed package."""


END = Place((), None)


class NotReachedError(LookupError):
    """A value that this run has not got. Its text says why."""


class Replay:
    """Only the frames along the latest trail are kept, with their shared, bounded memory."""

    def __init__(self, run: Run) -> None:
        self.run = run
        self._frames = [run.frame()]
        self.outline = Outline(run.graph)
        self._real: dict[Value, Any] | None = None
        self._first_changed: dict[Value, Node | None] = {}

    def forget(self) -> None:
        """Free the arrays that were computed."""
        self._frames, self._real = [], None

    def frame(self, trail: Trail) -> Frame:
        frames = self._frames = self._frames or [self.run.frame()]
        for depth, (node, step) in enumerate(trail, 1):
            if depth == len(frames) or (frames[depth].node, frames[depth].step) != (node, step):
                frames[depth:] = [frames[depth - 1].enter(node, step)]
        return frames[len(trail)]

    def reaches(self, place: Place) -> bool:
        """Whether this run's loops and branches lead there."""
        for depth, (node, step) in enumerate(place.trail):
            frame = self.frame(place.trail[:depth])
            if frame.body is not self.outline.body[node] or step >= frame.steps(node):
                return False
        return place.node is None or self.frame(place.trail).body is self.outline.body[place.node]

    def trail_to(self, value: Value, step_of: StepOf) -> Trail:
        body, innermost = self.outline.owner[value]
        holders = self.outline.holders(innermost)
        bodies = [*(self.outline.body[node] for node in holders[1:]), body]
        trail: Trail = ()
        for node, wanted in zip(holders, bodies, strict=False):
            steps = self.frame(trail).steps(node)
            if not steps:
                raise NotReachedError(self._why_closed(self.frame(trail), node))
            trail += ((node, step_of(node, steps) if node.op in LOOPS else 0),)
            if self.frame(trail).body is not wanted:
                raise NotReachedError(
                    f"It is in the test of {_named(node)}, of which only the body is replayed."
                    if node.op == "while"
                    else f"It is in a branch that {_named(node)} did not take."
                )
        return trail

    def value(self, value: Value, step_of: StepOf) -> Any:
        return self.value_at(self.trail_to(value, step_of), value)

    def value_at(self, trail: Trail, value: Value) -> Any:
        """A result is the one that the run gave. The rest is computed one operation at a time."""
        real = self._real_value(value)
        return self.frame(trail).value(value) if real is None else real

    def mismatch(self, value: Value, locate: bool) -> Mismatch | None:
        """How a result differs from the replay's own. To `locate` the cause takes compiles."""
        real = self._real_value(value)
        if real is None:
            return None
        result, inner = self._results[value]
        frame = self.frame(self.trail_to(inner, lambda _loop, _count: 0))
        try:
            worst = worst_element(real, frame.value(inner))
        except UnavailableError:
            return None
        if worst is None:
            return None
        if locate and result not in self._first_changed:
            found = first_changed(frame, inner) or first_changed(self.frame(()), result)
            self._first_changed[result] = found
        names = zip(self.outline.graph.outputs, self.outline.graph.body.output_names, strict=False)
        name = next((name for x, name in names if x is result and name), "")
        return Mismatch(name or "the result", *worst, self._first_changed.get(result))

    def notes_on(self, values: Sequence[Value]) -> list[str]:
        """Sentences about the first few of these that differ from the replay's own."""
        is_small = len(self.outline.graph.nodes) <= _MOST_NODES_TO_LOCATE
        found = filter(None, (self.mismatch(x, locate=is_small) for x in dict.fromkeys(values)))
        notes = [*map(str, islice(found, _MOST_NOTES))]
        if notes and not is_small:
            notes.append("The debugger's `mismatches()` finds the operation where they part.")
        return notes

    def _real_value(self, value: Value) -> Any | None:
        if value not in self._results:
            return None
        if self._real is None:
            self._real = real_results(self.run)
        return self._real.get(self._results[value][0])

    @cached_property
    def _results(self) -> dict[Value, tuple[Value, Value]]:
        """A result is another value inside each call. Each leads to the outermost and innermost."""
        graph = self.outline.graph
        found: dict[Value, tuple[Value, Value]] = {}
        # Outside jit the recording has the result of each top-level operation.
        is_eager = self.run.names is not None
        results = [x for node in graph.body.nodes for x in node.outputs] if is_eager else []
        for result in (*results, *graph.outputs):
            value, chain = result, []
            while value.producer is not None:
                chain.append(value)
                node = graph.nodes[value.producer]
                if not is_call(node):
                    break
                value = node.bodies[0].outputs[node.outputs.index(value)]
            if chain:
                found.update(dict.fromkeys(chain, (result, chain[-1])))
        return found

    def _why_closed(self, frame: Frame, node: Node) -> str:
        try:
            if node.op in LOOPS and not frame.loop(node).length:
                return f"It is in {_named(node)}, which ran no step."
            if node.op in BRANCHES:
                frame.value(node.inputs[0])
        except UnavailableError as error:
            return str(error)
        return f"It is in {_named(node)}, which is replayed only as a whole."


def _named(node: Node) -> str:
    return f"the {node.op}" + (f" at {node.location}" if node.location else "")
