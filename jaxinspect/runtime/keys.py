"""Telling a random key, and following it from one operation to the next."""

from typing import Any

import jax

from .._jax.shims import data_of


def is_key(array: Any) -> bool:
    """Whether an array, or the type of one, holds typed keys."""
    return hasattr(array, "dtype") and jax.dtypes.issubdtype(array.dtype, jax.dtypes.prng_key)


def numbers_of(array: Any) -> Any:
    """The data of typed keys, which NumPy cannot read, and any other array as it is."""
    return jax.random.key_data(array) if is_key(array) else array


def identity_of(array: Any) -> int:
    """JAX unpacks a typed key and wraps its parts anew, with no operation on the key itself."""
    return id(data_of(array))
