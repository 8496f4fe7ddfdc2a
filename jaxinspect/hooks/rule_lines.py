"""Keeps the lines of a custom derivative rule, which JAX may replace with that of the call.

Each goes into an invisible mark in the name stack, as in `tags`, so tracebacks stay as they were.
"""

import sys
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

from .._jax import source_info_util
from ..jaxpr.jaxprs import Equation
from . import tags

_ASKS_FOR_A_TRACEBACK = source_info_util.current.__code__


class _Line(tags.Mark):
    __slots__ = ("traceback",)

    def __init__(self, traceback: Any) -> None:
        self.traceback = traceback


class _InRule:
    """Stands for JAX's source info. As it shows no traceback, JAX offers it each operation's."""

    traceback = None

    def __init__(self, call: Any, name_stack: Any) -> None:
        self._call, self.name_stack = call, name_stack

    def replace(self, *, traceback: Any = None, name_stack: Any = None) -> Any:
        if sys._getframe(1).f_code is _ASKS_FOR_A_TRACEBACK:
            source = source_info_util.SourceInfo(self._call.traceback or traceback, self.name_stack)
            return tags.marked(source, _Line(traceback))
        name_stack = self.name_stack if name_stack is None else name_stack
        if traceback is None and name_stack.stack:
            return _InRule(self._call, name_stack)
        # An empty stack begins another jaxpr, which JAX may use again outside the rule.
        return self._call.replace(traceback=traceback, name_stack=name_stack)


@contextmanager
def marking_lines() -> Iterator[None]:
    thread: Any = tags.current
    outer = thread.context
    thread.context = outer if type(outer) is _InRule else _InRule(outer, outer.name_stack)
    try:
        yield
    finally:
        thread.context = outer


def traceback_in_rule(eqn: Equation) -> Any | None:
    parts: tuple[Any, ...] = eqn.source_info.name_stack.stack
    return next((x.traceback for x in reversed(parts) if type(x) is _Line), None)
