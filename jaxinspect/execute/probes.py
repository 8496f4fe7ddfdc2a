"""Finds the first step of a loop that meets a breakpoint, in one compiled program."""

from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from ..jaxpr import jaxprs, silencing
from ..jaxpr.jaxprs import Equation
from ..jaxpr.restaging import Bindings, Noted, through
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
            with silencing.replaying(frame.x64):
                return int(program(*arguments, np.int32(start), np.int32(loop.length)))
        except Exception:  # Such as a condition that needs NumPy. Each step is then visited.
            self._programs[node] = None
            return start

    def _searcher(self, frame: Frame, node: Node) -> Callable[..., Any]:
        eqn, body = frame.equation(node), frame.loop(node).body
        number = next(n for n, (_, x) in enumerate(jaxprs.bodies_of(eqn)) if x is body)

        def search(fixed: Any, carry: Any, sliced: Any, start: Any, length: Any) -> Any:
            def advance(state: Any) -> Any:
                step, carry, _ = state
                row = length - 1 - step if eqn.params.get("reverse") else step
                rows = [x[row] for x in sliced]
                results, notes = self._enter(node, eqn, number, *fixed, *carry, *rows)
                is_met = notes[node.id]
                return jnp.where(is_met, step, step + 1), results[: len(carry)], is_met

            state = start, carry, False
            return jax.lax.while_loop(lambda x: (x[0] < length) & ~x[2], advance, state)[0]

        return search

    def _enter(self, holder: Node, holding: Equation, number: int, *inputs: Any) -> Noted:
        """One body's results, and under its holder's id, whether a breakpoint was met in it."""
        body, known = holder.bodies[number], Bindings(jaxprs.bodies_of(holding)[number][1], inputs)
        # A bad number that gets past a selection is met there.
        guarded, is_met = guarded_nodes(body), jnp.asarray(False)
        for node, eqn in zip(body.nodes, known.jaxpr.eqns, strict=True):
            results, notes = self._apply(node, eqn, known.read(eqn.invars))
            known.write(eqn, results)
            is_met |= jnp.any(notes.get(node.id, False))
            for watch in self._watches:
                if node in watch.depths and not (watch.skips_masked and node in guarded):
                    is_met |= watch.holds(results)
        return known.read(known.jaxpr.outvars), {holder.id: is_met}

    def _apply(self, node: Node, eqn: Equation, operands: list[Any]) -> Noted:
        if any(node in watch.around for watch in self._watches):
            return through(eqn, partial(self._enter, node, eqn), operands)
        if silencing.obstacle_of(eqn):  # A library's runtime check, in a branch not taken.
            return [jnp.zeros(x.aval.shape, x.aval.dtype) for x in eqn.outvars], {}
        return silencing.apply(eqn, operands), {}
