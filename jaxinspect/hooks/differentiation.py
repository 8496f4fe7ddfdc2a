"""Shows a listener the function under a gradient as its author wrote it.

The differentiated program no longer says which values had a derivative, so that is heard here.
Event: `differentiating(gradient)`, as the function starts. A listener may add an observer to it.
"""

import functools
import sys
import threading
from collections.abc import Sequence
from contextlib import ExitStack
from dataclasses import dataclass, field
from itertools import takewhile
from types import CodeType, FrameType
from typing import Any, Protocol

import jax

from .._jax import ad, core, linear_util
from ..jaxpr.jaxprs import Jaxpr, open_jaxpr
from ..pysource.frames import Owner, is_jax, locals_of, outward, owner_of
from ..pysource.functions import Invocation
from . import hub, origins, scopes


class Observer(Protocol):
    """It must let go of the values that it is shown by the time that the function returns."""

    def operated(self, op: str, args: Sequence[Any], params: Any, results: Sequence[Any]) -> None:
        """A custom rule's call comes with no parameters."""

    def returned(self, gradient: "Gradient", results: Sequence[Any], aux: Sequence[Any]) -> None:
        """Not called if the function raises."""


@dataclass
class Gradient:
    """One function that is being differentiated. It must not outlive the call."""

    scope: scopes.Scope
    inputs: list[Any]
    trace_id: int
    is_reverse: bool
    entry: FrameType
    observers: list[Observer] = field(default_factory=list)
    has_inner: bool = False
    """Whether the function takes a derivative of its own."""

    def call(self) -> tuple[Invocation, Sequence[int] | None] | None:
        """The call in the user's terms, and which of its arguments vary, where that is known."""
        for frame in takewhile(is_jax, outward(self.entry)) if self.is_asked_by_user() else ():
            if frame.f_code.co_name in ("value_and_grad_f", "jacfun"):
                found = locals_of(frame)
                numbers = found["argnums"]
                call = Invocation(found["fun"], tuple(found["args"]))
                return call, [numbers] if isinstance(numbers, int) else numbers
        origin = origins.of_interpreter(self.entry, None)
        return (origin.call, None) if origin and origin.call else None

    def is_asked_by_user(self) -> bool:
        caller = next((x for x in outward(self.entry) if not is_jax(x)), None)
        return caller is not None and owner_of(caller.f_code.co_filename) is Owner.USER


class _Thread(threading.local):
    gradients: tuple[Gradient, ...] = ()


_thread = _Thread()
_TRACERS = (ad.LinearizeTracer, ad.JVPTracer)


def primal_of(value: Any, trace_id: int) -> Any | None:
    """What a value stands for, if this trace is differentiating it."""
    return value.primal if isinstance(value, _TRACERS) and id(value._trace) == trace_id else None


def is_jaxs_own(jaxpr: Jaxpr) -> bool:
    """Whether a function of JAX's was traced to make it."""
    return _is_in_jax(open_jaxpr(jaxpr).debug_info.func_src_info)


@functools.lru_cache(maxsize=256)
def _is_in_jax(origin: str) -> bool:
    """`origin` reads "add at /path/ufuncs.py:12"."""
    return owner_of(origin.partition(" at ")[2]) is Owner.JAX


def install(undo: ExitStack) -> None:
    for name in ("linearize", "jvp"):
        hub.patch(undo, ad, name, _observing_function)
    for trace in (ad.LinearizeTrace, ad.JVPTrace):
        hub.patch(undo, trace, "process_primitive", _observing_primitive)
        hub.patch(undo, trace, "process_custom_jvp_call", _observing_rule)
        hub.patch(undo, trace, "process_custom_vjp_call", _observing_rule)


def _observing_function(original: Any) -> Any:
    def differentiate(function: Any, *args: Any, **kwargs: Any) -> Any:
        caller = sys._getframe(1).f_code  # JAX also differentiates jaxprs of its own.
        if hub.listeners() and (_is_api(caller) or caller.co_name == "vjp"):
            function = _observed(function, kwargs.get("has_aux", False))
        return original(function, *args, **kwargs)

    return differentiate


def _is_api(code: CodeType) -> bool:
    return code.co_filename.endswith("api.py")


def _observed(function: Any, has_aux: bool) -> Any:
    is_wrapped = isinstance(function, linear_util.WrappedFun)
    call = function.call_wrapped if is_wrapped else function

    def observed(*args: Any) -> Any:
        outer = _thread.gradients
        gradient = hub.guarded(_announce, args, sys._getframe())
        _thread.gradients = (*outer, gradient) if gradient and gradient.observers else outer
        try:
            result = call(*args)
        finally:
            _thread.gradients = outer
        if gradient and (not has_aux or (isinstance(result, tuple | list) and len(result) == 2)):
            for observer in gradient.observers:
                hub.guarded(_report, observer, gradient, *(result if has_aux else (result, ())))
        del gradient  # It refers to this frame.
        return result

    if is_wrapped:
        return linear_util.wrap_init(observed, debug_info=function.debug_info)
    return functools.wraps(function)(observed)


def _announce(args: Any, frame: FrameType) -> Gradient | None:
    for outer in _thread.gradients:
        outer.has_inner = True
    scope, trace = scopes.current(), core.trace_ctx.trace
    if scope is None or scope.kind not in ("grad", "vjp", "linearize", "jvp"):
        return None
    entry = next(x for x in outward(frame) if x.f_back and _is_api(x.f_back.f_code))
    is_reverse = isinstance(trace, ad.LinearizeTrace)
    gradient = Gradient(scope, jax.tree.leaves(args), id(trace), is_reverse, entry)
    hub.emit("differentiating", gradient)
    return gradient


def _report(observer: Observer, gradient: Gradient, result: Any, aux: Any) -> None:
    observer.returned(gradient, jax.tree.leaves(result), jax.tree.leaves(aux))


def _tell(
    gradients: Sequence[Gradient], trace: Any, op: str, args: Any, params: Any, results: Any
) -> None:
    try:
        for gradient in gradients:
            if gradient.trace_id == id(trace):
                for observer in gradient.observers:
                    observer.operated(op, args, params, results)
    except Exception as error:
        hub.report(error)


def _observing_primitive(original: Any) -> Any:
    def process_primitive(trace: Any, primitive: Any, args: Any, params: Any) -> Any:
        result = original(trace, primitive, args, params)
        if gradients := _thread.gradients:
            results = result if primitive.multiple_results else (result,)
            _tell(gradients, trace, primitive.name, args, params, results)
        return result

    return process_primitive


def _observing_rule(original: Any) -> Any:
    def process_rule(trace: Any, primitive: Any, *args: Any, **kwargs: Any) -> Any:
        gradients, _thread.gradients = _thread.gradients, ()  # A rule's work is its own.
        try:
            results = original(trace, primitive, *args, **kwargs)
        finally:
            _thread.gradients = gradients
        operands = next(x for x in args if isinstance(x, tuple | list))
        _tell(gradients, trace, primitive.name, operands, {}, results)
        return results

    return process_rule
