"""An array in a few numbers. A large one is reduced where it lives, not on the host."""

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import cache, partial
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from ..hooks.replaying import replaying
from ..model import Tensor
from ..model.text import for_stdout
from ..render import units
from ..render.numbers import distinct_texts
from ..runtime.arrays import is_key
from ..runtime.settings import RunContext

BINS = 24
MOST_CELLS = 48
"""The most cells along each side of a heat map."""
_SMALL = 2**16
"""Up to so many elements, NumPy is done long before XLA has compiled."""
_MOST_LISTED = 6
_BARS = " ▁▂▃▄▅▆▇█"


@dataclass(frozen=True, repr=False)
class Summary:
    """The figures are of the finite elements, and None where there is none.

    For a complex array they are of the absolute values, and for keys, of their data.
    """

    shape: tuple[int, ...]
    dtype: str
    min: float | None = None
    max: float | None = None
    mean: float | None = None
    nan_count: int = 0
    inf_count: int = 0
    zero_count: int = 0
    histogram: tuple[int, ...] = ()
    """The counts in equal bins from `min` to `max`."""
    elements: tuple[Any, ...] | None = None
    """All of them, if they are few."""

    @property
    def _brief(self) -> str:
        if self.elements is not None:
            listed = ", ".join(distinct_texts(self.elements))
            return f"[{listed}]" if self.shape or len(self.elements) != 1 else listed
        parts = [f"{name} {text}" for name, text in self._figure_texts.items()]
        counts = {"NaN": self.nan_count, "infinite": self.inf_count}
        return ", ".join(parts + [f"{n:,} {name}" for name, n in counts.items() if n])

    @property
    def _figure_texts(self) -> dict[str, str]:
        if self.min is None:
            return {}
        texts = distinct_texts([self.min, self.max, self.mean])
        return dict(zip(("min", "max", "mean"), texts, strict=True))

    @property
    def _type(self) -> str:
        return str(Tensor(self.shape, self.dtype, 0))

    @for_stdout
    def __str__(self) -> str:
        text = f"{self._type}  {self._brief}"
        if self.elements is not None or self.min == self.max:
            return text
        tallest = max(self.histogram)
        bars = "".join(_BARS[math.ceil(8 * count / tallest)] for count in self.histogram)
        return f"{text}\n{self._figure_texts['min']} |{bars}| {self._figure_texts['max']}"

    def __repr__(self) -> str:
        return f"<Summary {self._type}: {units.shorten(self._brief, 80)}>"

    def _repr_pretty_(self, printer: Any, _cycle: bool) -> None:
        printer.text(str(self))


def is_numeric(array: Any) -> bool:
    """Whether an array holds numbers. Keys, tokens and `float0` do not."""
    dtype = getattr(array, "dtype", jax.dtypes.float0)
    return any(jax.dtypes.issubdtype(dtype, kind) for kind in (jnp.number, jnp.bool_))


def namespace_for(array: Any) -> Any:
    is_near = not isinstance(array, jax.Array) or array.size <= _SMALL
    return np if is_near and not isinstance(array, jax.core.Tracer) else jnp


def summarise(array: Any) -> Summary:
    shape, dtype = tuple(getattr(array, "shape", ())), str(getattr(array, "dtype", "token"))
    numbers = _numbers_of(array)
    if not numbers.size:
        return Summary(shape, dtype, elements=())
    low, high, mean, nans, infs, zeros, counts = (x.tolist() for x in _reduce(_figures, numbers))
    elements = None
    if numbers.size <= _MOST_LISTED:
        with replaying():
            elements = tuple(np.asarray(numbers).ravel().tolist())
    if nans + infs == numbers.size:
        low, high, mean, counts = None, None, None, ()
    else:  # A long sum can round to just outside the range.
        mean = float(min(max(mean, low), high))
    return Summary(shape, dtype, low, high, mean, nans, infs, zeros, tuple(counts), elements)


def magnitude(array: Any) -> tuple[float | None, str]:
    """Its largest finite absolute value, if any, and `NaN` or `inf` if it has one."""
    if not (is_numeric(array) and array.size):
        return None, ""
    largest, has_nan, has_inf = _reduce(_magnitude, array)
    return float(largest) if largest >= 0 else None, "NaN" if has_nan else "inf" if has_inf else ""


def leading_shape(array: Any) -> tuple[int, ...]:
    """The axes that `plane_of` takes an index for."""
    return tuple(_numbers_of(array).shape[:-2])


def plane_of(array: Any, index: Sequence[int]) -> tuple[Any, tuple[int, int]]:
    """The last two axes at these leading indices, and how many rows and columns a cell stands for.

    A cell shows its most telling element: a NaN, else the furthest from zero.
    """
    numbers = _numbers_of(array)
    if not numbers.size:
        return np.zeros((0, 0)), (1, 1)
    [cells] = _reduce(_plane, numbers, tuple(map(np.int32, index)))
    return cells, _cell_size(numbers.shape)


def _numbers_of(array: Any) -> Any:
    if is_key(array):
        with replaying():
            return jax.random.key_data(array)
    return array if is_numeric(array) else np.zeros(0)


def _reduce(reduction: Callable[..., Any], array: Any, *rest: Any) -> list[Any]:
    with replaying(RunContext(x64=array.dtype.itemsize >= 8 and array.dtype != np.complex64)):
        if namespace_for(array) is np:
            return [*map(np.asarray, reduction(np, np.asarray(array), *rest))]
        compiled = _compiled(reduction)
        if explicit := getattr(getattr(array.sharding, "mesh", None), "explicit_axes", ()):
            whole = jax.NamedSharding(array.sharding.mesh, jax.P())
            with jax.set_mesh(array.sharding.mesh):
                compiled = jax.sharding.auto_axes(compiled, axes=explicit, out_sharding=whole)
                return [*map(np.asarray, compiled(array, *rest))]
        return [*map(np.asarray, compiled(array, *rest))]


@cache
def _compiled(reduction: Callable[..., Any]) -> Callable[..., Any]:
    return jax.jit(partial(reduction, jnp))


def _real(xp: Any, x: Any) -> Any:
    if jax.dtypes.issubdtype(x.dtype, jnp.complexfloating):
        return xp.where(xp.isnan(x), xp.nan, xp.abs(x))
    is_wide = xp is np or x.dtype.itemsize == 8
    return x.astype(np.float64 if is_wide else np.float32)


def _magnitude(xp: Any, array: Any) -> tuple[Any, ...]:
    x = xp.abs(_real(xp, array))
    return xp.where(xp.isfinite(x), x, -1).max(), xp.isnan(x).any(), xp.isinf(x).any()


def _figures(xp: Any, array: Any) -> tuple[Any, ...]:
    x = _real(xp, array)
    finite = xp.isfinite(x)
    low, high = xp.where(finite, x, xp.inf).min(), xp.where(finite, x, -xp.inf).max()
    # A power of two keeps sums of the largest floats finite, and changes no digit.
    scale = xp.where(xp.maximum(-low, high) > 2.0**64, 2.0**-64, 1.0).astype(x.dtype)
    mean = xp.where(finite, x * scale, 0).sum() / finite.sum().astype(x.dtype) / scale
    share = (x * scale - low * scale) / xp.where(high > low, high * scale - low * scale, 1)
    bins = xp.where(finite, xp.minimum(share * BINS, BINS - 1), BINS).astype(np.int8)
    if xp is np:
        counts = np.bincount(bins.ravel(), minlength=BINS)[:BINS]
    else:  # A scatter would need 32-bit indices, four times the memory.
        counts = jax.lax.map(lambda n: (bins == n).sum(), jnp.arange(BINS, dtype=np.int8))
    if jax.dtypes.issubdtype(array.dtype, jnp.integer):  # Floats would round them.
        low, high = array.min(), array.max()
    return low, high, mean, xp.isnan(x).sum(), xp.isinf(x).sum(), (x == 0).sum(), counts


def _cell_size(shape: Sequence[int]) -> tuple[int, int]:
    rows, columns = (1, 1, *shape)[-2:]
    return -(-rows // MOST_CELLS), -(-columns // MOST_CELLS)


def _plane(xp: Any, array: Any, index: tuple[Any, ...]) -> tuple[Any, ...]:
    is_integer = jax.dtypes.issubdtype(array.dtype, jnp.integer)  # Floats would round them.
    x = xp.atleast_2d(array[index] if is_integer else _real(xp, array[index]))
    tall, wide = _cell_size(x.shape)
    x = xp.pad(x, [(0, -x.shape[0] % tall), (0, -x.shape[1] % wide)])
    blocks = x.reshape(x.shape[0] // tall, tall, x.shape[1] // wide, wide)
    low, high = blocks.min((1, 3)), blocks.max((1, 3))
    cells = xp.where(-_real(xp, low) > _real(xp, high), low, high)
    return (cells if is_integer else xp.where(xp.isnan(blocks).any((1, 3)), xp.nan, cells),)
