"""Short hashes of arrays' contents, by which a diff tells captured arrays apart."""

import hashlib
import weakref
from collections import OrderedDict
from collections.abc import Mapping, Sequence
from typing import Any

import jax
import numpy as np

from .._jax.shims import data_of
from .jaxprs import Var

_MOST_NOTED = 20_000
_at_trace_time = OrderedDict[Var, str]()
"""Keyed by variable, which JAX keeps when it copies a jaxpr. Variables take no weak reference."""
_of_jax_arrays: dict[int, tuple[weakref.ref[Any], str]] = {}


def short_hash(data: Any) -> str:
    return hashlib.sha256(data).hexdigest()[:16]


def digest_of(array: Any) -> str:
    """A hash of an array's contents. Empty for a tracer, a deleted array or a reference."""
    if isinstance(array, jax.core.Tracer):
        return ""
    if not isinstance(array, jax.Array):
        return _hash_bytes(array)
    key = id(array)
    if key not in _of_jax_arrays:
        if not hasattr(array, "is_deleted") or array.is_deleted() or not array.is_fully_addressable:
            return ""
        with jax.transfer_guard("allow"):
            digest = _hash_bytes(data_of(array))
        _of_jax_arrays[key] = weakref.ref(array, lambda _: _of_jax_arrays.pop(key, None)), digest
    return _of_jax_arrays[key][1]


def _hash_bytes(array: Any) -> str:
    if not (isinstance(array, int | float | complex) or hasattr(array, "__array__")):
        return ""
    data = np.ascontiguousarray(array).reshape(-1)
    return "" if data.dtype.hasobject else short_hash(data.view(np.uint8) if data.nbytes else b"")


def note_constants(constvars: Sequence[Var], consts: Sequence[Any]) -> None:
    """Hash a new jaxpr's NumPy constants now: JAX does not copy them, so they may change."""
    for var, value in zip(constvars, consts, strict=False):
        if not isinstance(value, jax.Array) and var not in _at_trace_time:
            _at_trace_time[var] = digest_of(value)
            if len(_at_trace_time) > _MOST_NOTED:
                _at_trace_time.popitem(last=False)


def digests_of(constvars: Sequence[Var], consts: Sequence[Any]) -> Mapping[Var, str]:
    pairs = zip(constvars, consts, strict=False)
    return {var: _at_trace_time.get(var) or digest_of(value) for var, value in pairs}
