"""Small summaries of Python values, to tell later whether they changed. They keep nothing alive."""

import enum
import weakref
import zlib
from collections.abc import Hashable
from dataclasses import dataclass, field
from functools import partial
from types import CodeType, FunctionType
from typing import Any

import jax
import numpy as np

from ...pysource.functions import closure_of, layers_of, name_of
from ...recorder.samples import brief, spelled
from ...render.units import count
from ..python.callees import is_users
from ..sentences import clipped

_SCALARS = (bool, int, float, complex, str, bytes, type(None), np.generic, np.dtype, enum.Enum)
_MOST_BYTES = 2**20
_SAMPLED = 2**14
_DEEPEST = 8


@dataclass(frozen=True, slots=True)
class Digest:
    token: Hashable
    text: str = field(compare=False)
    """The value for a reader. Empty where it is too much to show."""
    array: weakref.ref[Any] | None = field(default=None, compare=False)
    """A JAX array, whose numbers cannot be read without waiting for its device."""

    def differs_from(self, other: "Digest") -> bool:
        return self != other or bool(
            self.array and other.array and self.array() is not other.array()
        )


def digest_of(value: Any) -> Digest | None:
    if isinstance(value, _SCALARS):
        text = repr(value) if isinstance(value, str) else str(value)
        return Digest(text, clipped(text, 60))
    if isinstance(value, jax.core.Tracer):
        return None
    if isinstance(value, jax.Array):
        return Digest(spelled(value), "", weakref.ref(value))
    if isinstance(value, np.ndarray):
        is_small = value.size <= 4 and value.dtype.kind in "biufc"
        return Digest((spelled(value), checksum(value)), brief(value) if is_small else "")
    if type(value) in (list, tuple, dict):
        is_flat = type(value) is not dict and all(isinstance(x, _SCALARS) for x in value[:9])
        text = repr(value) if is_flat and len(value) < 9 else count(len(value), "item")
        return Digest(len(value), clipped(text, 60))
    if type(value) in (set, frozenset):
        return Digest(frozenset(x for x in value if isinstance(x, _SCALARS)), "")
    if callable(value):
        return Digest(_behaviour(value, _DEEPEST), f"`{name_of(value)}`")
    return Digest(type(value).__qualname__, f"a {type(value).__name__}")


def checksum(array: np.ndarray[Any, Any]) -> int:
    """Of a large array, only a sample is read."""
    if array.nbytes > _MOST_BYTES:
        array = array.flat[:: (array.size // _SAMPLED) | 1]
    return zlib.crc32(array.tobytes())


def _behaviour(value: Any, depth: int) -> Hashable:
    """The same for a function that is defined again alike, as when a cell is run twice."""
    if isinstance(value, _SCALARS):
        return str(value)
    if isinstance(value, tuple):
        return tuple(_behaviour(x, depth) for x in value[:32])
    if not (depth and callable(value)):
        return None
    layers = layers_of(value)
    function = layers[-1]
    given = [x for y in layers if isinstance(y, partial) for x in (*y.args, *y.keywords.values())]
    if not isinstance(function, FunctionType):
        return name_of(value), _behaviour(tuple(given), depth - 1)
    given += function.__defaults__ or ()
    if is_users(function):  # What it closes over is followed where it is read.
        return _instructions(function.__code__), _behaviour(tuple(given), depth - 1)
    given += closure_of(function).values()  # Such as the learning rate of an Optax optimiser.
    return function.__qualname__, _behaviour(tuple(given), depth - 1)


def _instructions(code: CodeType) -> Hashable:
    constants = (_instructions(x) if isinstance(x, CodeType) else x for x in code.co_consts)
    return code.co_code, code.co_names, tuple(constants)
