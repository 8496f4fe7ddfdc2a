"""Silent marks in JAX's name stack, which tie each derivative to the operation that it came from.

JAX hands an operation's name stack on to its tangent, and from there to its transpose. A tag adds
nothing to the stack's text, so compiled programs, their metadata and cache keys are the same.
"""

import itertools
import threading
import weakref
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from typing import Any, NamedTuple

from .._jax import ad, source_info_util
from ..jaxpr.jaxprs import JAXPR_TYPES, Equation, Jaxpr, open_jaxpr, with_equations
from . import hub

_context = source_info_util._source_info_context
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


@contextmanager
def backward_pass() -> Iterator[None]:
    outer = _context.context
    _context.context = _marked(outer, _Backward())
    try:
        yield
    finally:
        _context.context = outer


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


_lock = threading.Lock()
_users = 0
_patches = ExitStack()


def install(undo: ExitStack) -> None:
    """Tag the gradients that anyone takes, until `undo` closes. Uses may overlap."""
    global _users
    with _lock:
        if not _users:
            with ExitStack() as patches:
                _patch(patches)
                _patches.push(patches.pop_all())
        _users += 1
        undo.callback(_release)


def _release() -> None:
    global _users
    with _lock:
        _users -= 1
        if not _users:
            _patches.close()


def _patch(undo: ExitStack) -> None:
    for trace in (ad.LinearizeTrace, ad.JVPTrace):
        hub.patch(undo, trace, "process_primitive", _tagging_primitive)
        for name in ("custom_jvp_call", "custom_vjp_call", "shard_map"):
            hub.patch(undo, trace, f"process_{name}", _tagging)
    for name in ("backward_pass", "backward_pass3"):
        hub.patch(undo, ad, name, _marking_backward)


def _tagging(original: Any) -> Any:
    def process(trace: Any, primitive: Any, *args: Any, **kwargs: Any) -> Any:
        outer = _context.context
        try:
            _context.context = _marked(outer, Tag(primitive.name, outer))
            return original(trace, primitive, *args, **kwargs)
        finally:
            _context.context = outer

    return process


def _tagging_primitive(original: Any) -> Any:
    """As `_tagging`, without the cost of `*args`: this runs for every operation."""

    def process(trace: Any, primitive: Any, args: Any, params: Any) -> Any:
        outer = _context.context
        try:
            _context.context = _marked(outer, Tag(primitive.name, outer))
            return original(trace, primitive, args, params)
        finally:
            _context.context = outer

    return process


def _marking_backward(original: Any) -> Any:
    def run_backward(jaxpr: Jaxpr, is_outermost: Any, *args: Any, **kwargs: Any) -> Any:
        if not is_outermost:
            return original(jaxpr, is_outermost, *args, **kwargs)
        with backward_pass():
            return original(jaxpr, is_outermost, *args, **kwargs)

    return run_backward
