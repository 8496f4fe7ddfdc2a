"""Invisible marks in JAX's name stack, which tie each derivative to its forward operation.

JAX hands an operation's name stack on to its tangent, and from there to its transpose. A tag adds
nothing to the stack's text, so compiled programs, their metadata and cache keys are the same.
"""

import itertools
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from typing import Any, NamedTuple

from .._jax import source_info_util
from ..jaxpr.jaxprs import Equation, Jaxpr
from ..jaxpr.rewriter import Rewriter
from ..model.primitives import REMATS

current = source_info_util._source_info_context
"""Its attribute `context` is the source info that this thread gives to new equations."""
_serials = itertools.count()


class Mark:
    __slots__ = ()
    name = ""

    def wrap(self, _names: list[str]) -> None:
        """Called when JAX writes the name stack out."""


class Tag(Mark):
    """Stands for one forward operation."""

    __slots__ = ("equation", "op", "serial", "traceback")

    def __init__(self, op: str, source: Any, equation: int | None = None) -> None:
        self.op = op
        self.serial = next(_serials)
        self.equation = equation
        """The `id` of the equation that it was put on, if it was put on one."""
        self.traceback = None
        """For a checkpoint, whose equations JAX inlines without saying where it was called."""
        if op in REMATS:
            self.traceback = source.traceback or source_info_util.current().traceback


class _BackwardMark(Mark):
    """Marks all that a backward pass does, even what JAX does not call transposed."""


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
        elif kind is _BackwardMark or part.name == "transpose":
            is_backward = True
        elif part.name == "jvp":
            is_differentiated = True
    return Marks(tuple(scopes), tuple(tags), is_differentiated, is_backward)


def checkpoint_tracebacks(marks: Sequence[Tag], eqn: Equation) -> list[Any]:
    """Of each checkpoint from which a gradient has inlined the equation, innermost first."""
    around = (x for x in reversed(marks) if x.op != eqn.primitive.name)
    return [x.traceback for x in around if x.traceback is not None]


def marked(source: Any, mark: Any) -> Any:
    return source.replace(name_stack=source_info_util.NameStack((*source.name_stack.stack, mark)))


def with_tag(source: Any, op: str) -> Any:
    """Source info with a new tag for the operation `op`."""
    return marked(source, Tag(op, source))


@contextmanager
def backward_pass() -> Iterator[None]:
    outer = current.context
    current.context = marked(outer, _BackwardMark())
    try:
        yield
    finally:
        current.context = outer


class _Tagger(Rewriter):
    def equation(self, eqn: Equation) -> list[Equation]:
        source = marked(eqn.source_info, Tag(eqn.primitive.name, eqn.source_info, id(eqn)))
        # Transposing a solve swaps its jaxprs, which would carry their tags into the backward pass.
        inner = eqn if eqn.primitive.name == "custom_linear_solve" else self.descend(eqn)
        return [inner.replace(source_info=source)]


_tagger = _Tagger()


def tagged(jaxpr: Jaxpr) -> Jaxpr:
    """A copy with a tag on each equation. Being new, it is in none of JAX's caches untagged."""
    return _tagger(jaxpr)


def is_batched(eqn: Equation) -> bool:
    """Whether the equation was traced under `vmap`."""
    return vmap_depth(eqn) > 0


def vmap_depth(eqn: Equation) -> int:
    parts = eqn.source_info.name_stack.stack
    return sum(type(x) is source_info_util.Transform and x.name == "vmap" for x in parts)
