"""Array contents, which follow the tables as raw bytes. NumPy loads only if there are any."""

import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import Any

from .limits import damaged


@dataclass
class Stored:
    """A row of the table of arrays."""

    dtype: str
    shape: tuple[int, ...]


def row_of(array: Any) -> Stored:
    return Stored(array.dtype.name, array.shape)


def arrays_in(data: bytes, rows: Sequence[Stored]) -> Iterator[Any]:
    """Read-only views of `data`, which they must fill exactly."""
    start = 0
    for row in rows:
        import numpy as np

        dtype = _dtype_named(row.dtype)
        try:
            array = np.ndarray(row.shape, dtype, data, start)
        except (TypeError, ValueError, OverflowError):
            raise damaged("an array does not fit the bytes that hold it") from None
        start += math.prod(array.shape) * dtype.itemsize
        yield array
    if start != len(data):
        raise damaged("there are bytes after its end")


def _dtype_named(name: str) -> Any:
    """The numeric dtype of this name.

    Only numbers: an array of objects would be an array of addresses.
    """
    import ml_dtypes
    import numpy as np

    scalar = vars(ml_dtypes).get(name) or np.sctypeDict.get(name)
    is_dtype = isinstance(scalar, type) and issubclass(scalar, np.generic)
    if not (is_dtype and name.startswith(("bool", "int", "uint", "float", "bfloat", "complex"))):
        raise damaged(f"an array has the unknown dtype {name[:40]!r}")
    return np.dtype(scalar)
