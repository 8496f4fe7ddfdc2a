"""Hooks on `jvp`, `linearize` and the backward pass.

They tag each operation, announce custom rules, and show observers the function as it was written,
since the differentiated program no longer says which values had a derivative.
"""

import functools
import sys
import threading
from collections.abc import Iterable, Sequence
from contextlib import nullcontext
from dataclasses import dataclass, field
from itertools import takewhile
from types import CodeType, FrameType
from typing import Any, Protocol

import jax

from .._jax import ad, core, frames, linear_util
from ..jaxpr.jaxprs import Jaxpr, is_checking_leaks, open_jaxpr
from ..pysource.frames import Owner, is_jax, locals_of, outward, owner_of
from ..pysource.functions import Invocation
from . import active_traces, events, origins, rules, tags, tracing
from .events import event

DERIVATIVE_KINDS = ("grad", "vjp", "linearize", "jvp")


class Observer(Protocol):
    """Sees each operation. It must drop the values by the time that the function returns."""

    def operated(self, op: str, args: Sequence[Any], params: Any, results: Sequence[Any]) -> None:
        """A custom rule's call comes with no parameters."""

    def renamed(self, old: Any, new: Any) -> None:
        """A value has passed into a `shard_map`, or out of it."""

    def returned(self, gradient: "Gradient", results: Sequence[Any], aux: Sequence[Any]) -> None:
        """Not called if the function raises."""


@dataclass
class Gradient:
    """One function that is being differentiated. It must not outlive the call."""

    active: active_traces.ActiveTrace
    inputs: list[Any]
    traces: dict[int, Any]
    """By `id`, JAX's trace, and one for each `shard_map` in it. Those are held, to keep it."""
    is_reverse: bool
    entry: FrameType
    observers: list[Observer] = field(default_factory=list)
    has_inner: bool = False
    """Whether the function takes a derivative of its own."""

    def call(self) -> tuple[Invocation, Sequence[int] | None] | None:
        """The call in the user's terms, and which of its arguments vary, where that is known."""
        for frame in takewhile(is_jax, outward(self.entry)) if self.is_asked_by_user() else ():
            if frame.f_code.co_name in (frames.VALUE_AND_GRAD, frames.JACOBIAN):
                found = locals_of(frame)
                numbers = found["argnums"]
                call = Invocation(found["fun"], tuple(found["args"]))
                return call, [numbers] if isinstance(numbers, int) else numbers
        origin = origins.of_interpreter(self.entry, None)
        return (origin.call, None) if origin and origin.call else None

    def is_asked_by_user(self) -> bool:
        caller = next((x for x in outward(self.entry) if not is_jax(x)), None)
        return caller is not None and owner_of(caller.f_code.co_filename) is Owner.USER


@event
def differentiating(gradient: Gradient, /) -> None:
    """A function starts under `grad`, `vjp`, `linearize` or `jvp`. Add observers now."""


class _GradientStack(threading.local):
    gradients: tuple[Gradient, ...] = ()


_thread = _GradientStack()


def is_jaxs_own(jaxpr: Jaxpr) -> bool:
    """Whether a function of JAX's was traced to make it."""
    return _is_in_jax(open_jaxpr(jaxpr).debug_info.func_src_info)


@functools.lru_cache(maxsize=256)
def _is_in_jax(origin: str) -> bool:
    """`origin` reads "add at /path/ufuncs.py:12"."""
    return owner_of(origin.partition(" at ")[2]) is Owner.JAX


def wrap_differentiate(original: Any) -> Any:
    def differentiate(function: Any, *args: Any, **kwargs: Any) -> Any:
        caller = sys._getframe(1).f_code  # JAX also differentiates jaxprs of its own.
        if events.listeners() and (_is_api(caller) or caller.co_name == frames.VJP):
            function = _observed(function, kwargs.get("has_aux", False))
        return original(function, *args, **kwargs)

    return differentiate


def _is_api(code: CodeType) -> bool:
    return code.co_filename.endswith(frames.API_FILE)


def _observed(function: Any, has_aux: bool) -> Any:
    is_wrapped = isinstance(function, linear_util.WrappedFun)
    call = function.call_wrapped if is_wrapped else function

    def observed(*args: Any) -> Any:
        outer = _thread.gradients
        gradient = events.guarded(_announce, args, sys._getframe())
        _thread.gradients = (*outer, gradient) if gradient and gradient.observers else outer
        try:
            result = call(*args)
        finally:
            _thread.gradients = outer
        if gradient and (not has_aux or (isinstance(result, tuple | list) and len(result) == 2)):
            for observer in gradient.observers:
                events.guarded(_report, observer, gradient, *(result if has_aux else (result, ())))
        del gradient  # It refers to this frame.
        return result

    if is_wrapped:
        return linear_util.wrap_init(observed, debug_info=function.debug_info)
    return functools.wraps(function)(observed)


def _announce(args: Any, frame: FrameType) -> Gradient | None:
    for outer in _thread.gradients:
        outer.has_inner = True
    active, trace = active_traces.current(), core.trace_ctx.trace
    if active is None or active.kind not in DERIVATIVE_KINDS:
        return None
    entry = next(x for x in outward(frame) if x.f_back and _is_api(x.f_back.f_code))
    is_reverse = isinstance(trace, ad.LinearizeTrace)
    gradient = Gradient(active, jax.tree.leaves(args), {id(trace): None}, is_reverse, entry)
    differentiating.emit(gradient)
    return gradient


def _report(observer: Observer, gradient: Gradient, result: Any, aux: Any) -> None:
    observer.returned(gradient, jax.tree.leaves(result), jax.tree.leaves(aux))


def _notify(
    gradients: Sequence[Gradient], trace: Any, op: str, args: Any, params: Any, results: Any
) -> None:
    try:
        for gradient in gradients:
            if id(trace) in gradient.traces:
                for observer in gradient.observers:
                    observer.operated(op, args, params, results)
    except Exception as error:
        events.report(error)


def wrap_process_primitive(original: Any) -> Any:
    current, with_tag = tags.current, tags.with_tag

    def process_primitive(trace: Any, primitive: Any, args: Any, params: Any) -> Any:
        outer = current.context
        try:  # `_tagged_call`, written out: this runs for every operation.
            current.context = with_tag(outer, primitive.name)
            result = original(trace, primitive, args, params)
        finally:
            current.context = outer
        if gradients := _thread.gradients:
            results = result if primitive.multiple_results else (result,)
            _notify(gradients, trace, primitive.name, args, params, results)
        return result

    return process_primitive


def wrap_process_custom_call(original: Any) -> Any:
    def process_custom_call(
        trace: Any, primitive: Any, function: Any, *rest: Any, **options: Any
    ) -> Any:
        # The operations of a rule are not those of the function that is being observed.
        gradients, _thread.gradients = _thread.gradients, ()
        try:
            intercepted = events.guarded(rules.announce, trace, function, rest, options)
            results = _tagged_call(
                original, trace, primitive, function, *(intercepted or rest), **options
            )
        finally:
            _thread.gradients = gradients
        operands = next(x for x in rest if isinstance(x, tuple | list))
        _notify(gradients, trace, primitive.name, operands, {}, results)
        return results

    return process_custom_call


def wrap_process_shard_map(original: Any) -> Any:
    """JAX differentiates the body in a trace of its own, so observers are led in and out."""

    def process_shard_map(
        trace: Any, primitive: Any, function: Any, operands: Any, *rest: Any, **options: Any
    ) -> Any:
        gradient = next((x for x in _thread.gradients if id(trace) in x.traces), None)
        if gradient is None or is_checking_leaks():
            return _tagged_call(original, trace, primitive, function, operands, *rest, **options)
        inside: list[Any] = []

        def body(call: Any, *args: Any) -> Any:
            gradient.traces[id(core.trace_ctx.trace)] = core.trace_ctx.trace
            events.guarded(_rename, gradient, operands, args)
            inside[:] = results = call(*args)
            return results

        if isinstance(function, linear_util.WrappedFun):
            wrapped = linear_util.transformation2(body)(function)
        else:
            wrapped = functools.wraps(function)(lambda *args: body(function, *args))
        results = _tagged_call(original, trace, primitive, wrapped, operands, *rest, **options)
        events.guarded(_rename, gradient, inside, results)
        return results

    return process_shard_map


def _rename(gradient: Gradient, olds: Iterable[Any], news: Iterable[Any]) -> None:
    for old, new in zip(olds, news, strict=True):
        for observer in gradient.observers:
            observer.renamed(old, new)


def _tagged_call(process: Any, trace: Any, primitive: Any, /, *args: Any, **kwargs: Any) -> Any:
    outer = tags.current.context
    try:
        tags.current.context = tags.with_tag(outer, primitive.name)
        return process(trace, primitive, *args, **kwargs)
    finally:
        tags.current.context = outer


def wrap_backward_pass(original: Any) -> Any:
    def run_backward(jaxpr: Jaxpr, is_outermost: Any, *args: Any, **kwargs: Any) -> Any:
        with tags.backward_pass() if is_outermost else nullcontext():
            return tracing.run_backward(original, (jaxpr, is_outermost, *args), kwargs)

    return run_backward
