"""PennyLane Catalyst: `qjit` captures and compiles, and its callbacks.

Catalyst has a compiler of its own, so nothing that it runs passes through JAX's caches.

Event: `qjit_used(use)`, after each lookup of a compiled program.
"""

import functools
import sys
import time
from contextlib import ExitStack
from dataclasses import dataclass
from types import ModuleType
from typing import Any

import jax

from ...hooks import callbacks, hub, scopes
from ...hooks.origins import Origin
from ...pysource.functions import Invocation, name_of


@dataclass
class QjitUse:
    """One request for a compiled program. It holds the arguments, so it must not outlive that."""

    origin: Origin
    program: Any
    jaxpr: Any
    """None where Catalyst has kept only that of a later capture."""
    compile_seconds: float | None
    """None for a hit."""


def recognises(module: ModuleType) -> bool:
    """Another package on PyPI has the same name."""
    return hasattr(module, "qjit")


def install(undo: ExitStack) -> None:
    qjit = sys.modules["catalyst.jit"].QJIT
    module = sys.modules["catalyst.api_extensions.callbacks"]
    hub.patch(undo, qjit, "capture", _watch_capture)
    hub.patch(undo, qjit, "jit_compile", _watch_lookup)
    hub.patch(undo, qjit, "aot_compile", _watch_lookup)
    hub.patch(undo, module.python_callback_p, "bind", functools.partial(_watch_bind, module))
    hub.patch(undo, module.FlatCallable, "__call__", _watch_call)


def _origin_of(qjit: Any, args: Any, kwargs: dict[str, Any]) -> Origin:
    function = qjit.original_function
    static = tuple(qjit.compile_options.static_argnums or ())
    call = Invocation(function, tuple(args), kwargs, static)
    return Origin("qjit", name_of(function), True, function, call)


def _watch_capture(original: Any) -> Any:
    def capture(qjit: Any, args: Any, **kwargs: Any) -> Any:
        origin = hub.guarded(_origin_of, qjit, args, kwargs)
        if origin is None:
            return original(qjit, args, **kwargs)
        with scopes.captured(origin) as scope:
            result = original(qjit, args, **kwargs)
        hub.emit("scope_staged", scope, result[0], getattr(result[0], "consts", ()))
        return result

    return capture


def _watch_lookup(original: Any) -> Any:
    def look_up(qjit: Any, *args: Any, **kwargs: Any) -> Any:
        before, start = qjit.jaxpr, time.perf_counter()
        result = original(qjit, *args, **kwargs)
        seconds = None if qjit.jaxpr is before else time.perf_counter() - start
        hub.guarded(_report_lookup, qjit, args[0] if args else qjit.user_sig or (), kwargs, seconds)
        return result

    return look_up


def _report_lookup(qjit: Any, args: Any, kwargs: dict[str, Any], seconds: float | None) -> None:
    if qjit.compiled_function is not None:
        is_current = qjit.compiled_function.out_type is qjit.out_type
        origin, jaxpr = _origin_of(qjit, args, kwargs), qjit.jaxpr if is_current else None
        hub.emit("qjit_used", QjitUse(origin, qjit.compiled_function, jaxpr, seconds))


def _watch_bind(module: Any, original: Any) -> Any:
    def bind(*args: Any, **params: Any) -> Any:
        if sys._getframe(1).f_globals is vars(module):  # Transformations bind it again.
            results = params.get("results_aval", ())
            hub.guarded(callbacks.announce, "python_callback", args, params, results)
        return original(*args, **params)

    return bind


def _watch_call(original: Any) -> Any:
    """Catalyst hands a callback raw pointers, and only in here are they arrays.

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
        hub.guarded(_report_return, memref, start, arrays, results)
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
    hub.emit("callback_ran", "python_callback", {"callback": memref}, seconds, arrays, outcome)
