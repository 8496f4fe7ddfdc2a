"""The log's unit of storage: some consecutive operations, and the inputs that they were given."""

import pickle
import zlib
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from typing import Any

import numpy as np

from .snapshots import Snapshot
from .store import Blob

Saved = Snapshot | int | float | complex
"""A Python scalar is saved as it is."""


@dataclass(slots=True)
class Contents:
    """Each result is numbered upward from 0, and each array from outside downward from -1."""

    kernels: list[int] = field(default_factory=list)
    """For each operation, the number of its kernel."""
    arguments: list[int] = field(default_factory=list)
    """The numbers of all their arguments, one operation after another."""
    inputs: dict[int, Saved] = field(default_factory=dict)


class Page:
    __slots__ = ("_blob", "_large", "_types", "first_operation", "first_value", "open")

    def __init__(self, first_operation: int, first_value: int) -> None:
        self.first_operation, self.first_value = first_operation, first_value
        self.open: Contents | None = Contents()
        self._blob: Blob | None = None
        self._types: list[Any] = []
        self._large: dict[int, Saved] = {}

    def close(self, put: Callable[[np.ndarray], Blob | None]) -> None:
        """Move the contents to the store. Where that has no room, they are lost."""
        assert self.open
        types: dict[Any, int] = {}
        small: dict[int, Any] = {}
        for number, saved in self.open.inputs.items():
            if not isinstance(saved, Snapshot):
                small[number] = saved
            elif saved.is_inline:
                small[number] = types.setdefault(saved.type, len(types)), saved.blocks
            else:
                self._large[number] = saved
        parts = pack(self.open.kernels), pack(self.open.arguments), small
        self._blob = put(np.frombuffer(pickle.dumps(parts), np.uint8))
        self._types, self.open = [*types], None

    def read(self) -> Contents | None:
        if self.open or self._blob is None:
            return self.open
        kernels, arguments, small = pickle.loads(self._blob.read().data)
        inputs = {
            number: Snapshot(self._types[saved[0]], saved[1]) if type(saved) is tuple else saved
            for number, saved in small.items()
        }
        return Contents(unpack(kernels).tolist(), unpack(arguments).tolist(), inputs | self._large)


def pack(numbers: Sequence[int]) -> bytes:
    """In a loop the differences repeat, so they shrink to almost nothing."""
    return zlib.compress(np.diff(np.array(numbers, np.int64), prepend=0).data, 1)


def unpack(packed: bytes) -> np.ndarray:
    return np.frombuffer(zlib.decompress(packed), np.int64).cumsum()
