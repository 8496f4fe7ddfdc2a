"""Runs on to the next breakpoint."""

from collections.abc import Sequence

from ..compat.silencing import replaying
from ..model import Node
from ..model.progress import Progress, silent
from .breakpoints import Breakpoint
from .frames import UnavailableError
from .places import END, Place, Replay, Trail
from .probes import Probe

_FEW_STEPS = 8
"""So few are quicker to visit than to compile a search for."""


class Search:
    """It keeps what it compiles, so it lasts for as long as the breakpoints stay the same."""

    def __init__(self, replay: Replay, breakpoints: Sequence[Breakpoint]) -> None:
        self._replay, self._outline = replay, replay.outline
        self._breakpoints = list(breakpoints)
        self._probe = Probe(self._breakpoints)
        self._progress: Progress = silent

    def after(self, place: Place, is_first_move: bool, progress: Progress) -> Place:
        """A condition may hold right at `place`, since what stands there has yet to run."""
        trail, node = place.trail, place.node
        if node is None or not self._breakpoints:
            return END
        self._progress = progress
        is_tested = any(x._test and x.text == place.reason for x in self._breakpoints)
        ahead = [
            x
            for x in self._breakpoints
            if (not is_tested if x._test else is_first_move)
            or (x._is_line and x._depths.get(node, 0) > place.depth)
        ]
        found = self._at(trail, node, ahead) or self._along(trail, self._outline.after(node))
        while trail and not found:
            (holder, step), trail = trail[-1], trail[:-1]
            found = self._inside(trail, holder, step + 1)
            found = found or self._along(trail, self._outline.after(holder))
        return found or END

    def _along(self, trail: Trail, node: Node | None) -> Place | None:
        while node:
            if found := self._at(trail, node, self._breakpoints):
                return found
            node = self._outline.after(node)
        return None

    def _at(self, trail: Trail, node: Node, breakpoints: Sequence[Breakpoint]) -> Place | None:
        """A place comes before what it holds, and a condition on its results after that."""
        watching = sorted(
            (x for x in breakpoints if node in x._depths), key=lambda x: x._depths[node]
        )
        point = next((x for x in watching if x._test is None), None)
        if point is None:
            if found := self._inside(trail, node, 0):
                return found
            point = next((x for x in watching if self._is_met(trail, node, x)), None)
        if point is None:
            return None
        return Place(trail, node, point._depths[node], not point._is_line, point.text)

    def _is_met(self, trail: Trail, node: Node, point: Breakpoint) -> bool:
        self._progress(f"Looking for {point.text}", node.id / len(self._outline.graph.nodes))
        frame = self._replay.frame(trail)
        try:
            results = [frame.value(value) for value in node.outputs]
        except UnavailableError:
            return False
        with replaying(frame.x64):
            return bool(point._holds(results))

    def _inside(self, trail: Trail, holder: Node, first: int) -> Place | None:
        if not any(holder in point._around for point in self._breakpoints):
            return None
        frame = self._replay.frame(trail)
        step, steps = first, frame.steps(holder)
        while step < steps:
            if steps > 1:
                self._progress(f"Searching the steps of {holder.call.name}", step / steps)
            inner = (*trail, (holder, step))
            if found := self._along(inner, next(iter(self._replay.frame(inner).body.nodes), None)):
                return found
            step += 1
            if steps - step > _FEW_STEPS:
                step = self._probe.first_step(frame, holder, step)
        return None
