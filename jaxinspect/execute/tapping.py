"""Rewrites a jaxpr so that it gives a small reading of chosen equations, at every loop step."""

from collections import defaultdict
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from ..compat import jaxprs, silencing
from ..compat.jaxprs import Equation, Jaxpr, Literal
from ..compat.rewriting import scan_counts
from .routes import Route


class Tap(NamedTuple):
    route: Route
    operands: Sequence[int]
    """The positions of those that it reads."""
    read: Callable[..., Any]
    """Takes `numpy` or `jax.numpy`, then those operands. Gives one array."""


Readings = dict[int, tuple[Any, Any]]
"""For each tap by its number, the array and whether it ran, with a leading axis for each loop."""
Taps = Sequence[tuple[int, Tap]]


class Tapping:
    """`unknown` is a scalar that callbacks' results are made from, to tell what needs them."""

    def __init__(self, unknown: Any, while_steps: int) -> None:
        self._unknown, self._while_steps = unknown, while_steps

    def body(
        self, closed: Jaxpr, inputs: Sequence[Any], taps: Taps, has_results: bool = True
    ) -> tuple[list[Any], Readings]:
        jaxpr = jaxprs.open_jaxpr(closed)
        known = dict(zip(jaxpr.invars, inputs, strict=True))
        known.update(zip(jaxpr.constvars, getattr(closed, "consts", ()), strict=False))
        by_position = defaultdict(list)
        for number, tap in taps:
            by_position[tap.route[0].position].append((number, tap))

        def read(atom: Any) -> Any:
            return np.asarray(atom.val, atom.aval.dtype) if type(atom) is Literal else known[atom]

        outvars = jaxpr.outvars if has_results else []
        readings: Readings = {}
        for eqn, here, is_needed in _plan(jaxpr.eqns, by_position, outvars):
            inner = [(number, tap) for number, tap in here if len(tap.route) > 1]
            for number, tap in () if inner else here:
                value = tap.read(jnp, *[read(eqn.invars[x]) for x in tap.operands])
                readings[number] = value, jnp.array(True)
            if inner:
                results, found = self._holder(eqn, [*map(read, eqn.invars)], inner, is_needed)
                readings |= found
            else:
                results = self._apply(eqn, [*map(read, eqn.invars)]) if is_needed else []
            known.update(zip(eqn.outvars, results, strict=False))
        return [*map(read, outvars)], readings

    def _apply(self, eqn: Equation, operands: list[Any]) -> list[Any]:
        if not silencing.obstacle_of(eqn):
            return silencing.apply(eqn, operands)
        blanks = [jnp.zeros(x.aval.shape, x.aval.dtype) for x in eqn.outvars]
        return [jax.lax.select(self._unknown, x, x) for x in blanks]

    def _holder(
        self, eqn: Equation, operands: list[Any], taps: Taps, has_results: bool
    ) -> tuple[list[Any], Readings]:
        def enter(index: int, *inputs: Any) -> tuple[list[Any], Readings]:
            inside = [
                (n, x._replace(route=x.route[1:])) for n, x in taps if x.route[0].body == index
            ]
            return self.body(
                bodies[index][1], inputs, inside, has_results or op in ("scan", "while")
            )

        op, bodies = eqn.primitive.name, jaxprs.bodies_of(eqn)
        chosen = taps[0][1].route[0].body or 0
        if op == "cond":
            return _cond([lambda *x, i=i: enter(i, *x) for i in range(len(bodies))], operands)
        if op == "scan":
            return _scan(eqn, lambda *x: enter(chosen, *x), operands)
        if op == "while":
            return self._while(eqn, lambda *x: enter(chosen, *x), operands)
        return enter(chosen, *operands)

    def _while(self, eqn: Equation, body: Any, operands: list[Any]) -> tuple[list[Any], Readings]:
        tested = eqn.params["cond_nconsts"]
        fixed = tested + eqn.params["body_nconsts"]

        def goes_on(state: Any) -> Any:
            return self.body(eqn.params["cond_jaxpr"], [*operands[:tested], *state[1]], ())[0][0]

        def advance(state: Any) -> Any:
            step, carry, rows = state
            carry, readings = body(*operands[tested:fixed], *carry)
            rows = jax.tree.map(lambda x, y: x.at[step].set(y, mode="drop"), rows, readings)
            return step + 1, carry, rows

        shapes = jax.eval_shape(body, *operands[tested:])[1]
        rows = jax.tree.map(lambda x: jnp.zeros((self._while_steps, *x.shape), x.dtype), shapes)
        _, carry, rows = jax.lax.while_loop(goes_on, advance, (0, operands[fixed:], rows))
        return carry, rows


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


def _cond(branches: list[Any], operands: list[Any]) -> tuple[list[Any], Readings]:
    shapes = {n: x for f in branches for n, x in jax.eval_shape(f, *operands[1:])[1].items()}
    blanks = jax.tree.map(lambda x: np.zeros(x.shape, x.dtype), shapes)

    def padded(branch: Any) -> Any:
        return lambda *inputs: ((found := branch(*inputs))[0], blanks | found[1])

    results, readings = jax.lax.switch(operands[0], [*map(padded, branches)], *operands[1:])
    return results, readings


def _scan(eqn: Equation, body: Any, operands: list[Any]) -> tuple[list[Any], Readings]:
    fixed, carried = scan_counts(eqn)

    def step(carry: Any, rows: Any) -> Any:
        results, readings = body(*operands[:fixed], *carry, *rows)
        return results[:carried], (results[carried:], readings)

    options = {name: eqn.params[name] for name in ("length", "reverse")}
    first, sliced = operands[fixed : fixed + carried], operands[fixed + carried :]
    carry, (stacked, readings) = jax.lax.scan(step, first, sliced, **options)
    in_order = jax.tree.map(lambda x: x[::-1], readings) if options["reverse"] else readings
    return [*carry, *stacked], in_order
