"""Finds the next place where a breakpoint is met. A long loop is searched by a compiled program."""

from collections.abc import Callable, Sequence
from functools import partial, reduce
from operator import or_
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from ..hooks.replaying import replaying
from ..jaxpr import side_effects
from ..jaxpr.interpreter import (
    REBUILDABLE,
    WithAux,
    interpret,
    rebuild_control_flow,
    zeros_like_results,
)
from ..jaxpr.jaxprs import Equation, Jaxpr
from ..model import Node
from ..model.primitives import MAPS
from ..model.progress import Progress, silent
from .breakpoints import Watchpoint
from .frames import Frame, UnavailableError
from .masks import guarded_nodes, is_hidden
from .places import END, FramePath, Place, Replay

_FEW_STEPS = 8
"""Up to this many steps are quicker to visit than to compile a search for."""


class Search:
    """A search for one set of breakpoints. It caches what it compiles."""

    def __init__(self, replay: Replay, watches: Sequence[Watchpoint]) -> None:
        self._replay, self._outline = replay, replay.outline
        self._watches = list(watches)
        self._probe = Probe(self._watches)
        self._progress: Progress = silent

    def after(self, place: Place, is_first_move: bool, progress: Progress) -> Place:
        """The next place that meets a breakpoint. It may be `place`, whose node has yet to run."""
        frame_path, node = place.frame_path, place.node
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
        found = self._at(frame_path, node, ahead) or self._along(
            frame_path, self._outline.after(node)
        )
        while frame_path and not found:
            (holder, step), frame_path = frame_path[-1], frame_path[:-1]
            found = self._inside(frame_path, holder, step + 1)
            found = found or self._along(frame_path, self._outline.after(holder))
        return found or END

    def _along(self, frame_path: FramePath, node: Node | None) -> Place | None:
        while node:
            if found := self._at(frame_path, node, self._watches):
                return found
            node = self._outline.after(node)
        return None

    def _at(self, frame_path: FramePath, node: Node, watches: Sequence[Watchpoint]) -> Place | None:
        """Check one node: a breakpoint on it, then its bodies, then conditions on its results."""
        watching = sorted((x for x in watches if node in x.depths), key=lambda x: x.depths[node])
        watch = next((x for x in watching if x.test is None), None)
        if watch is None:
            if found := self._inside(frame_path, node, 0):
                return found
            watch = next((x for x in watching if self._is_met(frame_path, node, x)), None)
        if watch is None:
            return None
        return Place(
            frame_path, node, watch.depths[node], not watch.is_line, watch.text, watch.library_line
        )

    def _is_met(self, frame_path: FramePath, node: Node, watch: Watchpoint) -> bool:
        self._progress(f"Looking for {watch.text}", node.id / len(self._outline.graph.nodes))
        frame = self._replay.frame(frame_path)
        try:
            results = [frame.value(value) for value in node.outputs]
        except UnavailableError:
            return False
        with replaying(frame.context):
            if not watch.holds(results):
                return False
            return not (watch.skips_masked and _is_masked(frame, node, results, watch))

    def _inside(self, frame_path: FramePath, holder: Node, first: int) -> Place | None:
        if not any(holder in watch.around for watch in self._watches):
            return None
        frame = self._replay.frame(frame_path)
        step, steps = first, frame.steps(holder)
        while step < steps:
            if steps > 1:
                self._progress(f"Searching the steps of {holder.call.name}", step / steps)
            inner = (*frame_path, (holder, step))
            if found := self._along(inner, next(iter(self._replay.frame(inner).body.nodes), None)):
                return found
            step += 1
            if steps - step > _FEW_STEPS:
                step = self._probe.first_step(frame, holder, step)
        return None


def _is_masked(frame: Frame, node: Node, results: Sequence[Any], watch: Watchpoint) -> bool:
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


class Probe:
    """Compiles a search for each loop, in place of visiting its steps one at a time."""

    def __init__(self, watches: Sequence[Watchpoint]) -> None:
        self._watches = watches
        self._programs: dict[Node, Callable[..., Any] | None] = {}

    def first_step(self, frame: Frame, node: Node, start: int) -> int:
        """The first step from `start` on that may meet a breakpoint."""
        if frame.shard_axes:
            return start
        loop = frame.loop(node)
        if node not in self._programs:
            self._programs[node] = jax.jit(self._searcher(frame, node))
        if (program := self._programs[node]) is None:
            return start
        operands = [frame.value(value) for value in node.inputs]
        fixed = operands[loop.operand_of(0) : loop.carried.start]
        arguments = fixed, list(loop.carry_at(start)), operands[loop.carried.stop :]
        try:
            with replaying(frame.context):
                return int(program(*arguments, np.int32(start), np.int32(loop.length)))
        except Exception:  # Such as a condition that needs NumPy. Each step is then visited.
            self._programs[node] = None
            return start

    def _searcher(self, frame: Frame, node: Node) -> Callable[..., Any]:
        eqn, body = frame.equation(node), frame.loop(node).body

        def search(fixed: Any, carry: Any, sliced: Any, start: Any, length: Any) -> Any:
            def advance(state: Any) -> Any:
                step, carry, _ = state
                row = length - 1 - step if eqn.params.get("reverse") else step
                rows = [x[row] for x in sliced]
                results, aux = self._enter(node, -1, body, [*fixed, *carry, *rows])
                is_met = aux[node.id]
                return jnp.where(is_met, step, step + 1), results[: len(carry)], is_met

            state = start, carry, False
            return jax.lax.while_loop(lambda x: (x[0] < length) & ~x[2], advance, state)[0]

        return search

    def _enter(self, holder: Node, index: int, jaxpr: Jaxpr, inputs: Sequence[Any]) -> WithAux:
        """One body's results, and under its holder's id, whether a breakpoint was met in it."""
        body = holder.bodies[index]
        guarded = guarded_nodes(body)  # A bad number that gets past a selection is met there.

        def rule(position: int, eqn: Equation, operands: list[Any]) -> WithAux:
            node = body.nodes[position]
            results, aux = self._apply(node, eqn, operands)
            for watch in self._watches:
                if node in watch.depths and not (watch.skips_masked and node in guarded):
                    aux = {node.id: jnp.any(aux.get(node.id, False)) | watch.holds(results)}
            return results, aux

        results, aux = interpret(jaxpr, inputs, rule)
        return results, {holder.id: reduce(or_, map(jnp.any, aux.values()), jnp.asarray(False))}

    def _apply(self, node: Node, eqn: Equation, operands: list[Any]) -> WithAux:
        if node.op in REBUILDABLE and any(node in watch.around for watch in self._watches):
            return rebuild_control_flow(eqn, partial(self._enter, node), operands)
        if side_effects.obstacle_of(eqn):  # A library's runtime check, in a branch not taken.
            return zeros_like_results(eqn), {}
        # It cannot look inside a `shard_map`, but a NaN that matters shows in the results.
        may_be_met = any(node in x.around and not x.skips_masked for x in self._watches)
        aux = {node.id: jnp.asarray(True)} if may_be_met and node.op in MAPS else {}
        return side_effects.apply_without_effects(eqn, operands), aux
