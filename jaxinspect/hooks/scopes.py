"""The functions that each thread is tracing.

Events: `scope_opened(scope, origin)`, `scope_closed(scope, error)`, which may come twice, and
`scope_staged(scope, jaxpr, consts)`. A scope holds its trace only weakly, since JAX's leak checker
reports any trace that is still referred to.
"""

import threading
import weakref
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

from .._jax import core, pe
from ..jaxpr.jaxprs import Equations, Var
from ..jaxpr.staged import Staged
from ..runtime import tracers
from . import headroom, hub, tape
from .origins import Origin


class Scope:
    """A function being traced, and the place where its equations gather."""

    def __init__(self, kind: str, trace: Any, owns_jaxpr: bool) -> None:
        self.kind = kind
        self.parent = thread.scope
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
        """JAX's name and abstract value for each input of the jaxpr that this scope owns."""
        frame = self.frame()
        names = frame.debug_info.arg_names or ()
        avals = [var.aval for var in frame.invars]
        return list(
            zip(names if len(names) == len(avals) else [""] * len(avals), avals, strict=True)
        )

    def start_tape(self, room: int) -> None:
        """Note an eager scope's operations, at most `room` of them."""
        if self.tape is None:
            self.tape = tape.thread.tape = tape.thread.tape or tape.Tape()
            self._start = len(self.tape.eqns)
        self.tape.room = max(self.tape.room, self._start + room)

    def name_input(self, value: Any, path: str) -> None:
        """Give a pytree path to an argument of a scope that has no jaxpr of its own."""
        if variable := self.variable_of(value):
            self.names.setdefault(variable, path)
            if self.tape is not None:
                self.tape.expect_copies(value)

    def variable_of(self, value: Any) -> Var | None:
        """What an array or a tracer is called in the scope's equations."""
        if id(value) in self.aliases:
            value = self.aliases[id(value)]()
        else:
            *_, value = tracers.unwrapped(value)
        if self.tape is not None and hasattr(value, "shape"):
            value = self.tape.atom(value)
        return value if isinstance(value, core.Var) else None

    def closed_over(self) -> dict[Var, Any]:
        """The value behind each constant of the jaxpr that is being built."""
        frame = self.frame()
        return dict(frame.constvar_to_val) if frame else {}

    def owns(self, value: Any) -> bool:
        """Whether this is one of the scope's own tracers."""
        is_tracer = isinstance(value, core.Tracer) and self.exit_token is not None
        return is_tracer and value._trace is self._trace()

    def equations(self) -> Equations | None:
        """The equations gathered since the scope opened."""
        if self.tape is not None:
            eqns, digests = self.tape.eqns[self._start :], self.tape.digests
            return Equations(eqns, list(self.names), names=self.names, digests=digests)
        if (frame := self.frame()) is None:
            return None
        inputs = list(frame.invars if self.owns_jaxpr else self.names)
        return Equations(Staged(frame, self._start), inputs, names=self.names)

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
        thread.scope, self.is_open = self, True

    def leave(self, error: BaseException | None) -> None:
        thread.scope, tape.thread.tape = self.parent, self._outer_tape
        self.is_open = False
        if error is None and self.exit_token is not None and (trace := self._trace()):
            tracers.finished.add(trace)
        thread.unfinished = self if error is None and self.owns_jaxpr else None
        if self.kind == "grad":
            thread.gradient = self if error is None else None
        hub.emit("scope_closed", self, error)


class _Thread(threading.local):
    scope: Scope | None = None
    unfinished: Scope | None = None
    """Closed, but still to get its jaxpr."""
    gradient: Scope | None = None
    """Closed, but still to get its backward pass."""
    may_trace = True


thread = _Thread()


class WouldTraceError(Exception):
    """Raised in place of running a function that `cached_only` forbids to run."""


@contextmanager
def cached_only() -> Iterator[None]:
    thread.may_trace = False
    try:
        yield
    finally:
        thread.may_trace = True


@contextmanager
def captured(origin: Origin) -> Iterator[Scope]:
    """The scope of a library's own tracer, which hands over its jaxpr when it is done."""
    scope = Scope(origin.kind, None, owns_jaxpr=False)
    scope.is_captured = True
    announce(origin, scope)
    try:
        yield scope
    except BaseException as error:
        scope.leave(error)
        raise
    scope.leave(None)


def current() -> Scope | None:
    return thread.scope


def is_staging() -> bool:
    return _staging_trace(core.trace_ctx.trace) is not None


def fail_unfinished(error: BaseException) -> None:
    """Blame the scope that just closed, when JAX rejects what its function returned."""
    scope, thread.unfinished = thread.unfinished, None
    if scope is not None and scope.owns_jaxpr:
        hub.emit("scope_closed", scope, error)


def _staging_trace(trace: Any) -> Any | None:
    while trace is not None and not isinstance(trace, pe.DynamicJaxprTrace):
        trace = getattr(trace, "parent_trace", None)
    return trace


def announce(origin: Origin, scope: Scope) -> Scope:
    headroom.renew()
    scope.function_id = id(origin.function)
    scope.enter()
    hub.emit("scope_opened", scope, origin)
    return scope
