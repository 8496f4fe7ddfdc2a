"""Small operations that NumPy computes to the same bits as XLA, and so need no compile."""

from collections.abc import Callable, Sequence
from typing import Any

import jax
import numpy as np

from ..jaxpr.jaxprs import Equation

_MOST_ELEMENTS = 2**16
_FLOATS = (np.dtype("float32"), np.dtype("float64"))
_DTYPES = (*_FLOATS, np.dtype("bool"), np.dtype("int32"), np.dtype("int64"))


def _broadcast(params: Any, x: Any) -> Any:
    sizes = dict(zip(params["broadcast_dimensions"], x.shape, strict=True))
    shape = params["shape"]
    return np.broadcast_to(x.reshape([sizes.get(axis, 1) for axis in range(len(shape))]), shape)


def _slice(params: Any, x: Any) -> Any:
    strides = params["strides"] or (1,) * x.ndim
    return x[tuple(map(slice, params["start_indices"], params["limit_indices"], strides))]


def _flushed(x: Any) -> Any:
    """Flush subnormal numbers to zero, as XLA does on a CPU."""
    return np.where(np.abs(x) < np.finfo(x.dtype).tiny, x * 0, x) if x.dtype in _FLOATS else x


def _arithmetic(function: Callable[..., Any]) -> Callable[..., Any]:
    return lambda _, *operands: _flushed(np.asarray(function(*map(_flushed, operands))))


_ARITHMETIC = {
    "add": np.add, "add_any": np.add, "sub": np.subtract, "mul": np.multiply, "div": np.divide,
    "max": np.maximum, "min": np.minimum, "lt": np.less, "le": np.less_equal, "gt": np.greater,
    "ge": np.greater_equal, "eq": np.equal, "ne": np.not_equal,
}  # fmt: skip
_RULES: dict[str, Callable[..., Any]] = {
    **{name: _arithmetic(function) for name, function in _ARITHMETIC.items()},
    "broadcast_in_dim": _broadcast,
    "convert_element_type": lambda _, x: x,
    "iota": lambda params: np.indices(params["shape"], params["dtype"])[params["dimension"]],
    "reduce_max": lambda params, x: x.max(params["axes"]),
    "reduce_min": lambda params, x: x.min(params["axes"]),
    "select_n": lambda _, which, *cases: np.choose(which.astype(int), cases, mode="clip"),
    "slice": _slice,
    "squeeze": lambda params, x: x.squeeze(params["dimensions"]),
    "stop_gradient": lambda _, x: x,
    "transpose": lambda params, x: x.transpose(params["permutation"]),
}


def is_on_one_cpu(array: Any) -> bool:
    """Whether NumPy can view an array without a copy."""
    if not isinstance(array, jax.Array):
        return True
    return isinstance(array.dtype, np.dtype) and [x.platform for x in array.devices()] == ["cpu"]


def shortcut(eqn: Equation, operands: Sequence[Any]) -> Any | None:
    """The equation's result, computed by NumPy. None where XLA must compute it."""
    rule = _RULES.get(eqn.primitive.name)
    if rule is None or jax.default_backend() != "cpu" or not all(map(is_on_one_cpu, operands)):
        return None
    wanted = eqn.outvars[0].aval
    if not all(x.dtype in _DTYPES and 0 < x.size <= _MOST_ELEMENTS for x in (wanted, *operands)):
        return None
    result = np.asarray(rule(eqn.params, *map(np.asarray, operands)))
    # A division of integers and a real conversion end here, with the wrong dtype.
    return result if result.dtype == wanted.dtype and wanted.sharding.mesh.empty else None
