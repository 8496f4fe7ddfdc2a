"""How much memory an array or a jaxpr keeps alive."""

import builtins
import gc
import math
from collections.abc import Iterator, Sequence
from types import FunctionType, ModuleType, SimpleNamespace
from typing import Any

import numpy as np

from ..jaxpr import host_callbacks
from ..jaxpr.bodies import bodies_of, walk
from ..jaxpr.jaxprs import Equation, Jaxpr
from ..runtime.arrays import DEVICE_ARRAYS, data_of

ARRAY_BYTES = 1024
"""What the objects around one array take, however few its elements."""
_EQUATION_BYTES = 512
_MOST_OBJECTS = 20_000
_TOO_MUCH = 2**62


def nbytes(array: Any) -> int:
    if type(array) in DEVICE_ARRAYS:  # Typed keys work out their own type anew each time.
        aval = data_of(array).aval
        return int(math.prod(aval.shape) * aval.dtype.itemsize)
    aval = getattr(array, "aval", array)
    itemsize = getattr(getattr(aval, "dtype", None), "itemsize", 8)
    size = math.prod(getattr(aval, "shape", ())) * itemsize
    return size if isinstance(size, int) else 0  # A symbolic shape has no array.


def footprint(array: Any) -> int:
    return nbytes(array) + ARRAY_BYTES


def jaxpr_footprint(jaxpr: Jaxpr) -> int:
    """Its equations, its constants and all that its callbacks close over, in nested jaxprs too."""
    eqns = _equations_in(jaxpr)
    constants = sum(map(nbytes, _constants_in(jaxpr, eqns)))
    return constants + _EQUATION_BYTES * len(eqns) + _closure_bytes(eqns)


def constants_of(jaxpr: Jaxpr) -> list[Any]:
    """The arrays that it captures, in nested jaxprs too."""
    return _constants_in(jaxpr, _equations_in(jaxpr))


def callback_bytes(eqns: Sequence[Equation]) -> int:
    """What their callbacks close over."""
    return _closure_bytes(_equations_in(SimpleNamespace(eqns=eqns)))


def _equations_in(jaxpr: Any) -> list[Equation]:
    return [eqn for *_, eqn in walk(jaxpr)]


def _constants_in(jaxpr: Jaxpr, eqns: list[Equation]) -> list[Any]:
    bodies = [jaxpr, *(body for eqn in eqns for _, body in bodies_of(eqn))]
    return [*{id(x): x for body in bodies for x in getattr(body, "consts", ())}.values()]


def _closure_bytes(eqns: list[Equation]) -> int:
    found = (host_callbacks.callback_of(eqn.primitive.name, eqn.params) for eqn in eqns)
    return _reachable_bytes([host.function for host in found if host])


def _reachable_bytes(roots: list[Any]) -> int:
    total, seen, pending = 0, set(), roots
    while pending:
        value = pending.pop()
        if id(value) in seen or issubclass(type(value), type | ModuleType):
            continue
        seen.add(id(value))
        if len(seen) > _MOST_OBJECTS:
            return _TOO_MUCH
        if issubclass(type(value), np.ndarray):
            total += value.nbytes
            pending.append(value.base)
        elif hasattr(type(value), "addressable_shards"):
            total += nbytes(value)
        else:
            total += len(value) if type(value) in (bytes, bytearray, str) else 64
            pending += _referents(value)
    return total


def _referents(value: Any) -> Iterator[Any]:
    """A function's globals live on without it."""
    shared = (value.__globals__, vars(builtins)) if type(value) is FunctionType else ()
    return (x for x in gc.get_referents(value) if not any(x is y for y in shared))
