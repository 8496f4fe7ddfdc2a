"""PennyLane Catalyst: `qjit` captures and compiles, and its callbacks.

Catalyst has a compiler of its own, so nothing that it runs passes through JAX's caches.
"""

import sys
import time
from types import ModuleType
from typing import Any

import jax

from ...pysource.functions import Invocation, name_of
from .. import active_traces, callbacks, events
from ..executables import QjitUse, qjit_used
from ..origins import Origin


def recognises(module: ModuleType) -> bool:
    """Another package on PyPI has the same name."""
    return hasattr(module, "qjit")


def _origin_of(qjit: Any, args: Any, kwargs: dict[str, Any]) -> Origin:
    function = qjit.original_function
    static = tuple(qjit.compile_options.static_argnums or ())
    call = Invocation(function, tuple(args), kwargs, static)
    return Origin("qjit", name_of(function), True, function, call)


def wrap_capture(original: Any) -> Any:
    def capture(qjit: Any, args: Any, **kwargs: Any) -> Any:
        origin = events.guarded(_origin_of, qjit, args, kwargs)
        if origin is None:
            return original(qjit, args, **kwargs)
        with active_traces.captured(origin) as active:
            result = original(qjit, args, **kwargs)
        active_traces.trace_staged.emit(active, result[0], getattr(result[0], "consts", ()))
        return result

    return capture


def wrap_compile(original: Any) -> Any:
    def look_up(qjit: Any, *args: Any, **kwargs: Any) -> Any:
        before, start = qjit.jaxpr, time.perf_counter()
        result = original(qjit, *args, **kwargs)
        seconds = None if qjit.jaxpr is before else time.perf_counter() - start
        events.guarded(
            _report_lookup, qjit, args[0] if args else qjit.user_sig or (), kwargs, seconds
        )
        return result

    return look_up


def _report_lookup(qjit: Any, args: Any, kwargs: dict[str, Any], seconds: float | None) -> None:
    if qjit.compiled_function is not None:
        is_current = qjit.compiled_function.out_type is qjit.out_type
        origin, jaxpr = _origin_of(qjit, args, kwargs), qjit.jaxpr if is_current else None
        qjit_used.emit(QjitUse(origin, qjit.compiled_function, jaxpr, seconds))


def wrap_bind(original: Any) -> Any:
    module = sys.modules["catalyst.api_extensions.callbacks"]

    def bind(*args: Any, **params: Any) -> Any:
        if sys._getframe(1).f_globals is vars(module):  # Transformations bind it again.
            results = params.get("results_aval", ())
            events.guarded(callbacks.announce, "python_callback", args, params, results)
        return original(*args, **params)

    return bind


def wrap_call(original: Any) -> Any:
    """Catalyst hands a callback raw pointers, which are arrays only inside this call.

    Nothing of ours may run once its caller has the results. For a scalar, that passes on a pointer
    into a NumPy array that is already freed, so the next array to be made would become the result.
    """

    def __call__(memref: Any, arrays: Any) -> Any:
        if sys._getframe(1).f_code.co_name != "__call__":  # Evaluated outside a compiled program.
            return original(memref, arrays)
        start = time.perf_counter()
        try:
            results = original(memref, arrays)
        except BaseException as error:
            _report_call(memref, start, arrays, error)
            raise
        events.guarded(_report_return, memref, start, arrays, results)
        return results

    return __call__


def _report_return(memref: Any, start: float, arrays: Any, results: list[Any]) -> None:
    """As a failure, if Catalyst is about to refuse the results."""
    try:
        jax.block_until_ready(results)
        for result, aval in zip(results, jax.tree.leaves(memref.results_aval), strict=False):
            memref._check_types(result, aval)
    except (TypeError, RuntimeError) as error:
        _report_call(memref, start, arrays, error)
    else:
        _report_call(memref, start, arrays, results)


def _report_call(memref: Any, start: float, arrays: Any, outcome: Any) -> None:
    seconds = time.perf_counter() - start
    callbacks.callback_ran.emit("python_callback", {"callback": memref}, seconds, arrays, outcome)
