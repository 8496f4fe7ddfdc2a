"""Finds the first step of a loop that meets a breakpoint, in one compiled program."""

from collections.abc import Callable, Sequence
from functools import partial, reduce
from operator import or_
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from ..hooks.replaying import replaying
from ..jaxpr import side_effects
from ..jaxpr.interpreter import WithAux, interpret, rebuild_control_flow, zeros_like_results
from ..jaxpr.jaxprs import Equation, Jaxpr
from ..model import Node
from .breakpoints import Watch
from .frames import Frame
from .masks import guarded_nodes


class Probe:
    def __init__(self, watches: Sequence[Watch]) -> None:
        self._watches = watches
        self._programs: dict[Node, Callable[..., Any] | None] = {}

    def first_step(self, frame: Frame, node: Node, start: int) -> int:
        """No step from `start` up to the one returned meets a breakpoint."""
        loop = frame.loop(node)
        if node not in self._programs:
            self._programs[node] = jax.jit(self._searcher(frame, node))
        if (program := self._programs[node]) is None:
            return start
        operands = [frame.value(value) for value in node.inputs]
        fixed = operands[loop.operand_of(0) : loop.carried.start]
        arguments = fixed, list(loop.carry_at(start)), operands[loop.carried.stop :]
        try:
            with replaying(frame.x64):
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
        if any(node in watch.around for watch in self._watches):
            return rebuild_control_flow(eqn, partial(self._enter, node), operands)
        if side_effects.obstacle_of(eqn):  # A library's runtime check, in a branch not taken.
            return zeros_like_results(eqn), {}
        return side_effects.apply_without_effects(eqn, operands), {}
