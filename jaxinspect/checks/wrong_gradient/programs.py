"""A function and its derivative rule, each as a program that can be run on other operands."""

import ast
import inspect
import operator
import textwrap
from collections.abc import Callable, Mapping, Sequence
from copy import copy
from dataclasses import dataclass, replace
from functools import cached_property
from types import ModuleType
from typing import Any

import jax
import numpy as np

from ...hooks.rules import Rule
from ...jaxpr import jaxprs, side_effects
from ...jaxpr.bodies import bodies_of
from ...jaxpr.jaxprs import Equation, Var
from ...pysource.frames import Owner
from ...pysource.functions import closure_of, owner_of_function
from ...runtime.keys import is_key

_OPERATORS: dict[type, Callable[..., Any]] = {
    ast.Add: operator.add, ast.Sub: operator.sub, ast.Mult: operator.mul, ast.Div: operator.truediv,
    ast.Pow: operator.pow, ast.MatMult: operator.matmul, ast.USub: operator.neg,
    ast.Lt: operator.lt, ast.LtE: operator.le, ast.Gt: operator.gt, ast.GtE: operator.ge,
}  # fmt: skip
_PURE = ("jax.numpy", "jax.lax", "jax.nn", "jax.scipy")
OperandValues = Mapping[Var, Any]


class NoFormulaError(ValueError):
    """The function does more than arithmetic and calls of JAX's own functions."""


@dataclass(frozen=True)
class Formula:
    statements: Sequence[ast.stmt]
    outer: Mapping[str, Any]
    """The numbers and modules that it names."""

    @classmethod
    def of(cls, function: Any) -> "Formula | None":
        try:
            [definition] = ast.parse(textwrap.dedent(inspect.getsource(function))).body
        except (OSError, TypeError, SyntaxError, ValueError):
            return None
        if not isinstance(definition, ast.FunctionDef) or definition.name != function.__name__:
            return None
        named = {x: function.__globals__.get(x) for x in function.__code__.co_names}
        named |= closure_of(function)
        outer = {x: y for x, y in named.items() if isinstance(y, int | float | ModuleType)}
        return cls(definition.body, outer)

    def __call__(self, arguments: Mapping[str, Any]) -> Any:
        known = {**self.outer, **arguments}
        for statement in self.statements:
            match statement:
                case ast.Assign(targets=[ast.Name(id=name)], value=value):
                    known[name] = _value(value, known)
                case ast.Return(value=ast.expr() as value):
                    return _value(value, known)
                case ast.Expr(value=ast.Constant()):
                    continue
                case _:
                    break
        raise NoFormulaError


def _value(node: ast.expr, known: Mapping[str, Any]) -> Any:
    match node:
        case ast.Constant(value=int() | float() as number):
            return number
        case ast.Name(id=name) if name in known:
            return known[name]
        case ast.Tuple(elts=items):
            return tuple(_value(x, known) for x in items)
        case ast.UnaryOp(op=op, operand=operand) if type(op) in _OPERATORS:
            return _OPERATORS[type(op)](_value(operand, known))
        case (
            ast.BinOp(left=left, op=op, right=right)
            | ast.Compare(left=left, ops=[op], comparators=[right])
        ) if type(op) in _OPERATORS:
            return _OPERATORS[type(op)](_value(left, known), _value(right, known))
        case ast.Attribute(value=holder, attr=name):
            if isinstance(module := _value(holder, known), ModuleType) and name in vars(module):
                return vars(module)[name]
        case ast.Call(func=ast.Attribute(value=holder) as callee, args=args, keywords=[]):
            function = _value(callee, known)
            is_pure = _value(holder, known).__name__.startswith(_PURE)
            if is_pure and owner_of_function(function) is not Owner.USER:
                return function(*[_value(x, known) for x in args])
    raise NoFormulaError


class Subprogram:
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
        return next(filter(None, map(side_effects.obstacle_of, self.eqns)), None)

    def ops(self, after: Sequence[Var] | None = None) -> set[str]:
        """Its operations, nested ones too. With `after`, only those that depend on these."""
        reached = {*(self.inputs if after is None else after)}
        return _ops_after(self.eqns, reached)

    def __call__(self, point: OperandValues) -> list[Any]:
        known = {**self.constants, **point}
        arrays = [_typed(known[var], var.aval) for var in self.inputs]
        return [np.asarray(x, np.float64) for x in self._compiled(*arrays)]

    @cached_property
    def _compiled(self) -> Callable[..., list[Any]]:
        def run(*arrays: Any) -> list[Any]:
            known = dict(zip(self.inputs, arrays, strict=True))
            for eqn in self.eqns:
                results = side_effects.apply_without_effects(
                    eqn, [known[var] for var in eqn.invars]
                )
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
    pairs = zip(
        Subprogram(rule, rule.results)(point), Subprogram(other, other.results)(point), strict=True
    )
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
        for _, body in bodies_of(eqn):
            inner = jaxprs.open_jaxpr(body)
            passed = zip(reversed(inner.invars), reversed(flags), strict=False)
            ops |= _ops_after(inner.eqns, {var for var, flag in passed if flag})
    return ops
