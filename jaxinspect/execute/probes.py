"""Finds the first step of a loop that meets a breakpoint, in one compiled program."""

from collections.abc import Callable, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from ..compat import jaxprs, silencing
from ..compat.jaxprs import Equation, Jaxpr, Literal
from ..compat.rewriting import scan_counts
from ..model import Body, Node
from .breakpoints import Breakpoint
from .frames import Frame

Watched = Callable[..., tuple[list[Any], Any]]
"""A body as a function, which also returns whether a breakpoint was met."""


class Probe:
    def __init__(self, breakpoints: Sequence[Breakpoint]) -> None:
        self._breakpoints = breakpoints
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
        eqn = frame.equation(node)
        body = self._bodies(node, eqn)["jaxpr" if node.op == "scan" else "body_jaxpr"][0]

        def search(fixed: Any, carry: Any, sliced: Any, start: Any, length: Any) -> Any:
            def advance(state: Any) -> Any:
                step, carry, _ = state
                row = length - 1 - step if eqn.params.get("reverse") else step
                results, is_met = body(*fixed, *carry, *[x[row] for x in sliced])
                return jnp.where(is_met, step, step + 1), results[: len(carry)], is_met

            state = start, carry, False
            return jax.lax.while_loop(lambda x: (x[0] < length) & ~x[2], advance, state)[0]

        return search

    def _bodies(self, node: Node, eqn: Equation) -> dict[str, list[Watched]]:
        bodies: dict[str, list[Watched]] = {}
        for body, (key, jaxpr) in zip(node.bodies, jaxprs.bodies_of(eqn), strict=True):
            bodies.setdefault(key, []).append(self._watched(body, jaxpr))
        return bodies

    def _watched(self, body: Body, closed: Jaxpr) -> Watched:
        jaxpr = jaxprs.open_jaxpr(closed)

        def run(*inputs: Any) -> tuple[list[Any], Any]:
            known = dict(zip(jaxpr.invars, inputs, strict=True))
            known.update(zip(jaxpr.constvars, getattr(closed, "consts", ()), strict=False))

            def read(atom: Any) -> Any:
                return (
                    np.asarray(atom.val, atom.aval.dtype) if type(atom) is Literal else known[atom]
                )

            is_met = jnp.asarray(False)
            for node, eqn in zip(body.nodes, jaxpr.eqns, strict=True):
                results, is_met_inside = self._apply(node, eqn, [*map(read, eqn.invars)])
                known.update(zip(eqn.outvars, results, strict=True))
                is_met |= is_met_inside
                for point in self._breakpoints:
                    is_met |= node in point._depths and point._holds(results)
            return [*map(read, jaxpr.outvars)], is_met

        return run

    def _apply(self, node: Node, eqn: Equation, operands: list[Any]) -> Any:
        if not any(node in point._around for point in self._breakpoints):
            if silencing.obstacle_of(eqn):  # A library's runtime check, in a branch not taken.
                return [jnp.zeros(x.aval.shape, x.aval.dtype) for x in eqn.outvars], False
            return silencing.apply(eqn, operands), False
        bodies = self._bodies(node, eqn)
        if node.op == "cond":
            return jax.lax.switch(operands[0], bodies["branches"], *operands[1:])
        if node.op == "scan":
            return _scan(eqn, bodies["jaxpr"][0], operands)
        if node.op == "while":
            return _while(eqn, bodies["cond_jaxpr"][0], bodies["body_jaxpr"][0], operands)
        [[call]] = bodies.values()
        return call(*operands)


def _scan(eqn: Equation, body: Watched, operands: list[Any]) -> tuple[list[Any], Any]:
    fixed, carried = scan_counts(eqn)

    def step(state: Any, rows: Any) -> Any:
        results, is_met = body(*operands[:fixed], *state[0], *rows)
        return (results[:carried], state[1] | is_met), results[carried:]

    state, sliced = (operands[fixed : fixed + carried], False), operands[fixed + carried :]
    options = {name: eqn.params[name] for name in ("length", "reverse")}
    (carry, is_met), stacked = jax.lax.scan(step, state, sliced, **options)
    return [*carry, *stacked], is_met


def _while(eqn: Equation, test: Watched, body: Watched, operands: list[Any]) -> Any:
    tested = eqn.params["cond_nconsts"]
    fixed = tested + eqn.params["body_nconsts"]

    def step(state: Any) -> Any:
        results, is_met = body(*operands[tested:fixed], *state[0])
        return results, state[1] | is_met

    state = operands[fixed:], False
    return jax.lax.while_loop(lambda x: test(*operands[:tested], *x[0])[0][0], step, state)
