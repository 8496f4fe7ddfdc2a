"""Rewrites a jaxpr so that it gives a small reading of chosen equations, at every loop step."""

from collections import defaultdict
from collections.abc import Callable, Mapping, Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp

from ..jaxpr import jaxprs, side_effects
from ..jaxpr.dataflow import backward_slice
from ..jaxpr.interpreter import WithAux, interpret, rebuild_control_flow, zeros_like_results
from ..jaxpr.jaxprs import Equation, Jaxpr
from ..jaxpr.paths import EqnPath
from ..model.primitives import LOOPS


class Tap(NamedTuple):
    eqn_path: EqnPath
    operands: Sequence[int]
    """The positions of those that it reads."""
    read: Callable[..., Any]
    """Takes `numpy` or `jax.numpy`, then those operands. Gives one array."""


Numbered = Sequence[tuple[int, Tap]]
"""A tap's auxiliary output, under its number, is its array and whether it ran."""


class Tapping:
    """`unknown` is a scalar that callbacks' results are made from, to tell what needs them."""

    def __init__(self, unknown: Any, rows: Mapping[int, int]) -> None:
        """`rows` has, by the `id` of each while loop, how many of its steps to keep."""
        self._unknown, self._rows = unknown, rows

    def body(
        self, closed: Jaxpr, inputs: Sequence[Any], taps: Numbered, has_results: bool = True
    ) -> WithAux:
        """Evaluate only what the taps need, and with `has_results`, what the outputs need."""
        jaxpr = jaxprs.open_jaxpr(closed)
        by_position = defaultdict(list)
        wanted = [*jaxpr.outvars] if has_results else []
        for number, tap in taps:
            first = tap.eqn_path[0]
            by_position[first.position].append((number, tap))
            invars = jaxpr.eqns[first.position].invars
            wanted += invars if len(tap.eqn_path) > 1 else [invars[x] for x in tap.operands]
        needed = set(backward_slice(jaxpr.eqns, wanted).positions)

        def rule(position: int, eqn: Equation, operands: list[Any]) -> WithAux:
            here = by_position.get(position, [])
            if here and len(here[0][1].eqn_path) > 1:
                return self._enter(eqn, operands, here, position in needed)
            aux = {
                number: (tap.read(jnp, *[operands[x] for x in tap.operands]), jnp.array(True))
                for number, tap in here
            }
            return self._apply(eqn, operands) if position in needed else [], aux

        results, aux = interpret(closed, inputs, rule, only=needed.union(by_position))
        return results if has_results else [], aux

    def _apply(self, eqn: Equation, operands: list[Any]) -> list[Any]:
        if not side_effects.obstacle_of(eqn):
            return side_effects.apply_without_effects(eqn, operands)
        return [jax.lax.select(self._unknown, x, x) for x in zeros_like_results(eqn)]

    def _enter(
        self, eqn: Equation, operands: list[Any], taps: Numbered, has_results: bool
    ) -> WithAux:
        has_results |= eqn.primitive.name in LOOPS

        def evaluate_body(index: int, body: Jaxpr, inputs: Sequence[Any]) -> WithAux:
            inside = [
                (n, x._replace(eqn_path=x.eqn_path[1:]))
                for n, x in taps
                if x.eqn_path[0].body == index
            ]
            return self.body(body, inputs, inside, has_results)

        return rebuild_control_flow(eqn, evaluate_body, operands, self._rows.get(id(eqn)))
