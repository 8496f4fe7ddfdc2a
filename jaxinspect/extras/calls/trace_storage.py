"""Storage that a trace owns, and that is emptied when the trace ends.

A tracer refers to its trace. So a table of ours that held tracers would keep their trace alive for
good, even with weak keys. A locker hangs on the trace itself, and nothing else holds it.
"""

import weakref
from typing import Any

from ..._jax import core

_NAME = "_jaxinspect_locker"


class Locker:
    def __init__(self) -> None:
        self.contents = weakref.WeakKeyDictionary[Any, Any]()
        """By owner."""
        self.nested = weakref.WeakSet[Locker]()

    def empty(self) -> None:
        self.contents.clear()
        # JAX marks no end to a `jvp`, nor to a trace that raised, and their tracers wrap ours.
        for locker in list(self.nested):
            locker.empty()

    __del__ = empty


def is_tracing() -> bool:
    trace = core.trace_ctx.trace
    return trace is not None and not isinstance(trace, core.EvalTrace)


def current_locker(create: bool = False) -> Locker | None:
    """The locker of the innermost trace. None outside a trace, and where none can be hung."""
    return _locker_of(core.trace_ctx.trace, create)


def _locker_of(trace: Any, create: bool) -> Locker | None:
    if trace is None or isinstance(trace, core.EvalTrace):
        return None
    # A trace that builds a jaxpr takes no attributes, but has a table that it drops as it ends.
    holder = getattr(getattr(trace, "frame", None), "constid_to_tracer", trace)
    attributes = getattr(holder, "__dict__", None)
    if attributes is None:
        return None
    if create and _NAME not in attributes:
        attributes[_NAME] = locker = Locker()
        if holder is trace:
            _empty_when_invalidated(trace)
        if outer := _locker_of(getattr(trace, "parent_trace", None), create):
            outer.nested.add(locker)
    found: Locker | None = attributes.get(_NAME)
    return found


def _empty_when_invalidated(trace: Any) -> None:
    """JAX invalidates a trace just before it looks for leaked tracers."""
    reference = weakref.ref(trace)

    def invalidate() -> None:
        ending: Any = reference()
        del ending.invalidate
        vars(ending).pop(_NAME).empty()
        ending.invalidate()

    trace.invalidate = invalidate
