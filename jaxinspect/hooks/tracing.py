"""Hooks on the start and end of every trace, and on the exceptions that leave JAX."""

import sys
import weakref
from contextlib import ExitStack, nullcontext
from types import FrameType
from typing import Any

import jax

from .._jax import core, frames, shims
from ..pysource.frames import Owner, is_jax, locals_of, outward
from ..pysource.functions import Invocation, name_of, owner_of_function
from . import active_traces, events, origins, tape
from .active_traces import ActiveTrace, WouldTraceError, announce, thread
from .events import event
from .origins import Origin
from .rule_lines import marking_lines

_OPENERS = frames.STAGERS | frames.INTERPRETERS


@event
def raised(error: BaseException, /) -> None:
    """An exception is leaving JAX's outermost entry point, and still has JAX's own frames."""


def wrap_set_current_trace(original: Any) -> Any:
    """JAX sets the current trace for every operation, so only an opener's manager is hooked."""
    plain: Any = core.SetCurrentTraceContextManager

    class Opening(plain):  # type: ignore[misc]
        __slots__ = ()

        def __enter__(self) -> Any:
            if not thread.may_trace:
                raise WouldTraceError
            if events.listeners():
                events.guarded(_open_for_manager, self, sys._getframe(1))
            return super().__enter__()

        def __exit__(self, kind: Any, error: Any, traceback: Any) -> Any:
            try:
                return super().__exit__(kind, error, traceback)
            finally:
                _close_for_manager(self, error)

    def initialise(manager: Any, trace: Any, check_leaks: bool = False) -> None:
        original(manager, trace, check_leaks)
        if sys._getframe(1).f_code.co_name in _OPENERS:
            manager.__class__ = Opening

    return initialise


def set_up(undo: ExitStack) -> None:
    undo.callback(_forget)
    active_traces.raise_recursion_limit(undo)


def _forget() -> None:
    thread.active = thread.unfinished = thread.gradient = tape.thread.tape = None


def _open_for_manager(manager: Any, opener: FrameType) -> None:
    trace = manager.trace
    owns_jaxpr = opener.f_code.co_name in frames.STAGERS
    if owns_jaxpr:
        origin = origins.of_staging(opener, trace.frame.debug_info)
    else:
        origin = origins.of_interpreter(opener, trace)
    if origin is None:
        return
    active = ActiveTrace(origin.kind, trace, owns_jaxpr)
    active.exit_token = id(manager)
    if origin.kind in ("shard_map", "pmap") and not owns_jaxpr and origin.call:
        _alias_shards(active, origin.call, opener)
    announce(origin, active)


def _alias_shards(active: ActiveTrace, call: Invocation, opener: FrameType) -> None:
    """An eager `shard_map` computes on tracers that stand for one shard of each argument."""
    leaves = jax.tree.leaves(call.args)
    tracers = list(locals_of(opener).get("in_tracers", ()))
    if len(leaves) == len(tracers):
        active.aliases = {id(x): weakref.ref(t) for x, t in zip(leaves, tracers, strict=True)}


def _close_for_manager(manager: Any, error: BaseException | None) -> None:
    # An interrupt can land between our hook and JAX's, and leave inner traces unclosed.
    active = thread.active
    while active is not None and active.exit_token != id(manager):
        active = active.parent
    if active is not None:
        active.leave(error)


def wrap_to_jaxpr(original: Any) -> Any:
    def to_jaxpr(frame: Any, *args: Any, **kwargs: Any) -> Any:
        result = original(frame, *args, **kwargs)
        active = thread.unfinished
        if active is not None and active.owns_jaxpr and active.frame() is frame:
            thread.unfinished = None
            jaxpr, consts = result
            active_traces.trace_staged.emit(active, shims.with_consts(jaxpr, consts), consts)
        return result

    return to_jaxpr


def run_backward(function: Any, args: Any, kwargs: Any) -> Any:
    """Call JAX's backward pass, within the trace of its `grad` if it has one.

    JAX has closed that trace by now, but to the user the two passes are one.
    """
    active = thread.gradient
    if active is None or not _is_in_grad(sys._getframe(1)):
        return function(*args, **kwargs)
    thread.gradient, active.awaits_backward = None, False
    active.enter()
    try:
        return _run_within(active, function, args, kwargs)
    finally:
        thread.gradient = None


def _is_in_grad(frame: FrameType) -> bool:
    for caller in outward(frame):
        if caller.f_code.co_name == frames.VALUE_AND_GRAD or not is_jax(caller):
            return is_jax(caller)
    return False


def _run_within(active: ActiveTrace, function: Any, args: Any, kwargs: Any) -> Any:
    try:
        result = function(*args, **kwargs)
    except BaseException as error:
        active.leave(error)
        raise
    active.leave(None)
    return result


def wrap_call_wrapped(original: Any) -> Any:
    """Open a trace for a custom derivative rule, which JAX mostly runs in its caller's trace."""

    def call_wrapped(wrapped: Any, *args: Any, **kwargs: Any) -> Any:
        if events.listeners() and (active := events.guarded(_open_for_rule, wrapped, args)):
            with marking_lines() if owner_of_function(wrapped) is Owner.USER else nullcontext():
                return _run_within(active, original, (wrapped, *args), kwargs)
        return original(wrapped, *args, **kwargs)

    return call_wrapped


def _open_for_rule(wrapped: Any, args: tuple[Any, ...]) -> ActiveTrace | None:
    for transform, _ in wrapped.transforms:
        if kind := frames.KINDS_OF_RULES.get(getattr(transform, "__name__", "")):
            is_users = owner_of_function(wrapped) is Owner.USER
            arrays = tuple(arg for arg in args if not isinstance(arg, bool))
            call = Invocation(None, arrays)  # JAX has flattened them, so they have no names.
            origin = Origin(kind, name_of(wrapped), is_users, wrapped.f, call)
            return announce(origin, ActiveTrace(kind, core.trace_ctx.trace, owns_jaxpr=False))
    return None


def wrap_is_under_reraiser(original: Any) -> Any:
    def is_under_reraiser(error: BaseException) -> Any:
        is_nested = original(error)
        if not is_nested:
            raised.emit(error)
        return is_nested

    return is_under_reraiser
