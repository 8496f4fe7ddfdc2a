"""Spellings for elementwise operations, reductions and products."""

import string
from collections.abc import Sequence
from contextlib import suppress
from typing import Any

import jax.numpy as jnp

from .literals import NoText, dtype_text
from .operation import RULES, EqnContext, Rule, require, spells

_OPERATORS = {
    "add": "+", "add_any": "+", "sub": "-", "mul": "*", "and": "&", "or": "|", "xor": "^",
    "eq": "==", "ne": "!=", "lt": "<", "le": "<=", "gt": ">", "ge": ">=", "shift_left": "<<",
}  # fmt: skip
_JNP = {
    **{name: name for name in (
        "sin", "cos", "tan", "sinh", "cosh", "tanh", "exp", "exp2", "expm1", "log", "log1p",
        "sqrt", "cbrt", "abs", "sign", "floor", "ceil", "square", "real", "imag",
    )},
    "asin": "arcsin", "acos": "arccos", "atan": "arctan", "asinh": "arcsinh", "acosh": "arccosh",
    "atanh": "arctanh", "is_finite": "isfinite", "copy": "copy",
}  # fmt: skip
_LAX = (
    "rsqrt", "logistic", "erf", "erfc", "erf_inv", "lgamma", "digamma", "rem", "atan2", "clamp",
    "nextafter", "complex", "stop_gradient", "shift_right_logical", "shift_right_arithmetic",
    "population_count", "clz", "igamma", "igammac", "polygamma", "zeta", "bessel_i0e", "bessel_i1e",
)  # fmt: skip
_REDUCTIONS = {"sum": "sum", "prod": "prod", "max": "max", "min": "min", "and": "all", "or": "any"}


def _function(name: str) -> Rule:
    return lambda op: f"{name}({', '.join(op.args)})"


RULES.update({name: _function(f"jnp.{spelling}") for name, spelling in _JNP.items()})
RULES.update({name: _function(f"lax.{name}") for name in _LAX})
RULES["neg"] = lambda op: f"-{op.args[0]}"
RULES["not"] = lambda op: f"~{op.args[0]}"
RULES["one_minus_square"] = lambda op: f"(1 + {op.args[0]}) * (1 - {op.args[0]})"
RULES["integer_pow"] = lambda op, y: f"{op.args[0]} ** ({int(y)})"


@spells(*_OPERATORS)
def _operator(op: EqnContext) -> str:
    require(op.dtype(0) == op.dtype(1) and op.is_kind(jnp.number, jnp.bool_))
    return f" {_OPERATORS[op.eqn.primitive.name]} ".join(op.loose())


@spells("div")
def _divide(op: EqnContext) -> str:
    # Integers round towards zero, which no Python operator does.
    return " / ".join(op.loose()) if op.is_kind(jnp.inexact) else f"lax.div({', '.join(op.args)})"


@spells("pow")
def _power(op: EqnContext) -> str:
    is_plain = op.dtype(0) == op.dtype(1)
    return " ** ".join(op.loose()) if is_plain else f"lax.pow({', '.join(op.args)})"


@spells("max", "min")
def _extreme(op: EqnContext) -> str:
    return f"jnp.{op.eqn.primitive.name}imum({', '.join(op.loose())})"


@spells("select_n")
def _select(op: EqnContext) -> str:
    if op.dtype() != jnp.bool_ or len(op.args) != 3:
        return f"lax.select_n({', '.join(op.args)})"
    otherwise, then = op.loose(1)
    return f"jnp.where({op.args[0]}, {then}, {otherwise})"


@spells("convert_element_type")
def _convert(op: EqnContext, new_dtype: Any, weak_type: bool) -> str:
    dtype = dtype_text(new_dtype)
    require(op.is_kind(jnp.number, jnp.bool_))
    if op.dtype() == new_dtype and op.args != op.bare:
        return op.args[0]
    if op.is_kind(jnp.complexfloating) and not jnp.issubdtype(new_dtype, jnp.complexfloating):
        require(new_dtype != jnp.bool_)
        return f"{op.args[0]}.real.astype({dtype})"
    return f"{op.args[0]}.astype({dtype})"


@spells("bitcast_convert_type")
def _bitcast(op: EqnContext, new_dtype: Any) -> str:
    return f"lax.bitcast_convert_type({op.args[0]}, {dtype_text(new_dtype)})"


@spells(*[f"reduce_{name}" for name in _REDUCTIONS])
def _reduce(op: EqnContext, axes: tuple[int, ...]) -> str:
    name = _REDUCTIONS[op.eqn.primitive.name.removeprefix("reduce_")]
    require(name not in ("all", "any") or op.dtype() == jnp.bool_)
    axis = op.keywords(axis=axes[0] if len(axes) == 1 else tuple(axes))
    # `jnp` would widen small integers.
    is_widened = name in ("sum", "prod") and op.is_kind(jnp.integer)
    dtype = f", dtype={dtype_text(op.dtype())}" if is_widened else ""
    return f"jnp.{name}({op.args[0]}{axis * (len(axes) < len(op.shape()))}{dtype})"


@spells("argmax", "argmin")
def _position(op: EqnContext, axes: tuple[int], index_dtype: Any) -> str:
    return f"lax.{op.eqn.primitive.name}({op.args[0]}, {int(axes[0])}, {dtype_text(index_dtype)})"


@spells("cumsum", "cumprod", "cummax", "cummin", "cumlogsumexp")
def _cumulative(op: EqnContext, axis: int, reverse: bool) -> str:
    return f"lax.{op.eqn.primitive.name}({op.args[0]}{op.keywords(axis=axis, reverse=reverse)})"


@spells("dot_general")
def _dot(
    op: EqnContext, dimension_numbers: Any, precision: Any, preferred_element_type: Any
) -> str:
    with suppress(NoText):
        return product(op, range(op.result.ndim))
    options = op.keywords(precision=precision, preferred_element_type=preferred_element_type)
    return f"lax.dot_general({', '.join(op.args)}, {op.text(dimension_numbers)}{options})"


@spells("ragged_dot_general")
def _ragged_dot(
    op: EqnContext, ragged_dot_dimension_numbers: Any, precision: Any, preferred_element_type: Any
) -> str:
    numbers = ragged_dot_dimension_numbers
    parts = (
        numbers.dot_dimension_numbers,
        numbers.lhs_ragged_dimensions,
        numbers.rhs_group_dimensions,
    )
    text = f"lax.RaggedDotDimensionNumbers({', '.join(map(op.text, parts))})"
    options = op.keywords(precision=precision, preferred_element_type=preferred_element_type)
    return f"lax.ragged_dot_general({', '.join(op.args)}, {text}{options})"


def product(op: EqnContext, order: Sequence[int]) -> str:
    """A `dot_general` as `@` or an einsum, with the axes of its result in `order`."""
    summed, batched = op.eqn.params["dimension_numbers"]
    (a, b), m, n = op.args, len(op.shape(0)), len(op.shape(1))
    require(op.dtype(0) == op.dtype(1) == op.result.dtype and op.is_kind(jnp.inexact))
    require(op.eqn.params["precision"] is None and m + n <= len(string.ascii_lowercase))
    if not batched[0] and len(summed[0]) == 1 and n <= 2:
        is_last, is_first = summed[0][0] == m - 1, summed[1][0] == 0
        if list(order) == sorted(order) and (is_last or m == 2):
            return f"{a}{'' if is_last else '.T'} @ {b}{'' if is_first else '.T'}"
        if m == n == 2:
            return f"{b}{'.T' if is_first else ''} @ {a}{'.T' if is_last else ''}"
    letters = iter(string.ascii_lowercase)
    left = [next(letters) for _ in range(m)]
    shared = dict(zip([*summed[1], *batched[1]], [*summed[0], *batched[0]], strict=True))
    right = [left[shared[axis]] if axis in shared else next(letters) for axis in range(n)]
    kept = [left[axis] for axis in batched[0]]
    kept += [x for x in left if x not in right] + [x for x in right if x not in left]
    result = "".join(kept[axis] for axis in order)
    return f"jnp.einsum('{''.join(left)},{''.join(right)}->{result}', {a}, {b})"
