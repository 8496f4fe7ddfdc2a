"""A copy of an argument, from which it can be made again with the same bits, type and devices."""

from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

import numpy as np

from ..runtime import arrays
from ..runtime.arrays import ArrayType
from .store import Blob, bytes_of

INLINE_BYTES = 64 * 2**10
"""A block up to this size is held as plain bytes, to be stored with many others."""
_COMPARED_WHOLE = 4 * 2**20
_WINDOWS = 32


class HostType(NamedTuple):
    shape: tuple[int, ...]
    dtype: np.dtype[Any]


class Snapshot(NamedTuple):
    type: ArrayType | HostType
    blocks: tuple[bytes | Blob, ...]

    @property
    def nbytes(self) -> int:
        return sum(len(x) if isinstance(x, bytes) else x.nbytes for x in self.blocks)

    @property
    def is_inline(self) -> bool:
        return isinstance(self.blocks[0], bytes)

    def load(self) -> Any:
        """A new array, which may be donated."""
        blocks = [_read(block, 0, None) for block in self.blocks]
        if isinstance(self.type, HostType):
            return blocks[0].view(self.type.dtype).reshape(self.type.shape)
        shape, dtype = arrays.shards_of(self.type).shape, self.type.aval.dtype
        return arrays.from_blocks(self.type, [x.view(dtype).reshape(shape) for x in blocks])

    def is_like(self, array: Any) -> bool:
        type_ = self.type if isinstance(self.type, HostType) else self.type.aval
        return bool((type_.shape, type_.dtype) == (array.shape, array.dtype))

    def matches(self, array: Any, *, is_thorough: bool = True) -> bool:
        """Whether the array has these bits. Without `is_thorough`, a large one is only sampled."""
        return all(
            np.array_equal(_read(block, start, stop), data[start:stop])
            for block, data in zip(
                self.blocks, map(bytes_of, arrays.host_blocks(array)), strict=True
            )
            for start, stop in _windows(data.nbytes, is_thorough)
        )

    def holds_the_same_as(self, other: "Snapshot") -> bool:
        """Large ones are only sampled."""
        return (self.nbytes, len(self.blocks)) == (other.nbytes, len(other.blocks)) and all(
            np.array_equal(_read(x, *window), _read(y, *window))
            for x, y in zip(self.blocks, other.blocks, strict=True)
            for window in _windows(self.nbytes // len(self.blocks), is_thorough=False)
        )


def _read(block: bytes | Blob, start: int, stop: int | None) -> np.ndarray:
    if isinstance(block, bytes):
        return np.frombuffer(block, np.uint8)[start:stop].copy()
    return block.read(start, stop)


def _windows(nbytes: int, is_thorough: bool) -> Iterator[tuple[int, int]]:
    yield 0, 256  # A buffer that was filled again mostly differs at once.
    if is_thorough or nbytes <= _COMPARED_WHOLE:
        yield from ((x, x + _COMPARED_WHOLE) for x in range(0, nbytes, _COMPARED_WHOLE))
    else:
        yield from ((x, x + INLINE_BYTES) for x in range(0, nbytes, nbytes // _WINDOWS))


def numpy_snapshot(array: np.ndarray, put: Callable[[np.ndarray], Blob | None]) -> Snapshot | None:
    """None if there is no room."""
    copy = array.tobytes() if array.nbytes <= INLINE_BYTES else put(array)
    return None if copy is None else Snapshot(HostType(array.shape, array.dtype), (copy,))


def snapshot_of(
    array: Any,
    put: Callable[[np.ndarray], Blob | None],
    source: Any = None,
    inspect: Callable[[np.ndarray], None] | None = None,
) -> Snapshot | None:
    """A copy of the shards that this process holds. None if there is no room.

    `source` is the host array that it was transferred from, which is read in its place.
    """
    if type(array) is np.ndarray or isinstance(array, np.generic):
        return numpy_snapshot(np.asarray(array), put)
    type_ = arrays.type_of(array)
    if source is None and arrays.is_device_array(array):
        blocks = arrays.host_blocks(array)
    else:
        whole = np.asarray(array if source is None else source, type_.aval.dtype)
        blocks = (whole[index] for index in arrays.shards_of(type_).indices)
    stored: list[bytes | Blob] = []
    for block in blocks:
        if inspect:
            inspect(block)
        copy = block.tobytes() if block.nbytes <= INLINE_BYTES else put(block)
        if copy is None:
            return None
        stored.append(copy)
    return Snapshot(type_, tuple(stored))
