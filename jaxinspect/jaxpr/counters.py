"""Finds the whole numbers that a jaxpr advances on their own, such as an optimiser's step count."""

import operator
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import numpy as np

from .jaxprs import Atom, Jaxpr, Literal, open_jaxpr

_MOST_OPERATIONS = 16
_RULES: dict[str, Callable[..., int]] = {
    **{name: getattr(operator, name) for name in ("add", "sub", "lt", "le", "gt", "ge", "eq")},
    "min": min,
    "max": max,
    "select_n": lambda which, *cases: cases[min(max(which, 0), len(cases) - 1)],
    "convert_element_type": int,
}


class Formula(NamedTuple):
    """A scalar as a function of at most one argument."""

    argument: int | None
    of: Callable[[int], int]
    operations: int = 0


def counters_of(jaxpr: Jaxpr) -> dict[int, Formula]:
    """By position, the scalar results that follow from one argument of their own type alone."""
    inner = open_jaxpr(jaxpr)
    given = [Formula(n, int) if _is_whole(x.aval) else None for n, x in enumerate(inner.invars)]
    results = enumerate(zip(inner.outvars, _formulas(jaxpr, given), strict=True))
    return {
        n: formula
        for n, (result, formula) in results
        if formula and formula.argument is not None
        if inner.invars[formula.argument].aval.dtype == result.aval.dtype
    }


def _formulas(jaxpr: Jaxpr, given: Sequence[Formula | None]) -> list[Formula | None]:
    inner = open_jaxpr(jaxpr)
    known: dict[Atom, Formula | None] = dict(zip(inner.invars, given, strict=True))

    def formula_of(atom: Atom) -> Formula | None:
        if not isinstance(atom, Literal):
            return known.get(atom)
        return _constant(int(atom.val)) if _is_whole(atom.aval) else None

    for eqn in inner.eqns:
        name = eqn.primitive.name
        if name == "jit" and any(operands := [*map(formula_of, eqn.invars)]):
            known.update(zip(eqn.outvars, _formulas(eqn.params["jaxpr"], operands), strict=True))
        elif name in _RULES and _is_whole(aval := eqn.outvars[0].aval):
            known[eqn.outvars[0]] = _applied(_RULES[name], [*map(formula_of, eqn.invars)], aval)
    return [*map(formula_of, inner.outvars)]


def _constant(value: int) -> Formula:
    return Formula(None, lambda _: value)


def _applied(rule: Callable[..., int], found: list[Formula | None], aval: Any) -> Formula | None:
    operands = [x for x in found if x]
    arguments = {x.argument for x in operands} - {None}
    operations = 1 + sum(x.operations for x in operands)
    if len(operands) < len(found) or len(arguments) > 1 or operations > _MOST_OPERATIONS:
        return None
    parts, fit = [x.of for x in operands], _fitting(aval.dtype)
    return Formula(
        min(arguments, default=None),  # type: ignore[type-var]
        lambda value: fit(rule(*[part(value) for part in parts])),
        operations,
    )


def _fitting(dtype: np.dtype[Any]) -> Callable[[int], int]:
    """XLA's integers wrap around."""
    if dtype.kind == "b":
        return bool
    least, span = int(np.iinfo(dtype).min), 256**dtype.itemsize
    return lambda value: (value - least) % span + least


def _is_whole(aval: Any) -> bool:
    dtype = getattr(aval, "dtype", None)
    return isinstance(dtype, np.dtype) and dtype.kind in "biu" and aval.shape == ()
