"""Which elements of an equation's operands feed one element of its result."""

import math
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from ...execute.frames import apply
from ...hooks.replaying import replaying
from ...jaxpr.jaxprs import Equation
from ...jaxpr.result_sources import MOVES
from ...recorder.entries import SMALL_BYTES, is_inexact, is_on_host
from ...runtime.arrays import host_view
from ...runtime.settings import RunContext

ElementIndex = tuple[int, ...]
Region = tuple[int | slice, ...]
ElementTest = Callable[[Any], Any]
"""An elementwise predicate on NumPy arrays, such as `np.isnan`."""

_ALL = slice(None)
_MOST_NUMBERED = 2**24  # What float32 counts exactly.
_RESHAPES = {"reshape", "squeeze", "expand_dims"}
_WHOLE = {"sort", "fft", "cholesky", "lu", "qr", "eigh", "svd", "triangular_solve", "shard_map"}
MIXES = {
    *("reduce_sum", "reduce_prod", "dot_general", "conv_general_dilated", "cumsum", "cumprod"),
    *("reduce_window_sum", "custom_linear_solve", *_WHOLE - {"sort", "shard_map"}),
}
"""The primitives that combine many elements, so that one bad element spoils good ones."""


def is_finite(array: Any) -> bool:
    if is_on_host(array) or array.nbytes <= SMALL_BYTES:
        values = host_view(array)  # One that was never computed is another finding.
        return values is None or bool(np.isfinite(values).all())
    with replaying():
        try:
            return bool(jnp.isfinite(array).all())
        except jax.errors.JaxRuntimeError:
            return True


def first_index(mask: Any) -> ElementIndex | None:
    if not mask.any():
        return None
    return tuple(map(int, np.unravel_index(np.argmax(mask), mask.shape)))


def find(array: Any, region: Region, test: ElementTest) -> ElementIndex | None:
    """Return the index of the first element in `region` that passes `test`."""
    found = first_index(np.asarray(test(np.asarray(array)[region])))
    if found is None:
        return None
    free = iter(found)
    return tuple(part if isinstance(part, int) else next(free) for part in region)


def regions(
    eqn: Equation, operands: Sequence[Any], output: int, index: ElementIndex, context: RunContext
) -> Iterator[tuple[int, Region]]:
    """Yield the position of each float operand that feeds one output element, with its region."""
    name, params, shape = eqn.primitive.name, eqn.params, eqn.outvars[output].aval.shape
    floats = [number for number, x in enumerate(operands) if is_inexact(x.dtype)]
    if name == "select_n":
        which = np.asarray(operands[0])
        yield 1 + int(which[index] if which.ndim else which), index
    elif name == "broadcast_in_dim":
        axes = zip(params["broadcast_dimensions"], operands[0].shape, strict=True)
        yield 0, tuple(index[axis] if size > 1 else 0 for axis, size in axes)
    elif name == "transpose":
        yield 0, tuple(index[axis] for axis in np.argsort(params["permutation"]))
    elif name in _RESHAPES and not (name == "reshape" and params["dimensions"]):
        flat = np.ravel_multi_index(index, shape) if index else 0
        yield 0, tuple(map(int, np.unravel_index(flat, operands[0].shape)))
    elif name in MOVES and sum(operands[number].size for number in floats) < _MOST_NUMBERED:
        yield from _moved(eqn, operands, floats, output, index, context)
    elif name == "dot_general":
        yield from _rows(params["dimension_numbers"], operands, index)
    elif name.startswith("reduce_") and "axes" in params:
        kept = iter(index)
        yield 0, tuple(_ALL if x in params["axes"] else next(kept) for x in range(operands[0].ndim))
    else:
        is_local = name not in _WHOLE and not name.startswith(("cum", "conv_", "scatter", "reduce"))
        is_local = is_local and all(_broadcasts(x.shape, shape) for x in operands)
        for number in floats:
            sizes = operands[number].shape
            local = (at if size > 1 else 0 for at, size in zip(index, sizes, strict=False))
            yield number, tuple(local) if is_local else (_ALL,) * len(sizes)


def _broadcasts(small: Sequence[int], large: Sequence[int]) -> bool:
    is_alike = len(small) == len(large)
    return not small or (is_alike and all(a in (1, b) for a, b in zip(small, large, strict=True)))


def _moved(
    eqn: Equation,
    operands: Sequence[Any],
    floats: list[int],
    output: int,
    index: ElementIndex,
    context: RunContext,
) -> Iterator[tuple[int, Region]]:
    """Run a data-movement primitive on element numbers, to see which element lands at `index`."""
    numbered, starts, start = list(operands), {}, 1
    for number in floats:
        shape, starts[number] = operands[number].shape, start
        numbered[number] = start + np.arange(math.prod(shape), dtype=np.float32).reshape(shape)
        start += math.prod(shape)
    if "fill_value" in eqn.params:
        eqn = eqn.replace(params=eqn.params | {"fill_value": 0})
    with replaying(context):
        serial = int(np.asarray(apply(eqn, numbered)[output])[index])
    if serial:
        number = max(x for x in floats if starts[x] <= serial)
        at = np.unravel_index(serial - starts[number], operands[number].shape)
        yield number, tuple(map(int, at))


def _rows(
    dimensions: Any, operands: Sequence[Any], index: ElementIndex
) -> Iterator[tuple[int, Region]]:
    contracted, batched = dimensions
    free = iter(index[len(batched[0]) :])
    for side, operand in enumerate(operands):
        fixed: dict[int, int | slice] = dict(zip(batched[side], index, strict=False))
        fixed |= dict.fromkeys(contracted[side], _ALL)
        yield side, tuple(fixed[x] if x in fixed else next(free) for x in range(operand.ndim))
