"""Following a random key from one operation to the next."""

from typing import Any


def identity_of(array: Any) -> int:
    """JAX unpacks a typed key and wraps its parts anew, with no operation on the key itself."""
    return id(getattr(array, "_base_array", array))
