"""Positions in a run, the frames that hold their values, and the moves from one to the next."""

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
from .shards import DebuggerFrame

_MOST_NODES_TO_LOCATE = 300
"""In a larger graph the search compiles for too long to start unasked."""
_MOST_NOTES = 2

FramePath = tuple[tuple[Node, int], ...]
"""The calls, branches and loops that were entered, outermost first, each with its step."""
StepOf = Callable[[Node, int], int]
"""Chooses a step, given a loop and how many it has."""


class Place(NamedTuple):
    """Where the debugger stands. It holds no array, so a long history is small."""

    frame_path: FramePath
    node: Node | None
    """None once the run has ended."""
    depth: int = 0
    """Which frame of the node's Python stack is in view."""
    is_equation: bool = False
    """Whether only the node is in view, rather than the rest of its line."""
    reason: str = ""
    """The breakpoint that stopped the run here."""
    library_line: Location | None = None
    """That breakpoint's line, if it is in an installed package."""


END = Place((), None)


class NotReachedError(LookupError):
    """A value that this run did not compute. The message says why."""


class Replay:
    """The values of one run, by position. It keeps only the frames along the latest path."""

    def __init__(self, run: Run) -> None:
        self.run = run
        self._frames = [run.frame(DebuggerFrame)]
        self.outline = Outline(run.graph)
        self._real: dict[Value, Any] | None = None
        self._first_changed: dict[Value, Node | None] = {}

    def forget(self) -> None:
        """Free the arrays that were computed."""
        self._frames, self._real = [], None

    def frame(self, frame_path: FramePath) -> Frame:
        frames = self._frames = self._frames or [self.run.frame(DebuggerFrame)]
        for depth, (node, step) in enumerate(frame_path, 1):
            if depth == len(frames) or (frames[depth].node, frames[depth].step) != (node, step):
                frames[depth:] = [frames[depth - 1].enter(node, step)]
        return frames[len(frame_path)]

    def reaches(self, place: Place) -> bool:
        """Whether this run's loops and branches lead there."""
        for depth, (node, step) in enumerate(place.frame_path):
            frame = self.frame(place.frame_path[:depth])
            if frame.body is not self.outline.body[node] or step >= frame.steps(node):
                return False
        return (
            place.node is None or self.frame(place.frame_path).body is self.outline.body[place.node]
        )

    def frame_path_to(self, value: Value, step_of: StepOf) -> FramePath:
        body, innermost = self.outline.owner[value]
        holders = self.outline.holders(innermost)
        bodies = [*(self.outline.body[node] for node in holders[1:]), body]
        frame_path: FramePath = ()
        for node, wanted in zip(holders, bodies, strict=False):
            steps = self.frame(frame_path).steps(node)
            if not steps:
                raise NotReachedError(self._why_closed(self.frame(frame_path), node))
            frame_path += ((node, step_of(node, steps) if node.op in LOOPS else 0),)
            if self.frame(frame_path).body is not wanted:
                raise NotReachedError(
                    f"It is in the test of {_named(node)}, of which only the body is replayed."
                    if node.op == "while"
                    else f"It is in a branch that {_named(node)} did not take."
                )
        return frame_path

    def value(self, value: Value, step_of: StepOf) -> Any:
        return self.value_at(self.frame_path_to(value, step_of), value)

    def value_at(self, frame_path: FramePath, value: Value) -> Any:
        """A value in one frame. A result of the run is the recorded one, and is not recomputed."""
        real = self._real_value(value)
        return self.frame(frame_path).value(value) if real is None else real

    def mismatch(self, value: Value, locate: bool) -> Mismatch | None:
        """How a result differs from the replay's own. To `locate` the cause takes compiles."""
        real = self._real_value(value)
        if real is None:
            return None
        result, inner = self._results[value]
        frame = self.frame(self.frame_path_to(inner, lambda _loop, _count: 0))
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
        """For each value that becomes a result of the run, its outermost and innermost alias."""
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
        if frame.shard_axes and node.op in ("while", *BRANCHES) and not frame.obstacle(node):
            return f"It is in {_named(node)}, which not all shards go through in the same way."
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


class Stepper:
    """The moves of the debugger, each from one place to the next."""

    def __init__(self, replay: Replay, is_equation: bool) -> None:
        self._replay, self._outline = replay, replay.outline
        self._is_equation = is_equation

    def start(self, frame_path: FramePath = ()) -> Place:
        """The first place in the body that `frame_path` leads to."""
        nodes = self._replay.frame(frame_path).body.nodes
        return self._arrive(frame_path, nodes[0], 0) if nodes else self._leave(frame_path)

    def settle(self, place: Place) -> Place:
        """Step through library code until a line of the user's is reached."""
        while place.node and not (self._is_equation or self._outline.is_on_a_line(place.node)):
            place = self.into(place.frame_path, place.node, 0)
        return place

    def over(self, frame_path: FramePath, node: Node, depth: int) -> Place:
        return self._past(frame_path, self._in_view(node, depth)[-1], depth)

    def into(self, frame_path: FramePath, first: Node, depth: int) -> Place:
        for node in self._in_view(first, depth):
            if not self._is_equation and len(self._outline.levels[node]) > depth + 1:
                return self._arrive(frame_path, node, depth + 1)
            if self._opens(frame_path, node):
                return self.start((*frame_path, (node, 0)))
        return self.over(frame_path, first, depth)

    def out(self, frame_path: FramePath, node: Node, depth: int) -> Place:
        """Leave the Python function, else the body. A loop is left after all of its steps."""
        if self._is_equation or not depth:
            return self._leave(frame_path)
        levels, call = self._outline.levels, self._outline.levels[node][depth].call
        while (later := self._outline.after(node)) and any(x.call is call for x in levels[later]):
            node = later
        return self._past(frame_path, node, depth - 1)

    def _in_view(self, node: Node, depth: int) -> list[Node]:
        return [node] if self._is_equation else self._outline.statement(node, depth)

    def _opens(self, frame_path: FramePath, node: Node) -> bool:
        is_worth_it = node.bodies if self._is_equation else node in self._outline.with_lines
        return bool(is_worth_it and self._replay.frame(frame_path).steps(node))

    def _arrive(self, frame_path: FramePath, node: Node, depth: int) -> Place:
        if self._is_equation:
            return Place(frame_path, node, len(self._outline.levels[node]) - 1, is_equation=True)
        return Place(frame_path, node, depth)

    def _past(self, frame_path: FramePath, last: Node, depth: int) -> Place:
        if node := self._outline.after(last):
            pairs = zip(self._outline.levels[last], self._outline.levels[node], strict=False)
            shared = sum(old.call is new.call for old, new in pairs)
            return self._arrive(frame_path, node, min(depth, max(shared - 1, 0)))
        if frame_path:
            holder, step = frame_path[-1]
            if step + 1 < self._replay.frame(frame_path[:-1]).steps(holder):
                return self.start((*frame_path[:-1], (holder, step + 1)))
        return self._leave(frame_path)

    def _leave(self, frame_path: FramePath) -> Place:
        if not frame_path:
            return END
        holder = frame_path[-1][0]
        return self._past(frame_path[:-1], holder, len(self._outline.levels[holder]) - 1)
