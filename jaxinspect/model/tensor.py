"""The type of an array, without its contents."""

import re
from dataclasses import dataclass
from functools import lru_cache

_KINDS = {"float": "f", "bfloat": "bf", "int": "i", "uint": "u", "complex": "c"}


@dataclass(frozen=True, slots=True)
class Sharding:
    """Where an array lives."""

    text: str
    parts: tuple[int, ...] = ()
    """Into how many pieces each axis is cut. Empty when nothing is cut."""

    def __str__(self) -> str:
        return self.text

    def __repr__(self) -> str:
        return f"<Sharding {self}>"


@dataclass(frozen=True, slots=True)
class Tensor:
    """The type of an array, without its contents. It prints as JAX would: `f32[4,32]`.

    `dtype` is a name, such as "float32". A symbolic dimension is a string, and counts as no bytes.
    """

    shape: tuple[int | str, ...]
    dtype: str
    nbytes: int
    weak: bool = False
    sharding: Sharding | None = None

    @property
    def is_inexact(self) -> bool:
        """Whether it can have a derivative."""
        return self.dtype.startswith(("float", "bfloat", "complex")) and self.dtype != "float0"

    def __str__(self) -> str:
        return _short_type(self.dtype, self.shape)

    def __repr__(self) -> str:
        return f"<Tensor {self}>"


@lru_cache(maxsize=4096)
def _short_type(dtype: str, shape: tuple[int | str, ...]) -> str:
    short = re.sub(r"^[a-z]+(?=\d)", lambda kind: _KINDS.get(kind[0], kind[0]), dtype)
    return f"{short}[{','.join(map(str, shape))}]"
