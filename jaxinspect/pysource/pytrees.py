"""One level of a pytree at a time, which JAX's public API offers only in later releases."""

from typing import Any

import jax

from .._jax import tree_util


def children_of(value: Any) -> tuple[list[tuple[str, Any]], Any] | None:
    """A container's children, each with its piece of path, and its static data. None for a leaf."""
    if jax.tree_util.default_registry.flatten_one_level(value) is None:
        return None
    if isinstance(value, tuple) and hasattr(value, "_fields"):  # JAX misnames these children.
        return [(f".{name}", child) for name, child in zip(value._fields, value, strict=True)], None
    children, static = tree_util.flatten_one_level_with_keys(value)
    return [(_step(key), child) for key, child in children], static


def _step(key: Any) -> str:
    return f"[{key.key}]" if isinstance(key, jax.tree_util.FlattenedIndexKey) else str(key)
