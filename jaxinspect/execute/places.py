"""Where in a run something happens, and the way to the frame that has its values."""

from collections.abc import Callable
from typing import Any, NamedTuple

from ..model import Node, Value
from .frames import LOOPS, Frame, UnavailableError
from .outline import Outline
from .runs import Run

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


END = Place((), None)


class NotReachedError(LookupError):
    """A value that this run has not got. Its text says why."""


class Replay:
    """Only the frames along the latest trail are kept, with their shared, bounded memory."""

    def __init__(self, run: Run) -> None:
        self.run = run
        self._frames = [run.frame()]
        self.outline = Outline(run.graph)

    def forget(self) -> None:
        """Free the arrays that were computed."""
        self._frames = []

    def frame(self, trail: Trail) -> Frame:
        frames = self._frames = self._frames or [self.run.frame()]
        for depth, (node, step) in enumerate(trail, 1):
            if depth == len(frames) or (frames[depth].node, frames[depth].step) != (node, step):
                frames[depth:] = [frames[depth - 1].enter(node, step)]
        return frames[len(trail)]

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
        return self.frame(self.trail_to(value, step_of)).value(value)

    def _why_closed(self, frame: Frame, node: Node) -> str:
        try:
            if node.op in LOOPS and not frame.loop(node).length:
                return f"It is in {_named(node)}, which ran no step."
            if node.op == "cond":
                frame.value(node.inputs[0])
        except UnavailableError as error:
            return str(error)
        return f"It is in {_named(node)}, which is replayed only as a whole."


def _named(node: Node) -> str:
    return f"the {node.op}" + (f" at {node.location}" if node.location else "")
