"""`fingerprint`: a hashable key for a value's contents."""

import dataclasses
import datetime
import hashlib
import struct
import sys
import weakref
from collections import defaultdict, deque
from collections.abc import Hashable
from contextlib import suppress
from decimal import Decimal
from enum import Enum
from fractions import Fraction
from functools import cached_property, partial
from pathlib import PurePath
from types import EllipsisType, FunctionType, MappingProxyType, MemberDescriptorType, MethodType
from typing import Any

import jax
import numpy as np

from ...pysource.frames import Owner, owner_of
from ...pysource.functions import closure_of
from ...pysource.peeking import children_of, peek
from ...pysource.sites import at_user
from ...runtime.contents import holds_tracer

_PLAIN = {type(None), bool, int, str, bytes}
_WITHOUT_ATTRIBUTES = {float, complex, tuple, list, dict, set, frozenset, np.ndarray}
_UNSET = object()
_DEEPEST = 8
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
        return f"<Fingerprint {self._hash % 2**32:08x}{', traced' if self.holds_tracer else ''}>"


class _Identity:
    """Compares a tracer or an array by identity, without keeping it alive.

    CPython gives an object one plain weak reference. Holding that reference keeps its `id` from
    being reused, so a later tracer at the same address is not mistaken for this one.
    """

    __slots__ = ("_reference",)

    def __init__(self, tracer: Any) -> None:
        self._reference = weakref.ref(tracer)

    def __hash__(self) -> int:
        return id(self._reference)

    def __eq__(self, other: object) -> bool:
        return isinstance(other, _Identity) and self._reference is other._reference


class _NoKeyError(Exception):
    """A value cannot be fingerprinted. Each enclosing container prepends its step to `path`."""

    path = ""


def fingerprint(value: Any) -> Fingerprint:
    """A hashable key for the contents that `value` has now.

        fingerprint({"grid": np.zeros(3)}) == fingerprint({"grid": np.zeros(3)})

    Types count at every level, so `1`, `1.0` and `True` differ, as do a list and a tuple, and
    arrays of other shapes or dtypes. A tracer has no contents, and equals only itself.
    """
    return take_fingerprint(value, "fingerprint", "value")


def take_fingerprint(value: Any, caller: str, name: str) -> Fingerprint:
    """`fingerprint`, with the function and the argument that an error should name."""
    if isinstance(value, Fingerprint):
        return value
    reader = _ContentReader()
    try:
        return Fingerprint(reader.read(value), reader.met_tracer)
    except _NoKeyError as error:
        problem = f"`{name}{error.path}`: {error}"
    except RecursionError:
        problem = f"`{name}`: it is nested too deeply. Use a flatter key."
    raise TypeError(f"{at_user()}{caller} cannot make a key of {problem}")


def state_of(value: Any) -> Hashable:
    """Return a hashable summary of any object. Unlike `fingerprint`, it accepts opaque ones."""
    return _ContentReader().read_opaque(value, _DEEPEST)


class _ContentReader:
    """Turns a value into nested tuples that are equal only for equal contents."""

    def __init__(self) -> None:
        self.met_tracer = False
        self._open: set[int] = set()
        self._done: dict[int, tuple[Any, Hashable]] = {}

    def read(self, value: Any, step: str = "") -> Hashable:
        kind: Any = type(value)
        if kind in _PLAIN:
            return kind, value
        if known := self._done.get(id(value)):
            return known[1]
        try:
            if id(value) in self._open:
                raise _NoKeyError("it contains itself. Use a key without a cycle.")
            self._open.add(id(value))
            try:
                contents = kind, self._contents(value)
            finally:
                self._open.remove(id(value))
        except _NoKeyError as error:
            error.path = step + error.path
            raise
        self._done[id(value)] = value, contents
        return contents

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
            return repr(value), self._attributes(value)
        if (built_in := self._built_in(value)) is not None:
            # A subclass can hold more than its items, as a masked array holds its mask.
            return built_in, self._attributes(value)
        if dataclasses.is_dataclass(value):
            return self._attributes(value)
        if (node := children_of(value)) is not None:
            children = tuple([(step, self.read(child, step)) for step, child in node[0]])
            # It may have attributes that are neither children nor static data.
            others = [(name, self.read_opaque(x, _DEEPEST)) for name, x in _users_attributes(value)]
            return children, self._static(node[1]), frozenset(others)
        raise _NoKeyError(
            f"it is an opaque {type(value).__name__}, whose contents could change unseen. Use the "
            "numbers, strings or arrays that define it, or make its class a dataclass or a pytree."
        )

    def _built_in(self, value: Any) -> Hashable | None:
        if isinstance(value, np.ndarray | np.generic):
            return _array_contents(value)
        if isinstance(value, float | complex):  # By bits: NaN is itself, and -0.0 is not 0.0.
            return struct.pack("dd", value.real, value.imag)
        # As their base types, since a subclass may call unlike values equal.
        if isinstance(value, int):
            return int.__add__(value, 0)
        if isinstance(value, str):
            return str.encode(value, "utf-8", "surrogatepass")
        if isinstance(value, bytes | bytearray):
            return bytes(memoryview(value))
        if isinstance(value, tuple | list | deque):
            items = tuple([self.read(item, f"[{index}]") for index, item in enumerate(value)])
            return items, value.maxlen if isinstance(value, deque) else None
        if isinstance(value, set | frozenset):
            return len(value), frozenset(map(self.read, value))
        if isinstance(value, dict | MappingProxyType):
            pairs = [(self.read(key), self.read(item, f"[{key!r}]")) for key, item in value.items()]
            return tuple(pairs), value.default_factory if isinstance(value, defaultdict) else None
        if isinstance(value, slice):
            return self.read((value.start, value.stop, value.step))
        return None

    def _attributes(self, value: Any) -> Hashable:
        found = []
        for name, item in _attributes_of(value).items():
            if isinstance(getattr(type(value), name, None), cached_property):
                found.append((name, self.read_opaque(item, _DEEPEST)))  # The rest defines it.
            else:
                found.append((name, self.read(item, f".{name}")))
        return frozenset(found)

    def _static(self, data: Any) -> Hashable:
        """Read a pytree's aux data. Opaque parts fall back on `==`, as they do in JAX."""
        if type(data) is tuple:
            return tuple, tuple(map(self._static, data))
        try:
            return self.read(data)
        except _NoKeyError:
            if not isinstance(data, Hashable) or holds_tracer(data):
                raise
            return self.read_opaque(data, _DEEPEST)

    def read_opaque(self, value: Any, depth: int) -> Hashable:
        """Like `read`, but compare an opaque object by `==` or identity, and by attributes."""
        kind: Any = type(value)
        if isinstance(value, jax.Array) and not isinstance(value, jax.core.Tracer):
            known = self._done.get(id(value))
            return known[1] if known else _Identity(value)  # It cannot change, so is not read.
        is_container = isinstance(value, dict | list | tuple) or dataclasses.is_dataclass(value)
        if not is_container or isinstance(value, type):
            with suppress(_NoKeyError):
                return self.read(value)
        if not depth or id(value) in self._open:
            return kind, None
        self._open.add(id(value))
        try:
            parts = tuple([self.read_opaque(x, depth - 1) for x in _parts_of(value)])
        finally:
            self._open.remove(id(value))
        return kind, parts, None if is_container else _ByEquality(value)


class _ByEquality:
    """Compares an object by `==` if it can be hashed, and else by identity."""

    def __init__(self, value: Any) -> None:
        self._value = value
        try:
            self._key: Hashable = hash(value), value
        except TypeError:
            self._key = id(value)
        self._hash = hash(self._key)

    def __hash__(self) -> int:
        return self._hash

    def __eq__(self, other: object) -> bool:
        return isinstance(other, _ByEquality) and self._key == other._key


def _attributes_of(value: Any) -> dict[str, Any]:
    """Return the attributes in `__dict__`, in slots and in dataclass fields."""
    if type(value) in _WITHOUT_ATTRIBUTES:
        return {}
    names = [x.name for x in dataclasses.fields(value)] if dataclasses.is_dataclass(value) else []
    for kind in type(value).__mro__:
        if "__slots__" in vars(kind):
            names += [x for x, y in vars(kind).items() if isinstance(y, MemberDescriptorType)]
    found = {name: peek(value, name, _UNSET) for name in names} | dict(peek(value, "__dict__", {}))
    return {x: y for x, y in found.items() if y is not _UNSET and x != "__orig_class__"}


def _users_attributes(value: Any) -> list[tuple[str, Any]]:
    """Return the attributes of a user's class, without library ones like `_pytree__state`."""
    attributes = _attributes_of(value).items()
    return [(x, y) for x, y in attributes if _is_users(value) and "__" not in x]


def _is_users(value: Any) -> bool:
    file = getattr(sys.modules.get(type(value).__module__), "__file__", None)
    return owner_of(file) is Owner.USER if file else type(value).__module__ != "builtins"


def _parts_of(value: Any) -> list[Any]:
    """Return what an object holds. A library's object is entered only if it is data."""
    if isinstance(value, FunctionType):
        return [x for x in closure_of(value).values() if not isinstance(x, list | dict | set)]
    if isinstance(value, MethodType):
        return [value.__self__]
    if isinstance(value, partial):
        return [value.func, value.args, value.keywords]
    if isinstance(value, np.ndarray):
        return list(value.flat)
    items = [x for pair in value.items() for x in pair] if isinstance(value, dict) else []
    items += value if isinstance(value, list | tuple | set | frozenset | deque) else []
    is_data = not isinstance(value, Hashable) or dataclasses.is_dataclass(value)
    is_wrapper = callable(value) and peek(value, "__wrapped__") is None
    if is_data or is_wrapper or _is_users(value):
        items += [x for pair in _attributes_of(value).items() for x in pair]
    return items


def _array_contents(value: Any) -> Hashable:
    array = np.asarray(value)
    if array.dtype.hasobject:
        raise _NoKeyError(
            f"it is an object array of shape {array.shape}, whose bytes are only addresses. "
            "Convert it with .astype(float) or .tolist()."
        )
    return array.dtype, array.shape, hashlib.sha256(array.tobytes()).digest()
