"""Hooks on the start and end of every trace, which open and close scopes."""

import sys
import weakref
from contextlib import ExitStack
from types import FrameType
from typing import Any

import jax

from .._jax import ad, core, linear_util, pe
from ..pysource.frames import Owner, is_jax, locals_of, outward
from ..pysource.functions import Invocation, name_of, owner_of_function
from . import headroom, hub, origins, tape
from .origins import Origin
from .scopes import Scope, WouldTraceError, announce, thread

_OPENERS = origins.STAGERS | origins.INTERPRETERS
_RULES = {"_flatten_jvp": "custom_jvp", "_flatten_fwd": "custom_vjp", "_flatten_bwd": "custom_vjp"}


def install(undo: ExitStack) -> None:
    """JAX changes the current trace for every operation. Only an opener's manager is hooked."""
    plain: Any = core.SetCurrentTraceContextManager

    class Opening(plain):  # type: ignore[misc]
        __slots__ = ()

        def __enter__(self) -> Any:
            if not thread.may_trace:
                raise WouldTraceError
            if hub.listeners():
                hub.guarded(_open_for_manager, self, sys._getframe(1))
            return super().__enter__()

        def __exit__(self, kind: Any, error: Any, traceback: Any) -> Any:
            try:
                return super().__exit__(kind, error, traceback)
            finally:
                _close_for_manager(self, error)

    def wrap(original: Any) -> Any:
        def initialise(manager: Any, trace: Any, check_leaks: bool = False) -> None:
            original(manager, trace, check_leaks)
            if sys._getframe(1).f_code.co_name in _OPENERS:
                manager.__class__ = Opening

        return initialise

    hub.patch(undo, plain, "__init__", wrap)
    undo.callback(_forget)
    headroom.install(undo)


def _forget() -> None:
    thread.scope = thread.unfinished = thread.gradient = tape.thread.tape = None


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
    announce(origin, scope)


def _alias_shards(scope: Scope, call: Invocation, opener: FrameType) -> None:
    """An eager `shard_map` computes on tracers that stand for one shard of each argument."""
    leaves = jax.tree.leaves(call.args)
    tracers = list(locals_of(opener).get("in_tracers", ()))
    if len(leaves) == len(tracers):
        scope.aliases = {id(x): weakref.ref(t) for x, t in zip(leaves, tracers, strict=True)}


def _close_for_manager(manager: Any, error: BaseException | None) -> None:
    # An interrupt can land between our hook and JAX's, and leave inner scopes unclosed.
    scope = thread.scope
    while scope is not None and scope.exit_token != id(manager):
        scope = scope.parent
    if scope is not None:
        scope.leave(error)


def install_jaxprs(undo: ExitStack) -> None:
    def wrap(original: Any) -> Any:
        def to_jaxpr(frame: Any, *args: Any, **kwargs: Any) -> Any:
            result = original(frame, *args, **kwargs)
            scope = thread.unfinished
            if scope is not None and scope.owns_jaxpr and scope.frame() is frame:
                thread.unfinished = None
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
            scope = thread.gradient
            if scope is None or not _is_in_grad(sys._getframe(1)):
                return original(*args, **kwargs)
            thread.gradient, scope.awaits_backward = None, False
            scope.enter()
            try:
                return _run_within(scope, original, args, kwargs)
            finally:
                thread.gradient = None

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
        scope.leave(error)
        raise
    scope.leave(None)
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
            return announce(origin, Scope(kind, core.trace_ctx.trace, owns_jaxpr=False))
    return None
