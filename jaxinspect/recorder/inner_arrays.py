"""Which of `jax.live_arrays()` are only JAX's own handles on the memory of another."""

from collections.abc import Callable, Container, Iterator
from itertools import compress
from operator import attrgetter
from typing import Any

from .._jax import shims
from ..pysource.references import reference_counts
from ..runtime.arrays import has_failed, is_on_cpu
from .entries import SMALL_BYTES

_SHARDING, _AVAL = attrgetter("sharding"), attrgetter("aval")


def inner_arrays(arrays: list[Any], ours: Container[int]) -> set[int]:
    """By `id`, the shards of arrays, and the twin that JAX keeps of each that went to the host.

    `arrays` has the newest first. `ours` has those that a recording holds.
    """
    shardings = [*map(_SHARDING, arrays)]
    # Looking at each array would slow a short run. Only a twin refers to a twin's sharding.
    alone = compress(arrays, map((1).__eq__, reference_counts(shardings)))
    types = {(x.shape, x.dtype) for x in alone}
    spread = _where(arrays, shardings, lambda x: len(x.device_set) > 1)
    alike = _where(arrays, [*map(_AVAL, arrays)], lambda x: (x.shape, x.dtype) in types)
    return {id(part) for x in spread for part in _parts_of(x)} | _twins_among([*alike], ours)


def _where(arrays: list[Any], facts: list[Any], test: Callable[[Any], bool]) -> Iterator[Any]:
    """The arrays whose fact passes. Most share theirs, so each distinct one is tested once."""
    keys = [*map(id, facts)]
    passing = {key for key, fact in dict(zip(keys, facts, strict=True)).items() if test(fact)}
    return compress(arrays, map(passing.__contains__, keys))


def _parts_of(array: Any) -> list[Any]:
    if array.is_deleted():
        return []
    shards = shims.shard_arrays_of(array)
    whole = [array] if array.is_fully_replicated else []
    return [*shards, *(x.addressable_data(0) for x in (*shards, *whole) if not x.is_deleted())]


def _twins_among(arrays: list[Any], ours: Container[int]) -> set[int]:
    """Asking every array for its twin would make one for each."""
    twins, buffers = set[int](), set[int]()
    for array in reversed(arrays):
        if id(array) in twins or len(array.sharding.device_set) > 1 or array.is_deleted():
            continue
        if not is_on_cpu(array):  # Asking for its address could fail another thread's donation.
            is_sent = id(array) in ours and array.nbytes <= SMALL_BYTES
            if is_sent or shims.host_copy_of(array) is not None:
                twins.add(id(array.addressable_data(0)))
        elif array.size and array.is_ready() and not has_failed(array):
            if (address := array.unsafe_buffer_pointer()) in buffers:
                twins.add(id(array))
            buffers.add(address)
    return twins
