"""Hooks on the binding and the running of host callbacks."""

import sys
import threading
import time
from collections.abc import Callable, Iterator, Sequence
from contextlib import suppress
from dataclasses import dataclass
from typing import Any

import jax

from .._jax import dispatch, frames
from ..jaxpr.bodies import walk
from ..jaxpr.host_callbacks import CallbackInfo, callback_of
from ..jaxpr.jaxprs import Equation, Jaxpr, aval_of
from ..jaxpr.side_effects import RecordedCallback
from . import events
from .events import event

_TIMEOUT_S = 5.0


@dataclass
class Binding:
    info: CallbackInfo
    arguments: Sequence[Any]
    results: Sequence[Any]
    eqns: tuple[Equation, ...] = ()
    """For a binding found in a finished jaxpr: its equation, behind those that enclose it."""


@dataclass
class SubcallRun:
    """One call of an accelerated function. It holds arrays, so it must not outlive the event."""

    subcall: Any
    arguments: Sequence[Any]
    has_moved: bool
    results: Sequence[Any] = ()
    seconds: float = 0.0
    error: BaseException | None = None

    @property
    def bytes_in(self) -> int:
        return sum([x.nbytes for x in self.arguments]) if self.has_moved else 0

    @property
    def bytes_out(self) -> int:
        return sum([x.nbytes for x in self.results]) if self.has_moved else 0


@event
def callback_bound(binding: Binding, /) -> None:
    """The program has bound a callback, in a trace or eagerly."""


@event
def callback_ran(
    primitive: str, params: dict[str, Any], seconds: float, args: Sequence[Any], outcome: Any, /
) -> None:
    """A callback has run. `outcome` is its results or its exception.

    This comes from whichever thread XLA chose, even for executables that predate the recording.
    """


@event
def subcall_inlined(site: Any, /) -> None:
    """An accelerated function was lowered into its caller, which is on the same device."""


@event
def subcall_ran(site: Any, run: SubcallRun, /) -> None:
    """An accelerated function has run on its own device."""


def bindings_in(jaxpr: Jaxpr) -> Iterator[Binding]:
    for eqns in walk(jaxpr):
        eqn = eqns[-1]
        if info := callback_of(eqn.primitive.name, eqn.params):
            yield Binding(info, [x.aval for x in eqn.invars], [x.aval for x in eqn.outvars], eqns)


def wrap_bind(original: Any) -> Any:
    def bind(*args: Any, **params: Any) -> Any:
        # Transformations bind the same callback again, from frames of their own.
        if sys._getframe(1).f_code.co_name in frames.CALLBACK_BINDERS:
            events.guarded(announce, original.__self__.name, args, params)
        return original(*args, **params)

    return bind


def announce(
    primitive: str, args: Sequence[Any], params: dict[str, Any], results: Sequence[Any] = ()
) -> None:
    """Report a binding. JAX's own primitives have the types of their results in `params`."""
    if info := callback_of(primitive, params):
        avals = [aval for aval in map(aval_of, args) if aval is not None]
        callback_bound.emit(Binding(info, avals, params.get("result_avals", results)))


def impl_wrapper(primitive: str) -> Callable[[Any], Any]:
    """The wrapper for the function that runs the callbacks of this primitive."""

    def wrap(original: Any) -> Any:
        def run(*args: Any, **params: Any) -> Any:
            if isinstance(params.get("callback"), RecordedCallback):
                return events.call_unrecorded(original, *args, **params)
            start = time.perf_counter()
            try:
                results = original(*args, **params)
            except BaseException as error:
                callback_ran.emit(primitive, params, time.perf_counter() - start, args, error)
                raise
            callback_ran.emit(primitive, params, time.perf_counter() - start, args, results)
            return results

        return run

    return wrap


def accepted_dtype(result: Any) -> Any:
    """The dtype that JAX takes a callback's result to have: without x64, float64 passes for 32."""
    return (
        jax.dtypes.canonicalize_dtype(result.dtype) if result.dtype.kind in "iufc" else result.dtype
    )


def wait_for_calls() -> None:
    """Wait for this thread's dispatched callbacks. JAX still raises their errors to the user."""
    pending = dispatch.runtime_tokens
    tokens = [*pending.current_tokens.values(), *pending.output_runtime_tokens.values()]

    def wait() -> None:
        for token in tokens:
            with suppress(Exception):
                token.block_until_ready()

    # A callback may itself be waiting for the code after the recording, so the wait is limited.
    if tokens:
        waiter = threading.Thread(target=wait, daemon=True)
        waiter.start()
        waiter.join(_TIMEOUT_S)
