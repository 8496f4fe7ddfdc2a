"""Long columns of whole numbers, which take no Python object each."""

import struct
import zlib
from array import array
from collections.abc import Sequence
from typing import TypeAlias

import numpy as np

Numbers: TypeAlias = "array[int]"


def numbers(values: Sequence[int] | np.ndarray = ()) -> Numbers:
    if isinstance(values, range):
        values = np.arange(values.start, values.stop, values.step)
    if isinstance(values, np.ndarray):
        return array("q", values.astype(np.int64, copy=False).tobytes())
    return array("q", struct.pack(f"{len(values)}q", *values))  # Thrice as quick as `array` alone.


def pack(column: Numbers) -> bytes:
    """In a loop the differences repeat, so they shrink to almost nothing."""
    return zlib.compress(np.diff(np.array(column), prepend=0).data, 1)


def unpack(packed: bytes) -> Numbers:
    return array("q", np.frombuffer(zlib.decompress(packed), np.int64).cumsum().tobytes())
