"""A function and its derivative rule, each as a program that can be run on other operands."""

import ast
import inspect
import operator
import textwrap
from collections.abc import Callable, Mapping, Sequence
from contextlib import nullcontext
from copy import copy
from dataclasses import dataclass, replace
from functools import cached_property, partial
from types import ModuleType
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from ..._jax import config
from ...hooks.rules import Rule
from ...jaxpr import jaxprs, side_effects
from ...jaxpr.bodies import walk
from ...jaxpr.building import closed_over
from ...jaxpr.dataflow import ForwardAnalysis, Reachability, backward_slice
from ...jaxpr.jaxprs import Equation, Jaxpr, Var
from ...jaxpr.rewriter import Rewriter
from ...numerics.float64 import in_float64, wide_dtype
from ...pysource.frames import Owner
from ...pysource.functions import closure_of, owner_of_function
from ...runtime.arrays import is_inexact, is_key
from ...transforms.single_device import OneDevice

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
    """The source of a function that is plain arithmetic, which can be evaluated on tracers.

    Outside jit, a Python number stays one inside a rule, so its arithmetic never reaches JAX.
    """

    statements: Sequence[ast.stmt]
    outer: Mapping[str, Any]
    """The numbers and modules that it refers to."""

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
    """The recorded equations that some results depend on, as a callable."""

    def __init__(self, rule: Rule, results: Sequence[Var], is_wide: bool = False) -> None:
        """With `is_wide`, it computes in float64."""
        self.results, self.is_wide = list(results), is_wide
        eqns, constants = rule.transcript.eqns, rule.transcript.constants
        positions, self.inputs = backward_slice(eqns, results)
        self.eqns: list[Equation] = [eqns[position] for position in positions]
        self.constants = {var: constants[var] for var in self.inputs if var in constants}

    @cached_property
    def jaxpr(self) -> Jaxpr:
        return closed_over("subprogram", self.inputs, self.eqns, self.results)

    @property
    def obstacle(self) -> str | None:
        return next(filter(None, map(side_effects.obstacle_of, self.eqns)), None)

    def ops(self, after: Sequence[Var] | None = None) -> set[str]:
        """Return its primitives, nested ones too. With `after`, only those that depend on it."""
        analysis = _OpsReached()
        analysis.propagate(self.eqns, dict.fromkeys(self.inputs if after is None else after, True))
        return analysis.ops

    @property
    def epsilon(self) -> float:
        """That of the narrowest float that it computes."""
        paths = walk(self.jaxpr)
        dtypes = {getattr(x.aval, "dtype", bool) for *_, eqn in paths for x in eqn.outvars}
        return max((float(jnp.finfo(x).eps) for x in dtypes if is_inexact(x)), default=0.0)

    def __call__(self, point: OperandValues) -> list[Any]:
        known = {**self.constants, **point}
        arrays = [self._typed(known[var], var.aval) for var in self.inputs]
        with config.enable_x64(True) if self.is_wide else nullcontext():
            return [np.asarray(x, np.float64) for x in self._compiled(*arrays)]

    def _typed(self, value: Any, aval: Any) -> Any:
        if is_key(aval):
            return value
        return np.asarray(value, wide_dtype(aval.dtype) if self.is_wide else aval.dtype)

    @cached_property
    def _compiled(self) -> Callable[..., list[Any]]:
        jaxpr = side_effects.strip_effects(_ExactProducts()(self.jaxpr))
        return jax.jit(in_float64(jaxpr) if self.is_wide else partial(OneDevice().evaluate, jaxpr))


class _ExactProducts(Rewriter):
    """An accelerator rounds the operands of a float32 product, which drowns a finite difference."""

    def equation(self, eqn: Equation) -> Sequence[Equation]:
        if eqn.primitive.name not in ("dot_general", "conv_general_dilated", "ragged_dot_general"):
            return [self.descend(eqn)]
        return [eqn.replace(params=eqn.params | {"precision": (jax.lax.Precision.HIGHEST,) * 2})]


def restated(rule: Rule, formula: Formula, names: Sequence[str]) -> Rule:
    """Replace the rule's function by a formula, if that gives the same results."""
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


class _OpsReached(Reachability, ForwardAnalysis[bool]):
    def __init__(self) -> None:
        self.ops: set[str] = set()

    def apply(self, eqn: Equation, operands: Sequence[bool]) -> Sequence[bool]:
        if any(is_inexact(x.aval.dtype) for x in eqn.invars if hasattr(x.aval, "dtype")):
            self.ops.add(eqn.primitive.name)  # Indices are compared and clamped in any rule.
            if jnp.issubdtype(eqn.params.get("new_dtype", float), jnp.integer):
                self.ops.add("round")
        return super().apply(eqn, operands)
