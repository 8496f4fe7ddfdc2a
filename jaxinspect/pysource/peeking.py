"""Inspects the user's objects without calling their `__getattr__`, which may do real work.

That of a Linen module, for one, runs the module's `setup`.
"""

import inspect
from functools import partial
from types import MethodType
from typing import Any

import jax

from .._jax import tree_util

MAX_WRAPPERS = 32
"""How far a chain of wrappers is followed, since it may be a cycle."""


def peek(value: Any, name: str, default: Any = None) -> Any:
    """`getattr`, less its fallback on `__getattr__`."""
    kind: Any = type(value)
    try:
        return kind.__getattribute__(value, name)
    except AttributeError:
        return default


def parameters_of(function: Any) -> list[inspect.Parameter] | None:
    """A callable's parameters. None if it has no signature."""
    if not callable(function):
        return None
    try:
        return [*inspect.signature(_plain(function)).parameters.values()]
    except (TypeError, ValueError):
        return None


def _plain(function: Any) -> Any:
    """The same signature, without a callable object: `inspect` asks it for a dozen attributes."""
    for _ in range(MAX_WRAPPERS):
        if isinstance(function, MethodType | type) or peek(function, "__signature__") is not None:
            return function
        if (wrapped := peek(function, "__wrapped__")) is None:
            break
        function = wrapped
    if isinstance(function, partial):
        return partial(_plain(function.func), *function.args, **function.keywords)
    call = inspect.getattr_static(type(function), "__call__", None)
    return MethodType(call, function) if inspect.isfunction(call) else function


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
