"""Storage that a trace owns, and that is emptied when the trace ends.

A tracer refers to its trace, so a global table of tracers would keep their traces alive even with
weak keys. This storage is an attribute of the trace itself, and nothing else refers to it.
"""

import weakref
from typing import Any

from ..._jax import core

_NAME = "_jaxinspect_storage"


class TraceLocalStorage:
    def __init__(self) -> None:
        self.contents = weakref.WeakKeyDictionary[Any, Any]()
        """By owner."""
        self.nested = weakref.WeakSet[TraceLocalStorage]()

    def empty(self) -> None:
        self.contents.clear()
        # JAX marks no end to a `jvp`, nor to a trace that raised, and their tracers wrap ours.
        for storage in list(self.nested):
            storage.empty()

    __del__ = empty


def is_tracing() -> bool:
    trace = core.trace_ctx.trace
    return trace is not None and not isinstance(trace, core.EvalTrace)


def current_storage(create: bool = False) -> TraceLocalStorage | None:
    """Return the storage of the innermost trace. None outside a trace, or if it can hold none."""
    return _storage_of(core.trace_ctx.trace, create)


def _storage_of(trace: Any, create: bool) -> TraceLocalStorage | None:
    if trace is None or isinstance(trace, core.EvalTrace):
        return None
    # A trace that builds a jaxpr takes no attributes, but has a table that it drops as it ends.
    holder = getattr(getattr(trace, "frame", None), "constid_to_tracer", trace)
    attributes = getattr(holder, "__dict__", None)
    if attributes is None:
        return None
    if create and _NAME not in attributes:
        attributes[_NAME] = storage = TraceLocalStorage()
        if holder is trace:
            _empty_when_invalidated(trace)
        if outer := _storage_of(getattr(trace, "parent_trace", None), create):
            outer.nested.add(storage)
    found: TraceLocalStorage | None = attributes.get(_NAME)
    return found


def _empty_when_invalidated(trace: Any) -> None:
    """Empty the storage in `trace.invalidate`, which runs just before JAX's leak checker."""
    reference = weakref.ref(trace)

    def invalidate() -> None:
        ending: Any = reference()
        del ending.invalidate
        vars(ending).pop(_NAME).empty()
        ending.invalidate()

    trace.invalidate = invalidate
