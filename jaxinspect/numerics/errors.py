"""How far apart two arrays are, and how much of that rounding explains."""

import math
from functools import cache
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from ..runtime.arrays import is_inexact, numbers_of

Index = tuple[int, ...]

BUCKETS = 32
EPS32 = float(np.finfo(np.float32).eps)
EPS64 = float(np.finfo(np.float64).eps)
NOISE = 1e-5
"""A true value that is this much smaller than the computed one is zero, up to its own rounding."""
_CHUNK = BUCKETS * 2047
_BULK, _BULK_FACTOR, _BULK_SAMPLE = 0.9, 10, 4099
_MASK = -9e3
"""Scores are masked with -1e4, or with anything lower."""
_HUGE = 1e150


@cache
def eps_of(dtype: Any) -> float:
    """The relative spacing of a dtype's numbers. 0 for one that does not round."""
    return float(jnp.finfo(dtype).eps) if is_inexact(dtype) else 0.0


def tolerance_for(eps: float) -> float:
    """The relative error that a whole program's rounding explains, at this spacing."""
    if eps > EPS32:
        return min(max(8 * eps, 0.02), 0.5)
    return 1e-4 if eps == EPS32 else 1e-10


def on_host(array: Any) -> np.ndarray:
    """Its numbers as float64 or complex128. A token has none."""
    if type(array) is not np.ndarray:
        if not hasattr(array, "dtype") and not isinstance(array, int | float | complex):
            return np.zeros(0)
        array = np.asarray(numbers_of(array))
    if array.dtype == jax.dtypes.float0:
        return np.zeros(0)
    found: np.ndarray = array.astype(
        np.complex128 if array.dtype.kind == "c" else float, copy=False
    )
    return found


def _differences(a: np.ndarray, b: np.ndarray) -> np.ndarray:
    """Infinite where just one is finite. Two NaNs are the same."""
    gaps = np.abs(a - b)
    if np.isfinite(gaps).all():
        return np.asarray(gaps)
    is_same = (a == b) | (np.isnan(a) & np.isnan(b))
    return np.where(is_same, 0, np.where(np.isnan(gaps), np.inf, gaps))


@np.errstate(all="ignore")
def difference(a: np.ndarray, b: np.ndarray) -> np.ndarray:
    """Zero where both have the same infinity, or both a NaN."""
    return np.where(_differences(a, b) == 0, 0, a - b)


def _square(x: np.ndarray) -> float:
    """Not by BLAS, whose threads take longer to wake than this takes."""
    return float(np.einsum("i,i", x.ravel(), x.ravel()))


def _norm(x: np.ndarray) -> float:
    largest = float(x.max(initial=0))
    return largest * math.sqrt(_square(x / largest)) if 0 < largest < math.inf else largest


def _sizes(x: np.ndarray) -> np.ndarray:
    return np.where(np.isfinite(x) & ~_masked(x), np.abs(x), 0)


def _masked(x: np.ndarray) -> Any:
    """The scores that a huge negative number switches off, which would drown all others."""
    if x.dtype.kind == "c" or not (least := x.min(initial=0)) < _MASK:
        return np.False_
    low = x <= 0.99 * least
    others = np.abs(x[~low])
    is_mask = 0 < others.size < x.size - 1 and others.max() < -0.01 * least
    return low if is_mask else np.False_


def norm_error(ours: Any, theirs: Any) -> float:
    """The norm of the difference, over the larger of the two norms."""
    a, b = on_host(ours), on_host(theirs)
    gaps = _differences(a, b)
    gap = _norm(np.where(_masked(a) & _masked(b), 0, gaps))
    size = max(_norm(_sizes(a)), _norm(_sizes(b)))
    return gap and (gap / size if size else math.inf)


def _element_errors(a: np.ndarray, b: np.ndarray, eps: float) -> np.ndarray:
    """Each element's relative error, or 0 where `b`, of spacing `eps`, may be only rounding."""
    size = np.abs(b)
    least = max(1000 * eps * float(_sizes(b).max(initial=0)) if eps > EPS64 else 0, 1e-30)
    is_judged = (size > NOISE * np.abs(a)) & (size > least) & np.isfinite(a) & np.isfinite(b)
    return np.where(is_judged, np.abs(a - b) / np.maximum(np.abs(a), size), 0)


def _bulk_error(a: np.ndarray, b: np.ndarray, eps: float) -> float:
    """Small elements count too, if a tenth of all are wrong. Even noise gives the norm's figure."""
    stride = a.size // _BULK_SAMPLE + 1
    if a.size < 2 * BUCKETS:  # Among so few, one that happens to be near zero would decide.
        errors = np.sort(_element_errors(a, b, eps), axis=None)
        return float(errors[-max(a.size // 4, 2)]) / _BULK_FACTOR if a.size > 1 else 0.0
    errors = _element_errors(a.ravel()[::stride], b.ravel()[::stride], eps)
    return float(np.quantile(errors, _BULK)) / _BULK_FACTOR


def _spacing(array: Any) -> float:
    return eps_of(array.dtype) if hasattr(array, "dtype") else 0.0


@np.errstate(all="ignore")
def error_of(ours: Any, theirs: Any) -> float:
    """The relative error by which results are judged."""
    a, b = on_host(ours), on_host(theirs)
    return max(norm_error(a, b), _bulk_error(a, b, _spacing(theirs)))


@np.errstate(all="ignore")
def worst_index(ours: Any, theirs: Any) -> Index:
    """The element that does most for `error_of`."""
    a, b = on_host(ours), on_host(theirs)
    is_bulk = _bulk_error(a, b, _spacing(theirs)) > norm_error(a, b)
    gaps = _element_errors(a, b, _spacing(theirs)) if is_bulk else _differences(a, b)
    return tuple(map(int, np.unravel_index(np.argmax(gaps), gaps.shape)))


def gap_between(a: complex, b: complex) -> float:
    return float(_differences(np.asarray(a), np.asarray(b)))


def number_error(a: complex, b: complex) -> float:
    """From 0 to 2."""
    gap = gap_between(a, b)
    return gap and (gap / max(abs(a), abs(b)) if gap < math.inf else 2.0)


class Sketch(NamedTuple):
    """A few random sums of an array. Two sketches are about as far apart as their arrays."""

    size: int
    sums: np.ndarray
    norm: float
    holes: float
    """A checksum of the elements that are masked or not finite."""

    def distance(self, other: "Sketch") -> float:
        """An estimate of `norm_error`, which is exact for up to `BUCKETS` elements."""
        if self.holes != other.holes or self.size != other.size:
            return math.inf
        gaps = self.sums - other.sums
        return (gap := math.sqrt(gaps @ gaps)) and gap / max(self.norm, other.norm)


@cache
def _weights() -> np.ndarray:
    rng = np.random.default_rng(0)
    # Unequal sizes keep arrays of a few whole numbers from having equal sums.
    return np.asarray(rng.choice([-1.0, 1.0], _CHUNK) * rng.uniform(0.8, 1.19, _CHUNK))


def sketch_of(array: Any, *, is_sorted: bool = False) -> Sketch:
    """It ignores the shape. With `is_sorted` it ignores the order of the elements too."""
    x = on_host(array).ravel()
    if x.dtype.kind == "c":
        x = np.concatenate([x.real, x.imag])
    x = np.sort(x) if is_sorted else x
    holes, square = 0.0, _square(x)
    if not square < _MASK**2:
        x, holes = _without_holes(x)
        square = _square(x)
    if x.size <= BUCKETS:
        return Sketch(x.size, x.copy(), math.sqrt(square), holes)
    sums = np.zeros(BUCKETS)
    for number, start in enumerate(range(0, x.size, _CHUNK)):
        part = x[start : start + _CHUNK]
        part = part * (np.roll(_weights(), 7919 * number) if number else _weights())[: part.size]
        whole = part.size - part.size % BUCKETS
        sums += part[:whole].reshape(-1, BUCKETS).sum(0)
        sums[: part.size - whole] += part[whole:]
    return Sketch(x.size, sums, math.sqrt(square), holes)


def _without_holes(x: np.ndarray) -> tuple[np.ndarray, float]:
    is_hole = ~np.isfinite(x) | _masked(x)
    places = np.flatnonzero(is_hole)
    kinds = np.where(np.isnan(x[places]), 1.0, np.where(x[places] > 0, 2.0, 3.0))
    return np.where(is_hole, 0, x).clip(-_HUGE, _HUGE), float(kinds @ np.sqrt(places + 2.0))
