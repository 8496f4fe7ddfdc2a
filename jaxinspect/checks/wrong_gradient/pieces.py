"""The function and the rule, each cut out of their transcript as a program."""

from collections.abc import Callable, Mapping, Sequence
from copy import copy
from dataclasses import replace
from functools import cached_property
from typing import Any

import jax
import numpy as np

from ...hooks.rules import Rule
from ...jaxpr import jaxprs, silencing
from ...jaxpr.jaxprs import Equation, Var
from ...runtime.keys import is_key
from .formulas import Formula, NoFormulaError

Point = Mapping[Var, Any]


class Piece:
    """The equations that some results depend on."""

    def __init__(self, rule: Rule, results: Sequence[Var]) -> None:
        self.results = list(results)
        needed = dict.fromkeys(results)
        self.eqns: list[Equation] = []
        for eqn in reversed(rule.transcript.eqns):
            if any(var in needed for var in eqn.outvars):
                self.eqns.insert(0, eqn)
                needed |= dict.fromkeys(eqn.invars)
        made = {var for eqn in self.eqns for var in eqn.outvars}
        self.inputs = [var for var in needed if var not in made]
        self.constants = {x: y for x, y in rule.transcript.constants.items() if x in needed}

    @property
    def obstacle(self) -> str | None:
        return next(filter(None, map(silencing.obstacle_of, self.eqns)), None)

    def ops(self, after: Sequence[Var] | None = None) -> set[str]:
        """Its operations, nested ones too. With `after`, only those that depend on these."""
        reached = {*(self.inputs if after is None else after)}
        return _ops_after(self.eqns, reached)

    def __call__(self, point: Point) -> list[Any]:
        known = {**self.constants, **point}
        arrays = [_typed(known[var], var.aval) for var in self.inputs]
        return [np.asarray(x, np.float64) for x in self._compiled(*arrays)]

    @cached_property
    def _compiled(self) -> Callable[..., list[Any]]:
        def run(*arrays: Any) -> list[Any]:
            known = dict(zip(self.inputs, arrays, strict=True))
            for eqn in self.eqns:
                results = silencing.apply(eqn, [known[var] for var in eqn.invars])
                known.update(zip(eqn.outvars, results, strict=True))
            return [known[var] for var in self.results]

        return jax.jit(run)


def restated(rule: Rule, formula: Formula, names: Sequence[str]) -> Rule:
    """The rule with a formula in place of its function, if that gives the same results."""
    point = {var: source.array for var, source in rule.sources.items()}
    if any(point.get(var) is None for var in rule.operands):
        return rule
    function = jax.jit(lambda *x: jax.tree.leaves(formula(dict(zip(names, x, strict=True)))))
    try:
        [eqn] = jax.make_jaxpr(function)(*[jaxprs.struct_of(x.aval) for x in rule.operands]).eqns
    except (NoFormulaError, TypeError, ValueError):
        return rule
    transcript = copy(rule.transcript)
    transcript.eqns = [*transcript.eqns, eqn.replace(invars=rule.operands)]
    other = replace(rule, transcript=transcript, results=eqn.outvars)
    if [x.aval.shape for x in other.results] != [x.aval.shape for x in rule.results]:
        return rule
    pairs = zip(Piece(rule, rule.results)(point), Piece(other, other.results)(point), strict=True)
    return other if all(np.allclose(x, y, 1e-4) for x, y in pairs) else rule


def _typed(value: Any, aval: Any) -> Any:
    return value if is_key(aval) else np.asarray(value).astype(aval.dtype)


def _ops_after(eqns: Sequence[Equation], reached: set[Any]) -> set[str]:
    ops = set()
    for eqn in eqns:
        flags = [type(x) is not jaxprs.Literal and x in reached for x in eqn.invars]
        if not any(flags):
            continue
        ops.add(eqn.primitive.name)
        reached.update(eqn.outvars)
        for _, body in jaxprs.bodies_of(eqn):
            inner = jaxprs.open_jaxpr(body)
            passed = zip(reversed(inner.invars), reversed(flags), strict=False)
            ops |= _ops_after(inner.eqns, {var for var, flag in passed if flag})
    return ops
