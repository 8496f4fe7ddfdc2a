"""Invisible marks in JAX's name stack, which tie each derivative to its forward operation.

JAX hands an operation's name stack on to its tangent, and from there to its transpose. A tag adds
nothing to the stack's text, so compiled programs, their metadata and cache keys are the same.
"""

import itertools
import weakref
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any, NamedTuple

from .._jax import source_info_util
from ..jaxpr.jaxprs import JAXPR_TYPES, Equation, Jaxpr, open_jaxpr, with_equations

current = source_info_util._source_info_context
"""Its attribute `context` is the source info that this thread gives to new equations."""
_serials = itertools.count()


class Tag:
    """Stands for one forward operation."""

    __slots__ = ("equation", "op", "serial", "traceback")
    name = ""

    def __init__(self, op: str, source: Any, equation: int | None = None) -> None:
        self.op = op
        self.serial = next(_serials)
        self.equation = equation
        """The `id` of the equation that it was put on, if it was put on one."""
        self.traceback = None
        """For a checkpoint, whose equations JAX inlines without saying where it was called."""
        if op.startswith("remat"):
            self.traceback = source.traceback or source_info_util.current().traceback

    def wrap(self, _names: list[str]) -> None:
        """Called when JAX writes the name stack out."""


class _Backward:
    """Marks all that a backward pass does, even what JAX does not call transposed."""

    name = ""
    wrap = Tag.wrap


class Marks(NamedTuple):
    """What an equation's name stack says."""

    scopes: tuple[str, ...]
    tags: tuple[Tag, ...]
    is_differentiated: bool
    is_backward: bool


def marks_of(name_stack: Any) -> Marks:
    scopes, tags = [], []
    is_differentiated = is_backward = False
    for part in name_stack.stack:
        kind = type(part)
        if kind is Tag:
            if part not in tags:  # JAX repeats part of the stack when it transposes a checkpoint.
                tags.append(part)
        elif kind is source_info_util.Scope:
            scopes.append(part.name)
        elif kind is _Backward or part.name == "transpose":
            is_backward = True
        elif part.name == "jvp":
            is_differentiated = True
    return Marks(tuple(scopes), tuple(tags), is_differentiated, is_backward)


def _marked(source: Any, mark: Any) -> Any:
    name_stack = source_info_util.NameStack((*source.name_stack.stack, mark))
    return source_info_util.SourceInfo(source.traceback, name_stack)


def with_tag(source: Any, op: str) -> Any:
    """Source info with a new tag for the operation `op`."""
    return _marked(source, Tag(op, source))


@contextmanager
def backward_pass() -> Iterator[None]:
    outer = current.context
    current.context = _marked(outer, _Backward())
    try:
        yield
    finally:
        current.context = outer


_copies: "weakref.WeakKeyDictionary[Any, Jaxpr]" = weakref.WeakKeyDictionary()


def tagged(jaxpr: Jaxpr) -> Jaxpr:
    """A copy with a tag on each equation. Being new, it is in none of JAX's caches untagged."""
    if jaxpr not in _copies:
        eqns = [_tagged_equation(eqn) for eqn in open_jaxpr(jaxpr).eqns]
        _copies[jaxpr] = with_equations(jaxpr, eqns)
    return _copies[jaxpr]


def _tagged_equation(eqn: Equation) -> Equation:
    def copy(value: Any) -> Any:
        if isinstance(value, tuple) and value and isinstance(value[0], JAXPR_TYPES):
            return value if hasattr(value, "_fields") else tuple(map(copy, value))
        return tagged(value) if isinstance(value, JAXPR_TYPES) else value

    params = {name: copy(value) for name, value in eqn.params.items()}
    is_unchanged = all(params[name] is value for name, value in eqn.params.items())
    source = _marked(eqn.source_info, Tag(eqn.primitive.name, eqn.source_info, id(eqn)))
    return eqn.replace(params=eqn.params if is_unchanged else params, source_info=source)


def is_batched(eqn: Equation) -> bool:
    """Whether the equation was traced under `vmap`."""
    parts = eqn.source_info.name_stack.stack
    return any(type(x) is source_info_util.Transform and x.name == "vmap" for x in parts)
