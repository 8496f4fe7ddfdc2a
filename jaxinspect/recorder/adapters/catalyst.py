"""PennyLane Catalyst: `qjit` captures and compiles, and its callbacks.

Catalyst has a compiler of its own, so nothing that it runs passes through JAX's caches.

Event: `qjit_used(use)`, after each lookup of a compiled program.
"""

import functools
import sys
import threading
import time
from contextlib import ExitStack
from dataclasses import dataclass
from types import ModuleType
from typing import Any

from ...compat import callbacks, hub, scopes
from ...compat.functions import Invocation, name_of
from ...compat.origins import Origin

_thread = threading.local()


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
    hub.patch(undo, module.MemrefCallable, "__call__", _watch_call)
    hub.patch(undo, module.FlatCallable, "__call__", _watch_arguments)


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
    def __call__(memref: Any, pointers: Any) -> Any:
        start = time.perf_counter()
        try:
            returned = original(memref, pointers)
        except BaseException as error:
            _report_call(memref, time.perf_counter() - start, error)
            raise
        _report_call(memref, time.perf_counter() - start, [array for *_, array in returned])
        return returned

    return __call__


def _watch_arguments(original: Any) -> Any:
    """Catalyst hands a callback raw pointers, and only in here are they arrays."""

    def __call__(flat: Any, arrays: Any) -> Any:
        try:
            return original(flat, arrays)
        finally:
            if sys._getframe(1).f_code.co_name == "__call__":
                _thread.arguments = arrays

    return __call__


def _report_call(memref: Any, seconds: float, outcome: Any) -> None:
    args = vars(_thread).pop("arguments", ())
    hub.emit("callback_ran", "python_callback", {"callback": memref}, seconds, args, outcome)
