"""The stack of functions that each thread is tracing.

An `ActiveTrace` holds JAX's trace only weakly, since JAX's leak checker reports any trace that is
still referred to.
"""

import sys
import threading
import weakref
from collections.abc import Iterator, Sequence
from contextlib import ExitStack, contextmanager
from typing import Any

import jax

from .._jax import core, pe, shims
from ..jaxpr.jaxprs import Equations, Jaxpr, Var
from ..jaxpr.pending import PendingEquations
from ..runtime import tracers
from . import events, tape
from .events import event
from .origins import Origin
from .shortcuts import NO_SHORTCUTS


class ActiveTrace:
    """A function being traced, and where its equations are collected."""

    def __init__(self, kind: str, trace: Any, owns_jaxpr: bool) -> None:
        self.kind = kind
        self.parent = thread.active
        self.owns_jaxpr = owns_jaxpr
        self.names: dict[Var, str] = {}
        self.function_id = 0
        self.is_open = self.is_captured = False
        self.awaits_backward = kind == "grad"
        self.exit_token: int | None = None
        self.tape: tape.Tape | None = None
        self._outer_tape: tape.Tape | None = None
        self._trace = trace and weakref.ref(trace)
        staging = _staging_trace(trace)
        self._staging = staging and weakref.ref(staging)
        self._start = len(staging.frame.tracing_eqns) if staging else 0
        self.aliases: dict[int, Any] = {}

    @property
    def is_eager(self) -> bool:
        return self._staging is None

    def inputs(self) -> list[tuple[str, Any]]:
        """JAX's name and abstract value for each input of the jaxpr that this trace builds."""
        frame = self.frame()
        names = frame.debug_info.arg_names or ()
        avals = [var.aval for var in frame.invars]
        return list(
            zip(names if len(names) == len(avals) else [""] * len(avals), avals, strict=True)
        )

    def start_tape(self, room: int) -> None:
        """Start writing down the operations of an eager trace, at most `room` of them."""
        if self.tape is None:
            self.tape = tape.thread.tape = tape.thread.tape or tape.Tape()
            self._start = len(self.tape.eqns)
        self.tape.room = max(self.tape.room, self._start + room)

    def name_input(self, value: Any, path: str) -> None:
        """Give a pytree path to an argument of a trace that has no jaxpr of its own."""
        if variable := self.variable_of(value):
            self.names.setdefault(variable, path)
            if self.tape is not None:
                self.tape.expect_copies(value)

    def variable_of(self, value: Any) -> Var | None:
        """The variable that stands for an array or a tracer in this trace's equations."""
        if id(value) in self.aliases:
            value = self.aliases[id(value)]()
        else:
            *_, value = tracers.unwrapped(value)
        if self.tape is not None and hasattr(value, "shape"):
            value = self.tape.atom(value)
        return value if isinstance(value, Var) else None

    def closed_over(self) -> dict[Var, Any]:
        """The value behind each constant of the jaxpr that is being built."""
        frame = self.frame()
        return shims.constants_of(frame) if frame else {}

    def owns(self, value: Any) -> bool:
        """Whether this is one of this trace's own tracers."""
        is_tracer = isinstance(value, jax.core.Tracer) and self.exit_token is not None
        return is_tracer and shims.trace_of(value) is self._trace()

    def equations(self) -> Equations | None:
        """The equations collected since this trace opened."""
        if self.tape is not None:
            eqns, digests = self.tape.eqns[self._start :], self.tape.digests
            return Equations(eqns, list(self.names), names=self.names, digests=digests)
        if (frame := self.frame()) is None:
            return None
        inputs = list(frame.invars if self.owns_jaxpr else self.names)
        return Equations(PendingEquations(frame, self._start), inputs, names=self.names)

    def count_equations(self) -> int:
        """About how many `equations` would give, without copying them."""
        if self.tape is not None:
            return len(self.tape.eqns) - self._start
        frame = self.frame()
        return len(frame.tracing_eqns) - self._start if frame else 0

    def take_dropped(self) -> int:
        """How many equations the tape has had no room for since this was last asked."""
        if self.tape is None:
            return 0
        dropped, self.tape.dropped = self.tape.dropped, 0
        return dropped

    def frame(self) -> Any:
        trace = self._staging and self._staging()
        return trace and trace.frame

    def enter(self) -> None:
        self._outer_tape = tape.thread.tape
        tape.thread.tape = self.tape or self._outer_tape
        thread.active, self.is_open = self, True
        events.thread_state.shortcuts = NO_SHORTCUTS

    def leave(self, error: BaseException | None) -> None:
        thread.active, tape.thread.tape = self.parent, self._outer_tape
        self.is_open = False
        if error is None and self.exit_token is not None and (trace := self._trace()):
            tracers.finished.add(trace)
        thread.unfinished = self if error is None and self.owns_jaxpr else None
        if self.kind == "grad":
            thread.gradient = self if error is None else None
        trace_closed.emit(self, error)


@event
def trace_opened(active: ActiveTrace, origin: Origin, /) -> None:
    """A function is about to be traced."""


@event
def trace_closed(active: ActiveTrace, error: BaseException | None, /) -> None:
    """It has returned or raised.

    This comes a second time after the backward pass of `grad`, or if JAX rejects the results.
    """


@event
def trace_staged(active: ActiveTrace, jaxpr: Jaxpr, consts: Sequence[Any], /) -> None:
    """JAX has turned a closed trace into a jaxpr."""


class _TraceStack(threading.local):
    active: ActiveTrace | None = None
    unfinished: ActiveTrace | None = None
    """Closed, but still to get its jaxpr."""
    gradient: ActiveTrace | None = None
    """Closed, but still to get its backward pass."""
    may_trace = True


thread = _TraceStack()


class WouldTraceError(Exception):
    """Raised in place of running a function that `cached_only` forbids to run."""


@contextmanager
def cached_only() -> Iterator[None]:
    """Make JAX raise `WouldTraceError` instead of tracing a function."""
    thread.may_trace = False
    try:
        yield
    finally:
        thread.may_trace = True


@contextmanager
def captured(origin: Origin) -> Iterator[ActiveTrace]:
    """Open a trace for a library's own tracer. The caller emits `trace_staged` afterwards."""
    active = ActiveTrace(origin.kind, None, owns_jaxpr=False)
    active.is_captured = True
    announce(origin, active)
    try:
        yield active
    except BaseException as error:
        active.leave(error)
        raise
    active.leave(None)


def current() -> ActiveTrace | None:
    return thread.active


def is_staging() -> bool:
    return _staging_trace(core.trace_ctx.trace) is not None


def fail_unfinished(error: BaseException) -> None:
    """Mark the trace that just closed as failed, since JAX has rejected its results."""
    active, thread.unfinished = thread.unfinished, None
    if active is not None and active.owns_jaxpr:
        trace_closed.emit(active, error)


def _staging_trace(trace: Any) -> Any | None:
    while trace is not None and not isinstance(trace, pe.DynamicJaxprTrace):
        trace = getattr(trace, "parent_trace", None)
    return trace


def announce(origin: Origin, active: ActiveTrace) -> ActiveTrace:
    """Enter a trace, and emit `trace_opened`."""
    _renew_recursion_limit()
    active.function_id = id(origin.function)
    active.enter()
    trace_opened.emit(active, origin)
    return active


_FRAMES_FOR_HANDLERS = 200
_recursion_limits: list[int] = []
"""While recording, the program's limit and the raised one."""


def raise_recursion_limit(undo: ExitStack) -> None:
    """Make room for the hooks' frames, so that they take none of the user's stack."""
    undo.callback(_restore_recursion_limit)
    _raise_recursion_limit()


def _renew_recursion_limit() -> None:
    """The program may have set a limit of its own since the recording began."""
    if _recursion_limits and sys.getrecursionlimit() != _recursion_limits[1]:
        _raise_recursion_limit()


def _raise_recursion_limit() -> None:
    # The hooks add up to a quarter to the frames of a nested transformation.
    limit = sys.getrecursionlimit()
    _recursion_limits[:] = limit, min(limit + limit // 2 + _FRAMES_FOR_HANDLERS, 2**31 - 1)
    sys.setrecursionlimit(_recursion_limits[1])


def _restore_recursion_limit() -> None:
    limit, raised = _recursion_limits
    _recursion_limits.clear()
    if sys.getrecursionlimit() == raised:
        sys.setrecursionlimit(limit)
