"""The type of an array, without its contents."""

import re
from collections.abc import Iterable
from dataclasses import dataclass
from functools import lru_cache
from typing import TypeVar

_Size = TypeVar("_Size")
_KINDS = {"float": "f", "bfloat": "bf", "int": "i", "uint": "u", "complex": "c"}
_SPEC_ENTRY = re.compile(r"\([^()]*\)|'[^']*'|\w+")

ONE_SHARD = "one shard"
"""The text of the sharding of an array inside `shard_map` or `pmap`."""
IN_TYPE = "on "
"""How the text of a sharding starts if it says only what JAX's type says, such as the mesh."""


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

    @property
    def is_global(self) -> bool:
        """False inside `shard_map` and `pmap`, where shape and bytes are those of one shard."""
        return self.sharding is None or self.sharding.text != ONE_SHARD

    @property
    def sharded_text(self) -> str:
        """With the mesh axes that split each dimension, as JAX writes them: `f32[4@data,32]`."""
        if not (self.sharding and self.sharding.parts):
            return str(self)
        entries = _SPEC_ENTRY.findall(self.sharding.text.partition(") over mesh(")[0][2:])
        sizes = [*self.shape]
        for axis, (_, entry, parts) in enumerate(
            zip(sizes, entries, self.sharding.parts, strict=False)
        ):
            if parts > 1:
                sizes[axis] = f"{sizes[axis]}@" + re.sub("[' ]", "", entry)
        return _short_type(self.dtype, tuple(sizes))

    def __str__(self) -> str:
        return _short_type(self.dtype, self.shape)

    def __repr__(self) -> str:
        return f"<Tensor {self}>"


@lru_cache(maxsize=4096)
def _short_type(dtype: str, shape: tuple[int | str, ...]) -> str:
    short = re.sub(r"^[a-z]+(?=\d)", lambda kind: _KINDS.get(kind[0], kind[0]), dtype)
    return f"{short}[{','.join(map(str, shape))}]"


def squeezed(shape: Iterable[_Size]) -> tuple[_Size, ...]:
    return tuple(size for size in shape if size != 1)
