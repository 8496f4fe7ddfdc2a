"""Reads a function that is a plain formula from its source.

Outside jit, a Python number stays one inside a rule, so that its arithmetic never reaches JAX.
"""

import ast
import inspect
import operator
import textwrap
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from types import ModuleType
from typing import Any

from ...pysource.frames import Owner
from ...pysource.functions import closure_of, owner_of_function

_OPERATORS: dict[type, Callable[..., Any]] = {
    ast.Add: operator.add, ast.Sub: operator.sub, ast.Mult: operator.mul, ast.Div: operator.truediv,
    ast.Pow: operator.pow, ast.MatMult: operator.matmul, ast.USub: operator.neg,
    ast.Lt: operator.lt, ast.LtE: operator.le, ast.Gt: operator.gt, ast.GtE: operator.ge,
}  # fmt: skip
_PURE = ("jax.numpy", "jax.lax", "jax.nn", "jax.scipy")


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
