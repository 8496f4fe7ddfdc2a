"""Staging a jaxpr anew under a trace, with changes: its variables, and its control flow."""

from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from .jaxprs import Equation, Jaxpr, Literal, bodies_of, open_jaxpr
from .rewriting import CALLS, CUSTOM_CALLS, scan_counts

LOOPS = ("scan", "while")
PLAIN_CALLS = (*CALLS, *CUSTOM_CALLS, "remat2", "checkpoint")
"""Each runs its one body once, on its own operands."""
HOLDERS = (*PLAIN_CALLS, *LOOPS, "cond")
"""The primitives that `through` can open."""

Notes = dict[int, Any]
"""Arrays that a body gives beside its results. Each loop around it adds a leading axis, by step."""
Noted = tuple[list[Any], Notes]
Enter = Callable[..., Noted]
"""Takes the number of one of an equation's bodies, then that body's inputs."""


class Bindings:
    """The values of one jaxpr's variables."""

    def __init__(self, closed: Jaxpr, inputs: Sequence[Any]) -> None:
        self.jaxpr = open_jaxpr(closed)
        self._known = dict(zip(self.jaxpr.invars, inputs, strict=True))
        self._known.update(zip(self.jaxpr.constvars, getattr(closed, "consts", ()), strict=False))

    def read(self, atoms: Sequence[Any]) -> list[Any]:
        return [
            np.asarray(x.val, x.aval.dtype) if type(x) is Literal else self._known[x] for x in atoms
        ]

    def write(self, eqn: Equation, results: Sequence[Any]) -> None:
        self._known.update(zip(eqn.outvars, results, strict=False))


def through(
    eqn: Equation, enter: Enter, operands: Sequence[Any], while_rows: int | None = None
) -> Noted:
    """The same call, cond or loop around other bodies.

    A while loop keeps the notes of its first `while_rows` steps. With None, they must be flags,
    and it says whether any step raised each.
    """
    names = [name for name, _ in bodies_of(eqn)]
    bodies = [partial(enter, index) for index in range(len(names))]
    if eqn.primitive.name == "cond":
        return _cond(bodies, operands)
    if eqn.primitive.name == "scan":
        return _scan(eqn, bodies[0], operands)
    if eqn.primitive.name == "while":
        test, body = (bodies[names.index(name)] for name in ("cond_jaxpr", "body_jaxpr"))
        return _while(eqn, test, body, operands, while_rows)
    return bodies[0](*operands)


def where_running(lanes: Any, results: Sequence[Any], carry: Sequence[Any]) -> list[Any]:
    """Under vmap, a lane that has left a while loop keeps its carry."""
    if not np.ndim(lanes):
        return list(results)
    return [
        jnp.where(lanes.reshape(lanes.shape + (1,) * (new.ndim - lanes.ndim)), new, old)
        for new, old in zip(results, carry, strict=True)
    ]


def _cond(branches: Sequence[Enter], operands: Sequence[Any]) -> Noted:
    """The notes of a branch that is not taken are zeros."""
    types = {n: x for f in branches for n, x in jax.eval_shape(f, *operands[1:])[1].items()}
    blanks = jax.tree.map(lambda x: np.zeros(x.shape, x.dtype), types)

    def padded(branch: Enter, *inputs: Any) -> Noted:
        results, notes = branch(*inputs)
        return results, blanks | notes

    noted: Noted = jax.lax.switch(
        operands[0], [partial(padded, x) for x in branches], *operands[1:]
    )
    return noted


def _scan(eqn: Equation, body: Enter, operands: Sequence[Any]) -> Noted:
    fixed, carried = scan_counts(eqn)

    def step(carry: Any, rows: Any) -> Any:
        results, notes = body(*operands[:fixed], *carry, *rows)
        return results[:carried], (results[carried:], notes)

    first, sliced = [*operands[fixed : fixed + carried]], [*operands[fixed + carried :]]
    length, is_reversed = eqn.params["length"], eqn.params["reverse"]
    carry, (stacked, notes) = jax.lax.scan(step, first, sliced, length, is_reversed)
    return [*carry, *stacked], jax.tree.map(lambda x: x[::-1], notes) if is_reversed else notes


def _while(
    eqn: Equation, test: Enter, body: Enter, operands: Sequence[Any], rows: int | None
) -> Noted:
    tested = eqn.params["cond_nconsts"]
    fixed = tested + eqn.params["body_nconsts"]

    def lanes_of(carry: Any) -> Any:
        return test(*operands[:tested], *carry)[0][0]

    def advance(state: Any) -> Any:
        step, carry, kept = state
        results, notes = body(*operands[tested:fixed], *carry)
        kept = jax.tree.map(
            lambda x, y: x.at[step].set(y, mode="drop") if rows else x | y, kept, notes
        )
        return step + 1, where_running(lanes_of(carry), results, carry), kept

    types = jax.eval_shape(body, *operands[tested:])[1]
    blanks = jax.tree.map(lambda x: jnp.zeros((rows or 1, *x.shape), x.dtype), types)
    first = 0, [*operands[fixed:]], blanks
    _, carry, kept = jax.lax.while_loop(lambda x: jnp.any(lanes_of(x[1])), advance, first)
    return carry, kept
