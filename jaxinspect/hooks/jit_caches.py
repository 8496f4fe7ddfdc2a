"""Hooks on jit's trace cache and compile cache, and readers of their keys."""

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

from .._jax import config, frames, jax_jit, pjit, shims
from ..jaxpr.jaxprs import Jaxpr, open_jaxpr
from ..pysource.collector import without_collection
from ..pysource.frames import Owner, outward, owner_of
from ..pysource.functions import is_jitted_by_jax
from ..pysource.sampling import current_frames
from . import active_traces, events
from .events import event


@dataclass
class Compilation:
    """One request for an executable."""

    jaxpr: Jaxpr
    name: str
    placements: tuple[tuple[Any, bool], ...]
    """For each input, its sharding and whether it is committed to it."""
    options: dict[str, str]
    seconds: float
    params: dict[str, Any]
    """Those of its `jit` equation."""
    executable: Any = None
    is_miss: bool = False
    is_ahead_of_time: bool = False
    was_on_disk: bool | None = None
    """Whether the persistent cache had it. None if that was not asked."""

    @property
    def committed_shardings(self) -> tuple[Any, ...]:
        """For each input, its sharding, or None if it may be moved."""
        return tuple(x if is_committed else None for x, is_committed in self.placements)


@event
def looked_up(function: Any, jit_info: Any, args: Any, kwargs: Any, jaxpr: Jaxpr, /) -> None:
    """jit has used its trace cache from Python, and got `jaxpr` by a hit or by tracing."""


@event
def looked_up_jnp(function: Any, jaxpr: Jaxpr, /) -> None:
    """In place of `looked_up`, for a `jnp` function within a trace. Most lookups are these."""


@event
def donating(
    function: Any, jit_info: Any, args: Any, kwargs: Any, params: dict[str, Any], /
) -> None:
    """Follows `looked_up` if the function donates. `params` are those of its `jit` equation."""


@event
def compiled(request: Compilation, /) -> None:
    """jit has used its compile cache."""


class _CompileCount(threading.local):
    backend_compiles = 0
    was_on_disk: bool | None = None


_MAX_UNCOMPILED = 64
_ONLY_OF_LOWERING = ("lowering_platforms", "lowering_parameters", "pgle_profiler")
_reading_keys = threading.Lock()
_thread = _CompileCount()
_lowered: "weakref.WeakKeyDictionary[Any, Compilation]" = weakref.WeakKeyDictionary()


def wrap_infer_params(original: Any) -> Any:
    def _infer_params_hook(function: Any, jit_info: Any, args: Any, kwargs: Any) -> Any:
        if _reading_keys.locked():  # See `all_keys`.
            with _reading_keys:
                pass
        try:
            result = original(function, jit_info, args, kwargs)
        except Exception as error:
            active_traces.fail_unfinished(error)
            raise
        params = result[0].params
        if active_traces.thread.active is not None and _is_jnp_function(function):
            looked_up_jnp.emit(function, params["jaxpr"])
            return result
        looked_up.emit(function, jit_info, args, kwargs, params["jaxpr"])
        if jit_info.donate_argnums or jit_info.donate_argnames:
            donating.emit(function, jit_info, args, kwargs, params)
        return result

    return _infer_params_hook


def _is_jnp_function(function: Any) -> bool:
    """Whether JAX wrote it and jitted it. A closure may hold a user's function, so is left out."""
    is_bare = type(function) is FunctionType and function.__closure__ is None
    return is_bare and owner_of(function.__code__.co_filename) is Owner.JAX and _is_jitted(function)


@lru_cache(maxsize=4096)
def _is_jitted(function: FunctionType) -> bool:
    return function.__name__.startswith("_") or is_jitted_by_jax(function)


def wrap_resolve_and_lower(original: Any) -> Any:
    def lower(args: Any, *rest: Any, **params: Any) -> Any:
        start = time.perf_counter()
        computation = original(args, *rest, **params)
        events.guarded(_note_lowering, computation, args, params, time.perf_counter() - start)
        return computation

    return lower


def wrap_traced_lower(original: Any) -> Any:
    def lower(traced: Any, *args: Any, **kwargs: Any) -> Any:
        start = time.perf_counter()
        lowered = original(traced, *args, **kwargs)
        events.guarded(_note_ahead_of_time, traced, lowered, time.perf_counter() - start)
        return lowered

    return lower


def wrap_compile(original: Any) -> Any:
    def compile_computation(computation: Any, *args: Any, **kwargs: Any) -> Any:
        start, before = time.perf_counter(), _thread.backend_compiles
        _thread.was_on_disk = None
        executable = original(computation, *args, **kwargs)
        if (compilation := _lowered.pop(computation, None)) is not None:
            compilation.seconds += time.perf_counter() - start
            compilation.executable = executable
            compilation.is_miss = _thread.backend_compiles > before
            compilation.was_on_disk = _thread.was_on_disk
            compiled.emit(compilation)
        return executable

    return compile_computation


def wrap_backend_compile(original: Any) -> Any:
    def compile_on_backend(*args: Any, **kwargs: Any) -> Any:
        _thread.backend_compiles += 1
        return original(*args, **kwargs)

    return compile_on_backend


def wrap_cache_read(original: Any) -> Any:
    def read_from_disk(*args: Any, **kwargs: Any) -> Any:
        found = original(*args, **kwargs)
        if jax.config.values["jax_compilation_cache_dir"]:  # JAX asks even if there is no cache.
            _thread.was_on_disk = found[0] is not None
        return found

    return read_from_disk


def set_up(undo: ExitStack) -> None:
    undo.callback(_lowered.clear)


def _note_lowering(computation: Any, args: Any, params: dict[str, Any], seconds: float) -> None:
    if len(_lowered) >= _MAX_UNCOMPILED:  # Each holds a jaxpr, and may never be compiled.
        _lowered.pop(next(iter(_lowered)), None)
    params = {name: x for name, x in params.items() if name not in _ONLY_OF_LOWERING}
    _lowered[computation] = compilation_of(args, params, seconds)


def _note_ahead_of_time(traced: Any, lowered: Any, seconds: float) -> None:
    if (lowering := shims.lowering_of(traced, lowered)) and lowering[0] not in _lowered:
        _note_lowering(*lowering, seconds)
    if compilation := _lowered.get(shims.computation_of(lowered)):
        compilation.is_ahead_of_time = True


def compilation_of(
    args: Sequence[Any], params: dict[str, Any], seconds: float = 0.0
) -> Compilation:
    """Describe a request from its flat arguments and the parameters of its `jit` equation."""
    options = {}
    if donated := [i for i, is_donated in enumerate(params["donated_invars"]) if is_donated]:
        options["donated inputs"] = str(donated)
    for name in ("in_shardings", "out_shardings"):
        if given := [x for x in params[name] if isinstance(x, jax.sharding.Sharding)]:
            options[name] = ", ".join(dict.fromkeys(str(getattr(x, "spec", x)) for x in given))
    if params["compiler_options_kvs"]:
        options["compiler_options"] = str(dict(params["compiler_options_kvs"]))
    placements = tuple(map(_placement, args))
    jaxpr = open_jaxpr(params["jaxpr"])
    return Compilation(jaxpr, params["name"], placements, options, seconds, params)


def _placement(arg: Any) -> tuple[Any, bool]:
    sharding = None if isinstance(arg, jax.core.Tracer) else getattr(arg, "sharding", None)
    return sharding, sharding is not None and shims.is_committed(arg)


def cached_lookup(jitted: Any, args: Any, kwargs: Any) -> tuple[dict[str, Any], list[Any]] | None:
    """The `jit` parameters and flat arguments of a call, if JAX has them without tracing."""
    try:
        with active_traces.cached_only():
            found, flat = events.call_unrecorded(
                pjit._infer_params, shims.jit_function(jitted), shims.jit_info(jitted), args, kwargs
            )
    except active_traces.WouldTraceError:
        return None
    return found.params, flat


def parse_arguments(args: Any, kwargs: Any, numbers: Any, names: Any) -> tuple[Any, list[Any]]:
    """JAX's hashable summary of a call's structure and static values, and the traced leaves."""
    keywords = tuple(kwargs.values()), tuple(kwargs)
    signature, leaves = jax_jit.parse_arguments(
        args, *keywords, numbers, names, jax.tree_util.default_registry
    )
    return signature, leaves


def options_in_force(context: Sequence[Any] | None = None) -> dict[str, Any]:
    """The configuration that JAX's caches are keyed on, by name."""
    values = config.trace_context() if context is None else context
    options = dict(zip(shims.trace_context_names(len(values)), values, strict=True))
    axes = options.pop("axis_env_state", ())
    return options | {"named axes": dict(getattr(axes, "axis_sizes", axes or ()))}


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
    thread inside a lookup. The lock keeps new lookups out until it has returned. A collection
    would evict entries from the map that it walks, and crash the process.
    """
    if not _reading_keys.acquire(blocking=False):
        return []
    try:
        others = (x for thread, x in current_frames().items() if thread != threading.get_ident())
        if any(
            x.f_code.co_name.startswith(frames.INFER_PARAMS) for top in others for x in outward(top)
        ):
            return []
        return list(without_collection(pjit._infer_params_cached.cache_keys))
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
