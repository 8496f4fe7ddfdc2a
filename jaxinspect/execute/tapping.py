"""Rewrites a jaxpr so that it gives a small reading of chosen equations, at every loop step."""

from collections import defaultdict
from collections.abc import Callable, Mapping, Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp

from ..jaxpr import jaxprs, silencing
from ..jaxpr.jaxprs import Equation, Jaxpr, Literal
from ..jaxpr.restaging import LOOPS, Bindings, Noted, Notes, through
from .routes import Route


class Tap(NamedTuple):
    route: Route
    operands: Sequence[int]
    """The positions of those that it reads."""
    read: Callable[..., Any]
    """Takes `numpy` or `jax.numpy`, then those operands. Gives one array."""


Numbered = Sequence[tuple[int, Tap]]
"""A tap's note, under its number, is its array and whether it ran."""


class Tapping:
    """`unknown` is a scalar that callbacks' results are made from, to tell what needs them."""

    def __init__(self, unknown: Any, rows: Mapping[int, int]) -> None:
        """`rows` has, by the `id` of each while loop, how many of its steps to keep."""
        self._unknown, self._rows = unknown, rows

    def body(
        self, closed: Jaxpr, inputs: Sequence[Any], taps: Numbered, has_results: bool = True
    ) -> Noted:
        known = Bindings(closed, inputs)
        by_position = defaultdict(list)
        for number, tap in taps:
            by_position[tap.route[0].position].append((number, tap))
        outvars = known.jaxpr.outvars if has_results else []
        notes: Notes = {}
        for eqn, here, is_needed in _plan(known.jaxpr.eqns, by_position, outvars):
            if here and len(here[0][1].route) > 1:
                results, inner = self._holder(eqn, known.read(eqn.invars), here, is_needed)
                known.write(eqn, results)
                notes |= inner
                continue
            for number, tap in here:
                operands = known.read([eqn.invars[x] for x in tap.operands])
                notes[number] = tap.read(jnp, *operands), jnp.array(True)
            if is_needed:
                known.write(eqn, self._apply(eqn, known.read(eqn.invars)))
        return known.read(outvars), notes

    def _apply(self, eqn: Equation, operands: list[Any]) -> list[Any]:
        if not silencing.obstacle_of(eqn):
            return silencing.apply(eqn, operands)
        blanks = [jnp.zeros(x.aval.shape, x.aval.dtype) for x in eqn.outvars]
        return [jax.lax.select(self._unknown, x, x) for x in blanks]

    def _holder(
        self, eqn: Equation, operands: list[Any], taps: Numbered, has_results: bool
    ) -> Noted:
        bodies = jaxprs.bodies_of(eqn)
        has_results |= eqn.primitive.name in LOOPS

        def enter(index: int, *inputs: Any) -> Noted:
            inside = [
                (n, x._replace(route=x.route[1:])) for n, x in taps if x.route[0].body == index
            ]
            return self.body(bodies[index][1], inputs, inside, has_results)

        return through(eqn, enter, operands, self._rows.get(id(eqn)))


def _plan(eqns: Sequence[Equation], taps: dict[int, Any], outvars: Sequence[Any]) -> list[Any]:
    """The equations that matter, each with its taps and whether its results are needed."""
    needed = {x for x in outvars if type(x) is not Literal}
    plan = []
    for position in reversed(range(len(eqns))):
        eqn, here = eqns[position], taps.get(position, ())
        is_needed = not needed.isdisjoint(eqn.outvars)
        if is_needed or here:
            is_whole = is_needed or len(here[0][1].route) > 1
            atoms = eqn.invars if is_whole else [eqn.invars[x] for x in here[0][1].operands]
            needed.update(x for x in atoms if type(x) is not Literal)
            plan.append((eqn, here, is_needed))
    return plan[::-1]
