"""Bad numbers, and where they stand, in words."""

from typing import Any

import numpy as np

from ...model import Value
from ...render import units
from .elements import Index
from .hunt import Spot, is_like


def noun_of(number: Any) -> str:
    return "NaN" if np.isnan(number) else "infinity"


def number_text(number: Any) -> str:
    value = np.asarray(number).item()
    return "NaN" if value != value else f"{value + 0.0:.4g}"


def index_text(index: Index) -> str:
    return f"[{', '.join(map(str, index))}]"


def extent(array: Any, index: Index) -> str:
    """Where the first bad element is, and how many are like it. Empty for a scalar."""
    if not index:
        return ""
    count = int(np.count_nonzero(is_like(array[index])(array)))
    return f" at {index_text(index)} ({count:,} of {units.count(array.size, 'element')})"


def count_of(spot: Spot) -> str:
    return extent(spot.array, spot.index)


def result_name(name: str, path: str, is_gradient: bool, like: Value | None) -> str:
    """`like` is the input that a gradient belongs to, where that is known."""
    if is_gradient and like and like.name:
        return f"the gradient of `{units.shorten(like.name, 80)}`"
    if is_gradient:
        return f"the gradient of `{name}`"
    if not name:
        return "a result"
    if path and not path.startswith("result"):  # State that a library hands back.
        return f"`{units.shorten(path, 80)}` after `{name}`"
    part = path.removeprefix("result")
    return f"`result{units.shorten(part, 80)}` of `{name}`" if part else f"the result of `{name}`"
