"""Runs on to the next breakpoint."""

from collections.abc import Sequence
from typing import Any

import numpy as np

from ..hooks.replaying import replaying
from ..model import Node
from ..model.progress import Progress, silent
from .breakpoints import Watch
from .frames import Frame, UnavailableError
from .masks import is_hidden
from .places import END, Place, Replay, Trail
from .probes import Probe

_FEW_STEPS = 8
"""So few are quicker to visit than to compile a search for."""


class Search:
    """It keeps what it compiles, so it lasts for as long as the breakpoints stay the same."""

    def __init__(self, replay: Replay, watches: Sequence[Watch]) -> None:
        self._replay, self._outline = replay, replay.outline
        self._watches = list(watches)
        self._probe = Probe(self._watches)
        self._progress: Progress = silent

    def after(self, place: Place, is_first_move: bool, progress: Progress) -> Place:
        """A condition may hold right at `place`, since what stands there has yet to run."""
        trail, node = place.trail, place.node
        if node is None or not self._watches:
            return END
        self._progress = progress
        is_tested = any(x.test and x.text == place.reason for x in self._watches)
        ahead = [
            x
            for x in self._watches
            if (not is_tested if x.test else is_first_move)
            or (x.is_line and x.depths.get(node, 0) > place.depth)
        ]
        found = self._at(trail, node, ahead) or self._along(trail, self._outline.after(node))
        while trail and not found:
            (holder, step), trail = trail[-1], trail[:-1]
            found = self._inside(trail, holder, step + 1)
            found = found or self._along(trail, self._outline.after(holder))
        return found or END

    def _along(self, trail: Trail, node: Node | None) -> Place | None:
        while node:
            if found := self._at(trail, node, self._watches):
                return found
            node = self._outline.after(node)
        return None

    def _at(self, trail: Trail, node: Node, watches: Sequence[Watch]) -> Place | None:
        """A place comes before what it holds, and a condition on its results after that."""
        watching = sorted((x for x in watches if node in x.depths), key=lambda x: x.depths[node])
        watch = next((x for x in watching if x.test is None), None)
        if watch is None:
            if found := self._inside(trail, node, 0):
                return found
            watch = next((x for x in watching if self._is_met(trail, node, x)), None)
        if watch is None:
            return None
        return Place(
            trail, node, watch.depths[node], not watch.is_line, watch.text, watch.library_line
        )

    def _is_met(self, trail: Trail, node: Node, watch: Watch) -> bool:
        self._progress(f"Looking for {watch.text}", node.id / len(self._outline.graph.nodes))
        frame = self._replay.frame(trail)
        try:
            results = [frame.value(value) for value in node.outputs]
        except UnavailableError:
            return False
        with replaying(frame.x64):
            if not watch.holds(results):
                return False
            return not (watch.skips_masked and _is_masked(frame, node, results, watch))

    def _inside(self, trail: Trail, holder: Node, first: int) -> Place | None:
        if not any(holder in watch.around for watch in self._watches):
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


def _is_masked(frame: Frame, node: Node, results: Sequence[Any], watch: Watch) -> bool:
    """Whether no result would change if ones stood in place of the bad numbers."""
    assert watch.test
    repaired = {
        value: np.where(watch.test(array), 1, array).astype(array.dtype)
        for value, array in zip(node.outputs, results, strict=True)
        if watch.holds([array])
    }
    try:
        return bool(is_hidden(frame, node, repaired))
    except UnavailableError:
        return False
