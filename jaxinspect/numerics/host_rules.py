"""Common primitives in NumPy, for the float64 side, which then compiles almost nothing.

Unlike `execute/shortcuts.py`, these need not give XLA's bits: their rounding is far below that of
the program that they are compared with.
"""

import math
from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

import numpy as np

from ..jaxpr.jaxprs import Equation

Rule = Callable[..., Any]
"""Takes the parameters, then the operands. It gives None where XLA must do the work."""


def _special(name: str, x: Any) -> Any:
    from scipy import special  # JAX depends on it, but it is slow to import.

    return getattr(special, name)(x)


def _elementwise(function: Callable[..., Any], kinds: str, _params: Any, *operands: Any) -> Any:
    return function(*operands) if operands[0].dtype.kind in kinds else None


def _reduction(function: Callable[..., Any], params: Any, x: Any) -> Any:
    return function(x, axis=tuple(params["axes"])) if x.size and x.dtype.kind in "fib" else None


def _cumulative(function: Callable[..., Any], params: Any, x: Any) -> Any:
    flip = partial(np.flip, axis=params["axis"]) if params["reverse"] else np.asarray
    return flip(function(flip(x), axis=params["axis"])) if x.dtype.kind in "fi" else None


def _broadcast(params: Any, x: Any) -> Any:
    sizes, shape = dict(zip(params["broadcast_dimensions"], x.shape, strict=True)), params["shape"]
    if list(sizes) != sorted(sizes):
        return None
    return np.broadcast_to(x.reshape([sizes.get(axis, 1) for axis in range(len(shape))]), shape)


def _dot(params: Any, a: Any, b: Any) -> Any:
    (a_summed, b_summed), (a_batch, b_batch) = params["dimension_numbers"]
    a_free = [x for x in range(a.ndim) if x not in (*a_summed, *a_batch)]
    b_free = [x for x in range(b.ndim) if x not in (*b_summed, *b_batch)]
    if "b" in (a.dtype.kind, b.dtype.kind):
        return None

    def as_matrices(x: Any, *groups: Sequence[int]) -> Any:
        sizes = [math.prod(x.shape[axis] for axis in group) for group in groups]
        return x.transpose([axis for group in groups for axis in group]).reshape(sizes)

    product = as_matrices(a, a_batch, a_free, a_summed) @ as_matrices(b, b_batch, b_summed, b_free)
    return product.reshape([a.shape[x] for x in (*a_batch, *a_free)] + [b.shape[x] for x in b_free])


def _pad(params: Any, x: Any, value: Any) -> Any:
    config = params["padding_config"]
    if not x.size or any(min(low, high) < 0 for low, high, _ in config):
        return None
    spans = [(size - 1) * (gap + 1) + 1 for size, (_, _, gap) in zip(x.shape, config, strict=True)]
    pairs = [*zip(spans, config, strict=True)]
    padded = np.full([low + span + high for span, (low, high, _) in pairs], value)
    padded[tuple(slice(low, low + span, gap + 1) for span, (low, _, gap) in pairs)] = x
    return padded


def _window(x: Any, starts: Sequence[Any], sizes: Sequence[int]) -> tuple[slice, ...]:
    triples = zip(starts, sizes, x.shape, strict=True)
    firsts = [(min(max(int(start), 0), limit - size), size) for start, size, limit in triples]
    return tuple(slice(first, first + size) for first, size in firsts)


def _update_slice(_params: Any, x: Any, update: Any, *starts: Any) -> Any:
    changed = x.copy()
    changed[_window(x, starts, update.shape)] = update
    return changed


def _select(_params: Any, which: Any, *cases: Any) -> Any:
    return np.where(which, cases[1], cases[0]) if which.dtype == bool and len(cases) == 2 else None


def _iota(params: Any) -> Any:
    shape, axis = params["shape"], params["dimension"]
    return _broadcast({"shape": shape, "broadcast_dimensions": (axis,)}, np.arange(shape[axis]))


def _convert(params: Any, x: Any) -> Any:
    is_to_integer = np.dtype(params["new_dtype"]).kind in "iu"
    return None if x.dtype.kind == "c" or (is_to_integer and x.dtype.kind == "f") else x


def _slice(params: Any, x: Any) -> Any:
    strides = params["strides"] or (1,) * x.ndim
    return x[tuple(map(slice, params["start_indices"], params["limit_indices"], strides))]


def _reshape(params: Any, x: Any) -> Any:
    order = params["dimensions"]
    return (x if order is None else x.transpose(order)).reshape(params["new_sizes"])


# By the kinds of dtype for which NumPy's function means the same as XLA's.
_ELEMENTWISE: dict[str, dict[str, Callable[..., Any]]] = {
    "fic": {
        "add": np.add, "add_any": np.add, "sub": np.subtract, "mul": np.multiply,
        "neg": np.negative, "abs": np.abs, "square": np.square,
    },
    "fibu": {
        "max": np.maximum, "min": np.minimum, "lt": np.less, "le": np.less_equal, "gt": np.greater,
        "ge": np.greater_equal, "eq": np.equal, "ne": np.not_equal,
        "clamp": lambda low, x, high: np.minimum(np.maximum(x, low), high),
    },
    "b": {"and": np.logical_and, "or": np.logical_or, "xor": np.logical_xor, "not": np.logical_not},
    "f": {
        "div": np.divide, "rem": np.fmod, "pow": np.power, "sqrt": np.sqrt, "cbrt": np.cbrt,
        "rsqrt": lambda x: 1 / np.sqrt(x), "exp": np.exp, "exp2": np.exp2, "expm1": np.expm1,
        "log": np.log, "log1p": np.log1p, "sin": np.sin, "cos": np.cos, "tan": np.tan,
        "asin": np.arcsin, "acos": np.arccos, "atan": np.arctan, "atan2": np.arctan2,
        "sinh": np.sinh, "cosh": np.cosh, "tanh": np.tanh, "sign": np.sign, "floor": np.floor,
        "ceil": np.ceil, "is_finite": np.isfinite, "logistic": lambda x: 1 / (1 + np.exp(-x)),
        "erf": partial(_special, "erf"), "erfc": partial(_special, "erfc"),
    },
}  # fmt: skip
_REDUCTIONS: dict[str, Callable[..., Any]] = {
    "reduce_sum": np.sum, "reduce_prod": np.prod, "reduce_max": np.max, "reduce_min": np.min,
}  # fmt: skip
RULES: dict[str, Rule] = {
    **{
        name: partial(_elementwise, function, kinds)
        for kinds, functions in _ELEMENTWISE.items()
        for name, function in functions.items()
    },
    **{name: partial(_reduction, function) for name, function in _REDUCTIONS.items()},
    "argmax": lambda params, x: np.argmax(x, *params["axes"]),
    "argmin": lambda params, x: np.argmin(x, *params["axes"]),
    "broadcast_in_dim": _broadcast,
    "concatenate": lambda params, *parts: np.concatenate(parts, params["dimension"]),
    "convert_element_type": _convert,
    "cumprod": partial(_cumulative, np.cumprod),
    "cumsum": partial(_cumulative, np.cumsum),
    "dot_general": _dot,
    "dynamic_slice": lambda params, x, *starts: x[_window(x, starts, params["slice_sizes"])],
    "dynamic_update_slice": _update_slice,
    "integer_pow": lambda params, x: x ** params["y"],
    "iota": _iota,
    "pad": _pad,
    "reduce_and": lambda params, x: x.all(tuple(params["axes"])) if x.dtype == bool else None,
    "reduce_or": lambda params, x: x.any(tuple(params["axes"])) if x.dtype == bool else None,
    "reshape": _reshape,
    "rev": lambda params, x: np.flip(x, params["dimensions"]),
    "select_n": _select,
    "slice": _slice,
    "squeeze": lambda params, x: x.squeeze(tuple(params["dimensions"])),
    "stack": lambda params, *parts: np.stack(parts, params["axis"]),
    "transpose": lambda params, x: x.transpose(params["permutation"]),
}


def compute(eqn: Equation, operands: Sequence[Any], dtype: Any) -> np.ndarray | None:
    """The one result of an equation, as `dtype`. None if there is no rule for it."""
    rule = RULES.get(eqn.primitive.name)
    result = rule(eqn.params, *map(np.asarray, operands)) if rule else None
    return None if result is None else np.asarray(result).astype(dtype, copy=False)
