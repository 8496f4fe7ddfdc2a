"""`fingerprint`: a hashable stand-in for a value's contents."""

import dataclasses
import datetime
import hashlib
import struct
import weakref
from collections import OrderedDict, deque
from collections.abc import Hashable, Iterable
from decimal import Decimal
from enum import Enum
from fractions import Fraction
from pathlib import PurePath
from types import EllipsisType, MappingProxyType
from typing import Any

import jax
import numpy as np

from ..compat.pytrees import children_of
from ..transform.sites import at_user
from .contents import holds_tracer

_PLAIN = {type(None), bool, int, str, bytes}
_BY_EQUALITY = (type, Enum, np.dtype, Fraction, PurePath, EllipsisType, jax.Device)
# Equal values of these can still differ, as 1.0 and 1.00 do, or two clocks at one instant.
_BY_TEXT = (Decimal, range, datetime.date, datetime.time, datetime.timedelta)


class Fingerprint:
    """Equal to another only when both were taken of the same contents."""

    __slots__ = ("_hash", "_parts", "holds_tracer")

    def __init__(self, parts: Hashable, holds_tracer: bool) -> None:
        self._parts, self._hash, self.holds_tracer = parts, hash(parts), holds_tracer

    def __hash__(self) -> int:
        return self._hash

    def __eq__(self, other: object) -> bool:
        return isinstance(other, Fingerprint) and self._parts == other._parts

    def __repr__(self) -> str:
        return f"<Fingerprint {self._hash % 2**32:08x}{', traced' * self.holds_tracer}>"


class _Identity:
    """One tracer, which it does not keep alive.

    An object has one plain weak reference, and holding that keeps it from being anyone else's. So
    a later tracer at the same address is not mistaken for this one.
    """

    __slots__ = ("_reference",)

    def __init__(self, tracer: Any) -> None:
        self._reference = weakref.ref(tracer)

    def __hash__(self) -> int:
        return id(self._reference)

    def __eq__(self, other: object) -> bool:
        return isinstance(other, _Identity) and self._reference is other._reference


class _NoKeyError(Exception):
    """Says what is wrong and what to do. It gathers the path on its way out."""

    path = ""


def fingerprint(value: Any) -> Fingerprint:
    """A hashable key for the contents that `value` has now.

        fingerprint({"grid": np.zeros(3)}) == fingerprint({"grid": np.zeros(3)})

    Types count at every level, so `1`, `1.0` and `True` differ, as do a list and a tuple, and
    arrays of other shapes or dtypes. A tracer has no contents, and equals only itself.
    """
    return take_fingerprint(value, "fingerprint", "value")


def take_fingerprint(value: Any, caller: str, name: str) -> Fingerprint:
    """`caller` and `name` are what an error calls the function and its argument."""
    if isinstance(value, Fingerprint):
        return value
    reader = _Reader()
    try:
        return Fingerprint(reader.read(value), reader.met_tracer)
    except _NoKeyError as error:
        problem = f"`{name}{error.path}`: {error}"
    except RecursionError:
        problem = f"`{name}`: it is nested too deeply. Use a flatter key."
    raise TypeError(f"{at_user()}{caller} cannot make a key of {problem}")


class _Reader:
    def __init__(self) -> None:
        self.met_tracer = False
        self._open: set[int] = set()

    def read(self, value: Any, step: str = "") -> Hashable:
        kind: Any = type(value)
        if kind in _PLAIN:
            return kind, value
        try:
            if id(value) in self._open:
                raise _NoKeyError("it contains itself. Use a key without a cycle.")
            self._open.add(id(value))
            try:
                return kind, self._contents(value)
            finally:
                self._open.remove(id(value))
        except _NoKeyError as error:
            error.path = step + error.path
            raise

    def _contents(self, value: Any) -> Hashable:
        if isinstance(value, jax.core.Tracer):
            self.met_tracer = True
            return _Identity(value)
        if isinstance(value, Fingerprint):
            self.met_tracer |= value.holds_tracer
            return value
        if isinstance(value, jax.Array):
            is_key = jax.dtypes.issubdtype(value.dtype, jax.dtypes.prng_key)
            data = _array_contents(jax.random.key_data(value) if is_key else value)
            return value.dtype, getattr(value, "weak_type", False), data
        if isinstance(value, _BY_EQUALITY):
            return value
        if isinstance(value, _BY_TEXT):
            return repr(value)
        if (built_in := self._built_in(value)) is not None:
            # A subclass can hold more than its items, as a masked array holds its mask.
            return built_in, self._named(getattr(value, "__dict__", {}).items())
        if dataclasses.is_dataclass(value):
            return self._named((x.name, getattr(value, x.name)) for x in dataclasses.fields(value))
        if (node := children_of(value)) is not None:
            children = tuple([(step, self.read(child, step)) for step, child in node[0]])
            return children, self._static(node[1])
        raise _NoKeyError(
            f"it is an opaque {type(value).__name__}, whose contents could change unseen. Use the "
            "numbers, strings or arrays that define it, or make its class a dataclass or a pytree."
        )

    def _built_in(self, value: Any) -> Hashable | None:
        if isinstance(value, np.ndarray | np.generic):
            return _array_contents(value)
        if isinstance(value, float | complex):  # By bits: NaN is itself, and -0.0 is not 0.0.
            return struct.pack("dd", value.real, value.imag)
        if isinstance(value, int | str | bytes):
            return value
        if isinstance(value, bytearray):
            return bytes(value)
        if isinstance(value, tuple | list | deque):
            return tuple([self.read(item, f"[{index}]") for index, item in enumerate(value)])
        if isinstance(value, set | frozenset):
            return len(value), frozenset(map(self.read, value))
        if isinstance(value, dict | MappingProxyType):
            pairs = [(self.read(key), self.read(item, f"[{key!r}]")) for key, item in value.items()]
            return len(pairs), tuple(pairs) if isinstance(value, OrderedDict) else frozenset(pairs)
        if isinstance(value, slice):
            return self.read((value.start, value.stop, value.step))
        return None

    def _named(self, attributes: Iterable[tuple[str, Any]]) -> Hashable:
        return frozenset([(name, self.read(item, f".{name}")) for name, item in attributes])

    def _static(self, data: Any) -> Hashable:
        """A pytree's static data. JAX compares it with `==`, which serves where it is opaque."""
        if type(data) is tuple:
            return tuple, tuple(map(self._static, data))
        try:
            return self.read(data)
        except _NoKeyError:
            if not isinstance(data, Hashable) or holds_tracer(data):
                raise
            return type(data), data


def _array_contents(value: Any) -> Hashable:
    array = np.asarray(value)
    if array.dtype.hasobject:
        raise _NoKeyError(
            f"it is an object array of shape {array.shape}, whose bytes are only addresses. "
            "Convert it with .astype(float) or .tolist()."
        )
    return array.dtype, array.shape, hashlib.sha256(array.tobytes()).digest()
