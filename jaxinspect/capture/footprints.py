"""How much memory an array or a jaxpr keeps alive."""

import builtins
import gc
import math
from collections.abc import Iterator, Sequence
from types import FunctionType, ModuleType, SimpleNamespace
from typing import Any, NamedTuple

import numpy as np

from ..jaxpr import host_callbacks
from ..jaxpr.bodies import bodies_in
from ..jaxpr.jaxprs import Equation, Jaxpr, open_jaxpr
from ..jaxpr.rewriter import Rewriter
from ..runtime.arrays import DEVICE_ARRAYS, data_of

ARRAY_BYTES = 1024
"""What the objects around one array take, however few its elements."""
EQUATION_BYTES = 512
_MOST_OBJECTS = 20_000
_TOO_MUCH = 2**62
_LIGHT_CALLBACK_BYTES = 2**16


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


class Holdings(NamedTuple):
    """What a jaxpr keeps alive, in nested jaxprs too."""

    eqns: list[Equation]
    constants: list[Any]

    @classmethod
    def of(cls, jaxpr: Any) -> "Holdings":
        bodies, seen, eqns = [jaxpr], set[int](), list[Equation]()
        for body in bodies:  # It grows.
            eqns += (own := open_jaxpr(body).eqns)
            inner = {id(x): x for eqn in own if eqn.params for _, x in bodies_in(eqn.params)}
            bodies += [x for key, x in inner.items() if key not in seen]
            seen.update(inner)
        constants = {id(x): x for body in bodies for x in getattr(body, "consts", ())}
        return cls(eqns, [*constants.values()])

    def footprint(self) -> int:
        """Of the equations, the constants, and all that callbacks close over."""
        constants = sum(map(nbytes, self.constants))
        return constants + EQUATION_BYTES * len(self.eqns) + _closure_bytes(self.eqns)


def jaxpr_footprint(jaxpr: Jaxpr) -> int:
    return Holdings.of(jaxpr).footprint()


def callback_bytes(eqns: Sequence[Equation]) -> int:
    """What their callbacks close over."""
    return _closure_bytes(Holdings.of(SimpleNamespace(eqns=eqns)).eqns)


class _DropHeavyCallbacks(Rewriter):
    def equation(self, eqn: Equation) -> Sequence[Equation]:
        is_jaxs = eqn.primitive.name in host_callbacks.JAX_CALLBACKS
        host = host_callbacks.callback_of(eqn.primitive.name, eqn.params) if is_jaxs else None
        if host is None or _reachable_bytes([host.function]) <= _LIGHT_CALLBACK_BYTES:
            return [self.descend(eqn)]
        return [eqn.replace(params=eqn.params | {"callback": host_callbacks.DroppedCallback(host)})]


def without_heavy_callbacks(jaxpr: Jaxpr) -> Jaxpr:
    """A copy for replays, which does not keep alive a dataset or a logger that one closes over."""
    return _DropHeavyCallbacks()(jaxpr)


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
