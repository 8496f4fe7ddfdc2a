"""Small questions about arrays, and taking one apart into host data and putting it back."""

from collections.abc import Iterable, Iterator, Sequence
from contextlib import suppress
from functools import cache, cached_property, lru_cache
from typing import Any, NamedTuple

import jax
import numpy as np
from jax.api_util import shaped_abstractify
from jax.ref import AbstractRef

from .._jax import array_lib, config, prng, pxla, shims, xla_client
from .._jax.shims import data_of
from ..pysource.peeking import peek

Index = tuple[slice, ...]
DEVICE_ARRAYS = frozenset([array_lib.ArrayImpl, prng.PRNGKeyArray])


class ArrayType(NamedTuple):
    """All that decides which executable JAX picks for an argument."""

    aval: Any
    sharding: Any
    is_committed: bool
    key_impl: Any = None
    """For typed keys. `aval` and `sharding` are then those of their data."""


class Shards:
    """The distinct blocks of an array. A replicated block is listed once."""

    def __init__(self, type_: ArrayType) -> None:
        self._type = type_

    @cached_property
    def by_device(self) -> dict[Any, int]:
        return {device: self.indices.index(index) for device, index in self._map.items()}

    @cached_property
    def indices(self) -> list[Index]:
        return [*{str(index): index for index in self._map.values()}.values()]

    @cached_property
    def shape(self) -> tuple[int, ...]:
        return tuple(self._type.sharding.shard_shape(self._type.aval.shape))

    @cached_property
    def _map(self) -> dict[Any, Index]:
        return dict(self._type.sharding.addressable_devices_indices_map(self._type.aval.shape))


shards_of = lru_cache(maxsize=4096)(Shards)


def is_device_array(value: Any) -> bool:
    return type(value) in DEVICE_ARRAYS


def is_on_cpu(array: Any) -> bool:
    return bool(next(iter(data_of(array).sharding.device_set)).platform == "cpu")


def type_of(array: Any) -> ArrayType:
    """A scalar or a NumPy array gets the type that JAX would give it on the default device."""
    if not is_device_array(array):
        sharding = shims.single_device_sharding(pxla.get_default_device())
        return ArrayType(shaped_abstractify(array), sharding, False)
    data = data_of(array)
    impl = None if data is array else shims.key_impl_of(array)
    return ArrayType(data.aval, data.sharding, shims.is_array_committed(data), impl)


def host_blocks(array: Any) -> Iterator[np.ndarray]:
    """Each block of `shards_of`, on the host. It waits for the array.

    On the CPU these are views, which keep JAX from reusing the buffer for as long as they live.
    """
    _raise_if_failed(data := data_of(array))
    for shard in own_shards(data):
        if not is_device_array(shard):
            yield np.asarray(shard)
        elif is_on_cpu(shard):
            yield _cpu_view(shard)
        else:
            yield _pinned_copy(shard)


def _cpu_view(shard: Any) -> np.ndarray:
    if not _is_buffer(shard):
        shard = array_lib.ArrayImpl(shard.aval, shard.sharding, [shard], True)
    return np.asarray(shard)


def _is_buffer(array: Any) -> bool:
    """False on several CPUs, or for a type such as bfloat16. Such an array is read through a twin.

    JAX 0.11 keeps NumPy's view of it, and then cannot donate it.
    """
    return array.dtype.isbuiltin == 1 and len(shims.shard_arrays_of(array)) == 1


def _pinned_copy(shard: Any) -> np.ndarray:
    """On an H100 this is 25 times as quick as NumPy's read, which JAX would also keep."""
    pinned = shard.sharding.with_memory_kind("pinned_host")
    with jax.transfer_guard("allow"):
        return np.asarray(_copies([shard], [pinned])[0].block_until_ready())


def _raise_if_failed(array: Any) -> None:
    """XLA ends the process when NumPy reads an array for which there was no memory."""
    if is_device_array(array):
        array.block_until_ready()


def has_failed(array: Any) -> bool:
    """Whether its computation raised, or that of what it comes from. It waits for the array.

    A call that the host does not wait for, as on a GPU, returns such arrays in place of raising.
    """
    try:
        if is_device_array(array) and not has_deleted_shard(array):
            array.block_until_ready()
    except RuntimeError:
        return True
    return False


def has_deleted_shard(array: Any) -> bool:
    """Whether any shard is gone. A donation spares a shard that NumPy still has a view of."""
    data = data_of(array)
    if data.is_deleted() or len(data.sharding.device_set) == 1:
        return bool(data.is_deleted())
    return any(shard.is_deleted() for shard in shims.shard_arrays_of(data))


def own_shards(data: Any) -> list[Any]:
    """The distinct blocks that this process holds, each as an array on one device."""
    if not is_device_array(data := data_of(data)) or len(data.sharding.device_set) == 1:
        return [data]
    numbers = shards_of(type_of(data)).by_device
    shards = {numbers[shard.device]: shard for shard in shims.shard_arrays_of(data)}
    return [shards[number] for number in sorted(shards)]


def from_blocks(type_: ArrayType, blocks: Sequence[np.ndarray]) -> Any:
    numbers = shards_of(type_).by_device
    parts = [blocks[number] for number in numbers.values()]
    # Without x64, 64-bit data would be narrowed.
    with config.enable_x64(True), jax.transfer_guard_host_to_device("allow"):
        data = pxla.batched_device_put(
            type_.aval, type_.sharding, parts, [*numbers], type_.is_committed
        )
    return data if type_.key_impl is None else prng.PRNGKeyArray(type_.key_impl, data)


def device_copies(arrays: Sequence[Any]) -> list[Any]:
    """Copies that outlive a donation. It neither waits for the arrays nor compiles."""
    shardings = [array.sharding for array in arrays]
    if not all(x.is_fully_addressable for x in shardings):
        return [*map(copy_by_shards, arrays)]
    return _copies(arrays, shardings)


def _copies(arrays: Sequence[Any], shardings: list[Any]) -> list[Any]:
    devices = [*map(shims.device_list_of, shardings)]
    semantics = [xla_client.ArrayCopySemantics.ALWAYS_COPY] * len(arrays)
    copy = xla_client.batched_copy_array_to_devices_with_sharding
    with jax.transfer_guard_device_to_device("allow"):
        return list(copy(arrays, devices, shardings, semantics))


def cpu_copy(array: Any) -> Any:
    """Like `device_copies`, for one on the CPU. Once it is ready, NumPy is much quicker."""
    with suppress(RuntimeError):  # Its computation failed, and so will that of the copy.
        if array.is_ready():
            return np.array(array if _is_buffer(array) else _assembled(array))
    return device_copies([array])[0]


def copy_by_shards(array: Any) -> Any:
    """Like `device_copies`, for an array that may hold keys, or lie on other processes too."""
    data = data_of(array)
    shards = device_copies(shims.shard_arrays_of(data))
    copy = array_lib.ArrayImpl(data.aval, data.sharding, shards, shims.is_array_committed(data))
    return copy if data is array else prng.PRNGKeyArray(shims.key_impl_of(array), copy)


def send_to_host(found: Iterable[Any]) -> None:
    """Have an accelerator send each array once it is computed, so that no read need wait."""
    with jax.transfer_guard_device_to_host("allow"):
        for array in filter(is_device_array, found):
            with suppress(RuntimeError):  # It has been deleted, and its read will tell.
                data_of(array).copy_to_host_async()


def is_ref(value: Any) -> bool:
    """Whether it is a mutable array."""
    return is_ref_type(peek(value, "aval"))


def is_ref_type(aval: Any) -> bool:
    return isinstance(aval, AbstractRef)


@cache
def is_inexact(dtype: Any) -> bool:
    return bool(jax.dtypes.issubdtype(dtype, np.inexact))


def host_view(array: Any) -> Any | None:
    """None for an array whose computation failed. The shards of other processes read as zeros."""
    try:
        _raise_if_failed(array)
        if type(array) is not array_lib.ArrayImpl:
            return np.asarray(array)
        if array.platform() == "cpu" and (shards := shims.shard_arrays_of(array)):
            return _cpu_view(shards[0]) if array.is_fully_replicated else _assembled(array)
        if not (array.is_fully_addressable or array.is_fully_replicated):
            return _assembled(array)
        with jax.transfer_guard_device_to_host("allow"):
            return np.asarray(array)
    except RuntimeError:
        return None


def _assembled(array: Any) -> np.ndarray:
    whole = np.zeros(array.shape, array.dtype)
    for index, block in zip(shards_of(type_of(array)).indices, host_blocks(array), strict=True):
        whole[index] = block
    return whole


def is_key(array: Any) -> bool:
    """Whether an array, or the type of one, holds typed keys."""
    return hasattr(array, "dtype") and jax.dtypes.issubdtype(array.dtype, jax.dtypes.prng_key)


def numbers_of(array: Any) -> Any:
    """The data of typed keys, which NumPy cannot read, and any other array as it is."""
    return jax.random.key_data(array) if is_key(array) else array


def identity_of(array: Any) -> int:
    """JAX unpacks a typed key and wraps its parts anew, with no operation on the key itself."""
    return id(data_of(array))


def wait_for(found: Iterable[Any]) -> None:
    for array in found:
        with suppress(RuntimeError):  # The program will get this error too.
            array.block_until_ready()


def wait_if_on_several_cpus(results: list[Any]) -> list[Any]:
    """XLA can run out of threads for queued CPU collectives, and then ends the process."""
    first = results[0] if results else None
    if is_device_array(first) and len(data_of(first).sharding.device_set) > 1 and is_on_cpu(first):
        wait_for(results)
    return results
