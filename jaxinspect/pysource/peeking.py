"""Inspects the user's objects without calling their `__getattr__`, which may do real work.

That of a Linen module, for one, runs the module's `setup`.
"""

import inspect
from functools import partial
from types import MethodType
from typing import Any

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
