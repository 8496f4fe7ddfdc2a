"""Hooks on the start and end of every trace.

Events: `scope_opened(scope, origin)`, `scope_closed(scope, error)`, which may come twice, and
`scope_staged(scope, jaxpr, consts)`. A scope holds its trace only weakly, since JAX's leak checker
reports any trace that is still referred to.
"""

import sys
import threading
import weakref
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from types import FrameType
from typing import Any

import jax
from jax._src import core, linear_util
from jax._src.interpreters import ad
from jax._src.interpreters import partial_eval as pe

from . import hub, origins, tape
from .frames import Owner, is_jax, locals_of, outward
from .functions import Invocation, name_of, owner_of_function
from .jaxprs import Equations, Var, staged_equations
from .origins import Origin

_OPENERS = origins.STAGERS | origins.INTERPRETERS
_RULES = {"_flatten_jvp": "custom_jvp", "_flatten_fwd": "custom_vjp", "_flatten_bwd": "custom_vjp"}


class Scope:
    """A function being traced, and the place where its equations gather."""

    def __init__(self, kind: str, trace: Any, owns_jaxpr: bool) -> None:
        self.kind = kind
        self.parent = _thread.scope
        self.owns_jaxpr = owns_jaxpr
        self.names: dict[Var, str] = {}
        self.function_id = 0
        self.is_open = self.is_captured = False
        self.exit_token: int | None = None
        self.tape: tape.Tape | None = None
        self._outer_tape: tape.Tape | None = None
        staging = _staging_trace(trace)
        self._staging = staging and weakref.ref(staging)
        self._start = len(staging.frame.tracing_eqns) if staging else 0
        self._aliases: dict[int, Any] = {}

    @property
    def is_eager(self) -> bool:
        return self._staging is None

    def inputs(self) -> list[tuple[str, Any]]:
        """JAX's name and abstract value for each input of the jaxpr that this scope owns."""
        frame = self._frame()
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
        if id(value) in self._aliases:
            value = self._aliases[id(value)]()
        else:
            while isinstance(value, core.Tracer):
                value = value.primal if hasattr(value, "primal") else getattr(value, "val", None)
        if self.tape is not None and hasattr(value, "shape"):
            value = self.tape.atom(value)
        if isinstance(value, core.Var):
            self.names.setdefault(value, path)

    def equations(self) -> Equations | None:
        """The equations gathered since the scope opened."""
        if self.tape is not None:
            return Equations(self.tape.eqns[self._start :], list(self.names), names=self.names)
        if (frame := self._frame()) is None:
            return None
        eqns = staged_equations(frame, self._start)
        return Equations(
            eqns, list(frame.invars if self.owns_jaxpr else self.names), names=self.names
        )

    def take_dropped(self) -> int:
        """How many equations the tape has had no room for since this was last asked."""
        if self.tape is None:
            return 0
        dropped, self.tape.dropped = self.tape.dropped, 0
        return dropped

    def _frame(self) -> Any:
        trace = self._staging and self._staging()
        return trace and trace.frame

    def _enter(self) -> None:
        self._outer_tape = tape.thread.tape
        tape.thread.tape = self.tape or self._outer_tape
        _thread.scope, self.is_open = self, True

    def _leave(self, error: BaseException | None) -> None:
        _thread.scope, tape.thread.tape = self.parent, self._outer_tape
        self.is_open = False
        _thread.unfinished = self if error is None and self.owns_jaxpr else None
        if self.kind == "grad":
            _thread.gradient = self if error is None else None
        hub.emit("scope_closed", self, error)


class _Thread(threading.local):
    scope: Scope | None = None
    unfinished: Scope | None = None
    """Closed, but still to get its jaxpr."""
    gradient: Scope | None = None
    """Closed, but still to get its backward pass."""
    may_trace = True


_thread = _Thread()


class WouldTraceError(Exception):
    """Raised in place of running a function that `cached_only` forbids to run."""


@contextmanager
def cached_only() -> Iterator[None]:
    _thread.may_trace = False
    try:
        yield
    finally:
        _thread.may_trace = True


@contextmanager
def captured(origin: Origin) -> Iterator[Scope]:
    """The scope of a library's own tracer, which hands over its jaxpr when it is done."""
    scope = Scope(origin.kind, None, owns_jaxpr=False)
    scope.is_captured = True
    _open(origin, scope)
    try:
        yield scope
    except BaseException as error:
        scope._leave(error)
        raise
    scope._leave(None)


def current() -> Scope | None:
    return _thread.scope


def is_staging() -> bool:
    return _staging_trace(core.trace_ctx.trace) is not None


def fail_unfinished(error: BaseException) -> None:
    """Blame the scope that just closed, when JAX rejects what its function returned."""
    scope, _thread.unfinished = _thread.unfinished, None
    if scope is not None and scope.owns_jaxpr:
        hub.emit("scope_closed", scope, error)


def _staging_trace(trace: Any) -> Any | None:
    while trace is not None and not isinstance(trace, pe.DynamicJaxprTrace):
        trace = getattr(trace, "parent_trace", None)
    return trace


def _open(origin: Origin, scope: Scope) -> Scope:
    scope.function_id = id(origin.function)
    scope._enter()
    hub.emit("scope_opened", scope, origin)
    return scope


def install(undo: ExitStack) -> None:
    def wrap_enter(original: Any) -> Any:
        def enter(manager: Any) -> Any:
            caller = sys._getframe(1)
            if caller.f_code.co_name in _OPENERS:
                if not _thread.may_trace:
                    raise WouldTraceError
                if hub.listeners():
                    hub.guarded(_open_for_manager, manager, caller)
            return original(manager)

        return enter

    def wrap_exit(original: Any) -> Any:
        def leave(manager: Any, kind: Any, error: Any, traceback: Any) -> Any:
            try:
                return original(manager, kind, error, traceback)
            finally:
                if _thread.scope is not None and sys._getframe(1).f_code.co_name in _OPENERS:
                    _close_for_manager(manager, error)

        return leave

    hub.patch(undo, core.SetCurrentTraceContextManager, "__exit__", wrap_exit)
    hub.patch(undo, core.SetCurrentTraceContextManager, "__enter__", wrap_enter)
    undo.callback(_forget)


def _forget() -> None:
    _thread.scope = _thread.unfinished = _thread.gradient = tape.thread.tape = None


def _open_for_manager(manager: Any, opener: FrameType) -> None:
    trace = manager.trace
    owns_jaxpr = opener.f_code.co_name in origins.STAGERS
    if owns_jaxpr:
        origin = origins.of_staging(opener, trace.frame.debug_info)
    else:
        origin = origins.of_interpreter(opener, trace)
    if origin is None:
        return
    scope = Scope(origin.kind, trace, owns_jaxpr)
    scope.exit_token = id(manager)
    if origin.kind == "shard_map" and not owns_jaxpr and origin.call:
        _alias_shards(scope, origin.call, opener)
    _open(origin, scope)


def _alias_shards(scope: Scope, call: Invocation, opener: FrameType) -> None:
    """An eager `shard_map` computes on tracers that stand for one shard of each argument."""
    leaves = jax.tree.leaves(call.args)
    tracers = list(locals_of(opener).get("in_tracers", ()))
    if len(leaves) == len(tracers):
        scope._aliases = {id(x): weakref.ref(t) for x, t in zip(leaves, tracers, strict=True)}


def _close_for_manager(manager: Any, error: BaseException | None) -> None:
    # An interrupt can land between our hook and JAX's, and leave inner scopes unclosed.
    scope = _thread.scope
    while scope is not None and scope.exit_token != id(manager):
        scope = scope.parent
    if scope is not None:
        scope._leave(error)


def install_jaxprs(undo: ExitStack) -> None:
    def wrap(original: Any) -> Any:
        def to_jaxpr(frame: Any, *args: Any, **kwargs: Any) -> Any:
            result = original(frame, *args, **kwargs)
            scope = _thread.unfinished
            if scope is not None and scope.owns_jaxpr and scope._frame() is frame:
                _thread.unfinished = None
                jaxpr, consts = result
                if hasattr(jaxpr, "with_consts"):  # Until then, constants pass for inputs.
                    jaxpr = jaxpr.with_consts(consts)
                hub.emit("scope_staged", scope, jaxpr, consts)
            return result

        return to_jaxpr

    hub.patch(undo, pe.JaxprStackFrame, "to_jaxpr", wrap)


def install_backward(undo: ExitStack) -> None:
    """JAX closes the trace of `grad` before the backward pass. To the user they are one scope."""

    def wrap(original: Any) -> Any:
        def run_backward(*args: Any, **kwargs: Any) -> Any:
            scope = _thread.gradient
            if scope is None or not _is_in_grad(sys._getframe(1)):
                return original(*args, **kwargs)
            _thread.gradient = None
            scope._enter()
            try:
                return _run_within(scope, original, args, kwargs)
            finally:
                _thread.gradient = None

        return run_backward

    hub.patch(undo, ad, "backward_pass", wrap)
    hub.patch(undo, ad, "backward_pass3", wrap)


def _is_in_grad(frame: FrameType) -> bool:
    for caller in outward(frame):
        if caller.f_code.co_name == "value_and_grad_f" or not is_jax(caller):
            return is_jax(caller)
    return False


def _run_within(scope: Scope, function: Any, args: Any, kwargs: Any) -> Any:
    try:
        result = function(*args, **kwargs)
    except BaseException as error:
        scope._leave(error)
        raise
    scope._leave(None)
    return result


def install_rules(undo: ExitStack) -> None:
    """Custom derivative rules mostly run in their caller's trace, and so open none."""

    def wrap(original: Any) -> Any:
        def call_wrapped(wrapped: Any, *args: Any, **kwargs: Any) -> Any:
            if hub.listeners() and (scope := hub.guarded(_open_for_rule, wrapped, args)):
                return _run_within(scope, original, (wrapped, *args), kwargs)
            return original(wrapped, *args, **kwargs)

        return call_wrapped

    hub.patch(undo, linear_util.WrappedFun, "call_wrapped", wrap)


def _open_for_rule(wrapped: Any, args: tuple[Any, ...]) -> Scope | None:
    for transform, _ in wrapped.transforms:
        if kind := _RULES.get(getattr(transform, "__name__", "")):
            is_users = owner_of_function(wrapped) is Owner.USER
            arrays = tuple(arg for arg in args if not isinstance(arg, bool))
            call = Invocation(None, arrays)  # JAX has flattened them, so they have no names.
            origin = Origin(kind, name_of(wrapped), is_users, wrapped.f, call)
            return _open(origin, Scope(kind, core.trace_ctx.trace, owns_jaxpr=False))
    return None
