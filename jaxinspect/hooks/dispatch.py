"""Hooks on jit's trace cache and compile cache.

Events: `looked_up(function, jit_info, args, kwargs, jaxpr)` after each use of the trace cache from
Python, then `donating(function, jit_info, args, kwargs, params)` if the function donates, and
`compiled(compilation)` after each use of the compile cache. Most lookups are of a `jnp` function
within a trace, which concerns no check: those give `looked_up_own(function, jaxpr)` alone.
"""

import sys
import threading
import time
import weakref
from collections.abc import Sequence
from contextlib import ExitStack
from dataclasses import dataclass
from functools import lru_cache
from types import FunctionType
from typing import Any

import jax

from .._jax import compiler, config, jax_jit, pjit, pxla, tree_util
from ..jaxpr.jaxprs import Jaxpr, open_jaxpr
from ..pysource.frames import Owner, outward, owner_of
from ..pysource.functions import is_jitted_by_jax
from . import hub, scopes


@dataclass
class Compilation:
    """One request for an executable."""

    jaxpr: Jaxpr
    name: str
    placements: tuple[tuple[Any, bool], ...]
    """For each input, its sharding and whether it is committed to it."""
    options: dict[str, str]
    seconds: float
    executable: Any = None
    is_miss: bool = False


class _Thread(threading.local):
    backend_compiles = 0


_MAX_UNCOMPILED = 64
_reading_keys = threading.Lock()
_thread = _Thread()
_lowered: "weakref.WeakKeyDictionary[Any, Compilation]" = weakref.WeakKeyDictionary()


def install_trace_cache(undo: ExitStack) -> None:
    def wrap(original: Any) -> Any:
        def _infer_params_hook(function: Any, jit_info: Any, args: Any, kwargs: Any) -> Any:
            if _reading_keys.locked():
                with _reading_keys:
                    pass
            try:
                result = original(function, jit_info, args, kwargs)
            except Exception as error:
                scopes.fail_unfinished(error)
                raise
            params = result[0].params
            if scopes.thread.scope is not None and _is_own(function):
                hub.emit("looked_up_own", function, params["jaxpr"])
                return result
            hub.emit("looked_up", function, jit_info, args, kwargs, params["jaxpr"])
            if jit_info.donate_argnums or jit_info.donate_argnames:
                hub.emit("donating", function, jit_info, args, kwargs, params)
            return result

        return _infer_params_hook

    hub.patch(undo, pjit, "_infer_params", wrap)


def _is_own(function: Any) -> bool:
    """Whether JAX wrote it and jitted it. A closure may hold a user's function, so is left out."""
    is_bare = type(function) is FunctionType and function.__closure__ is None
    return is_bare and owner_of(function.__code__.co_filename) is Owner.JAX and _is_jitted(function)


@lru_cache(maxsize=4096)
def _is_jitted(function: FunctionType) -> bool:
    return function.__name__.startswith("_") or is_jitted_by_jax(function)


def install_compile_cache(undo: ExitStack) -> None:
    def wrap_lower(original: Any) -> Any:
        def lower(args: Any, *rest: Any, **params: Any) -> Any:
            start = time.perf_counter()
            computation = original(args, *rest, **params)
            hub.guarded(_note_lowering, computation, args, params, time.perf_counter() - start)
            return computation

        return lower

    def wrap_ahead_of_time(original: Any) -> Any:
        def lower(traced: Any, *args: Any, **kwargs: Any) -> Any:
            start = time.perf_counter()
            lowered = original(traced, *args, **kwargs)
            hub.guarded(_note_ahead_of_time, traced, lowered, time.perf_counter() - start)
            return lowered

        return lower

    def wrap_compile(original: Any) -> Any:
        def compile_computation(computation: Any, *args: Any, **kwargs: Any) -> Any:
            start, before = time.perf_counter(), _thread.backend_compiles
            executable = original(computation, *args, **kwargs)
            if (compilation := _lowered.pop(computation, None)) is not None:
                compilation.seconds += time.perf_counter() - start
                compilation.executable = executable
                compilation.is_miss = _thread.backend_compiles > before
                hub.emit("compiled", compilation)
            return executable

        return compile_computation

    def wrap_backend(original: Any) -> Any:
        def compile_on_backend(*args: Any, **kwargs: Any) -> Any:
            _thread.backend_compiles += 1
            return original(*args, **kwargs)

        return compile_on_backend

    hub.patch(undo, pjit, "_resolve_and_lower", wrap_lower)
    hub.patch(undo, jax.stages.Traced, "lower", wrap_ahead_of_time)
    hub.patch(undo, pxla.MeshComputation, "compile", wrap_compile)
    hub.patch(undo, compiler, "compile_or_get_cached", wrap_backend)
    undo.callback(_lowered.clear)


def _note_lowering(computation: Any, args: Any, params: dict[str, Any], seconds: float) -> None:
    if len(_lowered) >= _MAX_UNCOMPILED:  # Each holds a jaxpr, and may never be compiled.
        _lowered.pop(next(iter(_lowered)), None)
    _lowered[computation] = compilation_of(args, params, seconds)


def _note_ahead_of_time(traced: Any, lowered: Any, seconds: float) -> None:
    """From JAX 0.12.2, these no longer pass through `_resolve_and_lower`."""
    if hasattr(traced, "_meta_tys_flat") and lowered._lowering not in _lowered:
        _note_lowering(lowered._lowering, traced._meta_tys_flat, traced._params, seconds)


def compilation_of(
    args: Sequence[Any], params: dict[str, Any], seconds: float = 0.0
) -> Compilation:
    """The request that flat arguments and the parameters of a `jit` equation amount to."""
    options = {}
    if donated := [i for i, is_donated in enumerate(params["donated_invars"]) if is_donated]:
        options["donated inputs"] = str(donated)
    for name in ("in_shardings", "out_shardings"):
        if given := [x for x in params[name] if isinstance(x, jax.sharding.Sharding)]:
            options[name] = ", ".join(dict.fromkeys(str(getattr(x, "spec", x)) for x in given))
    if params["compiler_options_kvs"]:
        options["compiler_options"] = str(dict(params["compiler_options_kvs"]))
    placements = tuple(map(_placement, args))
    return Compilation(open_jaxpr(params["jaxpr"]), params["name"], placements, options, seconds)


def _placement(arg: Any) -> tuple[Any, bool]:
    sharding = None if isinstance(arg, jax.core.Tracer) else getattr(arg, "sharding", None)
    is_committed = getattr(arg, "committed", getattr(arg, "_committed", True))
    return sharding, sharding is not None and bool(is_committed)


def cached_lookup(jitted: Any, args: Any, kwargs: Any) -> tuple[dict[str, Any], list[Any]] | None:
    """The `jit` parameters and flat arguments of a call, if JAX has them without tracing."""
    try:
        with scopes.cached_only():
            found, flat = hub.quietly(
                pjit._infer_params, jitted._fun, jitted._jit_info, args, kwargs
            )
    except scopes.WouldTraceError:
        return None
    return found.params, flat


def parse_arguments(args: Any, kwargs: Any, numbers: Any, names: Any) -> tuple[Any, list[Any]]:
    """JAX's hashable summary of a call's structure and static values, and the traced leaves."""
    keywords = tuple(kwargs.values()), tuple(kwargs)
    signature, leaves = jax_jit.parse_arguments(
        args, *keywords, numbers, names, tree_util.default_registry
    )
    return signature, leaves


def options_in_force(context: Sequence[Any] | None = None) -> dict[str, Any]:
    """The configuration that JAX's caches are keyed on, by name."""
    values = config.trace_context() if context is None else context
    options = dict(zip(_option_names(len(values)), values, strict=True))
    axes = options.pop("axis_env_state", ())
    return options | {"named axes": dict(getattr(axes, "axis_sizes", axes or ()))}


@lru_cache
def _option_names(count: int) -> list[str]:
    """Before 0.10.2 JAX does not name them, so each is set to a marker to see where it lands."""
    if hasattr(config, "trace_context_names"):
        return list(config.trace_context_names())[:count]  # An import may have added more since.
    names, marker = [f"option {number}" for number in range(count)], object()
    for name, option in (vars(config) | config.config._value_holders).items():
        if isinstance(option, config.config_ext.Config):
            before = option.swap_local(marker)
            try:
                values = config.trace_context()
            finally:
                option.set_local(before)
            names = [name if x is marker else old for old, x in zip(names, values, strict=False)]
    return names


@dataclass
class CachedKey:
    """A key in JAX's own trace cache."""

    avals: tuple[Any, ...]
    static_values: list[Any]
    treedefs: list[Any]
    options: dict[str, Any]


def all_keys() -> list[Any]:
    """JAX's trace cache, or nothing while another thread uses it.

    `cache_keys` waits for the cache's mutex without releasing the GIL, so it can deadlock with a
    thread inside a lookup. The lock keeps new lookups out until it has returned.
    """
    if not _reading_keys.acquire(blocking=False):
        return []
    try:
        others = (
            top for thread, top in sys._current_frames().items() if thread != threading.get_ident()
        )
        if any(
            x.f_code.co_name.startswith("_infer_params") for top in others for x in outward(top)
        ):
            return []
        return list(pjit._infer_params_cached.cache_keys())
    finally:
        _reading_keys.release()


class EarlierKeys:
    """The keys under which JAX traced a function before a recording began.

    Reading JAX's cache takes milliseconds, so it is read again only for a function that was in it.
    """

    def __init__(self) -> None:
        self._functions: set[int] = set()

    def of(self, function: Any) -> list[CachedKey]:
        if self._functions and id(function) not in self._functions:
            return []
        keys = all_keys()
        self._functions = self._functions or {id(key[0]()) for key in keys}
        found = []
        for _, context, (_, signature, avals, *_), _ in (x for x in keys if x[0]() is function):
            treedefs, options = list(signature.dynamic_arg_treedefs), options_in_force(context)
            found.append(CachedKey(avals, signature.static_args, treedefs, options))
        return found
