"""Finds what a value holds, however deep, and whether or not it is a pytree."""

import gc
from collections.abc import Callable, Iterator
from types import CodeType, FrameType, FunctionType, ModuleType
from typing import Any

import jax
import numpy as np

from ..pysource.functions import closure_of

_SCALARS = {type(None), bool, int, float, complex, str, bytes}
# Beyond these lies the rest of the program, or the inside of an array.
_ENDS = (type, ModuleType, CodeType, FrameType, jax.core.Tracer, jax.Array, jax.Device)


def reachable(value: Any, is_end: Callable[[Any], bool] | None = None) -> Iterator[Any]:
    """`value`, and each object in its items, attributes and closures, once. Not plain scalars."""
    seen: dict[int, Any] = {}
    pending = [value]
    while pending:
        item = pending.pop()
        if type(item) not in _SCALARS and id(item) not in seen:
            seen[id(item)] = item
            yield item
            pending += [] if is_end and is_end(item) else _held_by(item)


def _held_by(item: Any) -> list[Any]:
    if isinstance(item, _ENDS):
        return []
    if isinstance(item, np.ndarray):
        return list(item.flat) if item.dtype == object else []
    if isinstance(item, FunctionType):  # Its globals are not its own.
        return [*closure_of(item).values(), item.__defaults__, item.__kwdefaults__, vars(item)]
    return gc.get_referents(item)


def holds_tracer(value: Any) -> bool:
    return any(isinstance(item, jax.core.Tracer) for item in reachable(value))
