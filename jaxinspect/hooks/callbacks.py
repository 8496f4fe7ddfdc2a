"""Hooks on the binding and the running of host callbacks.

Events: `callback_bound(binding)` and `callback_ran(primitive, params, seconds, args, outcome)`,
where the outcome is the results or the exception. The second comes from whichever thread XLA runs
the callback on, also for executables that were compiled before the hooks went in.
"""

import functools
import sys
import threading
import time
from collections.abc import Iterator, Sequence
from contextlib import ExitStack, suppress
from dataclasses import dataclass
from typing import Any

from .._jax import callback, debugging, dispatch, dtypes
from ..jaxpr.host_callbacks import JAX_KINDS, Host, host_of
from ..jaxpr.jaxprs import Equation, Jaxpr, aval_of, walk
from ..jaxpr.silencing import RecordedCallback
from . import hub

_BINDERS = {*JAX_KINDS, "_debug_callback", "_debug_print"}
_PATIENCE_S = 5.0


@dataclass
class Binding:
    host: Host
    arguments: Sequence[Any]
    results: Sequence[Any]
    eqns: tuple[Equation, ...] = ()
    """For a binding found in a finished jaxpr: its equation, behind those that enclose it."""


def bindings_in(jaxpr: Jaxpr) -> Iterator[Binding]:
    for eqns in walk(jaxpr):
        eqn = eqns[-1]
        if host := host_of(eqn.primitive.name, eqn.params):
            yield Binding(host, [x.aval for x in eqn.invars], [x.aval for x in eqn.outvars], eqns)


def install_bindings(undo: ExitStack) -> None:
    def wrap(original: Any) -> Any:
        def bind(*args: Any, **params: Any) -> Any:
            # Transformations bind the same callback again, from frames of their own.
            if sys._getframe(1).f_code.co_name in _BINDERS:
                hub.guarded(announce, original.__self__.name, args, params)
            return original(*args, **params)

        return bind

    primitives = [callback.pure_callback_p, callback.io_callback_p, debugging.debug_callback_p]
    if hasattr(debugging, "debug_print_p"):
        primitives.append(debugging.debug_print_p)
    for primitive in primitives:
        hub.patch(undo, primitive, "bind", wrap)


def announce(
    primitive: str, args: Sequence[Any], params: dict[str, Any], results: Sequence[Any] = ()
) -> None:
    """Report a binding. JAX's own primitives have the types of their results in `params`."""
    if host := host_of(primitive, params):
        avals = [aval for aval in map(aval_of, args) if aval is not None]
        hub.emit("callback_bound", Binding(host, avals, params.get("result_avals", results)))


def install_calls(undo: ExitStack) -> None:
    def timed(primitive: str, original: Any) -> Any:
        def run(*args: Any, **params: Any) -> Any:
            if isinstance(params.get("callback"), RecordedCallback):
                with hub.muted():
                    return original(*args, **params)
            start = time.perf_counter()
            try:
                results = original(*args, **params)
            except BaseException as error:
                hub.emit(
                    "callback_ran", primitive, params, time.perf_counter() - start, args, error
                )
                raise
            hub.emit("callback_ran", primitive, params, time.perf_counter() - start, args, results)
            return results

        return run

    hub.patch(undo, callback, "pure_callback_impl", functools.partial(timed, "pure_callback"))
    hub.patch(undo, callback, "io_callback_impl", functools.partial(timed, "io_callback"))
    hub.patch(undo, debugging, "debug_callback_impl", functools.partial(timed, "debug_callback"))
    hub.patch(undo, debugging.debug_callback_p, "impl", functools.partial(timed, "debug_callback"))


def accepted_dtype(result: Any) -> Any:
    """The dtype that JAX takes a callback's result to have: without x64, float64 passes for 32."""
    return dtypes.canonicalize_dtype(result.dtype) if result.dtype.kind in "iufc" else result.dtype


def wait_for_calls() -> None:
    """Let this thread's dispatched callbacks run. Their errors stay for the user to meet."""
    pending = dispatch.runtime_tokens
    tokens = [*pending.current_tokens.values(), *pending.output_runtime_tokens.values()]

    def wait() -> None:
        for token in tokens:
            with suppress(Exception):
                token.block_until_ready()

    # A callback may itself be waiting for the code after the recording, so patience is limited.
    if tokens:
        waiter = threading.Thread(target=wait, daemon=True)
        waiter.start()
        waiter.join(_PATIENCE_S)
