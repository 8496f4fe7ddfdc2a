"""Every attribute that jaxinspect replaces, in JAX and in other libraries, with its one wrapper.

The first recording installs the patches and the last one removes them. A feature's patches go in
together or not at all, and only if this JAX has every name that `_jax.names` lists for it.
"""

import sys
import threading
from collections import Counter
from collections.abc import Callable
from contextlib import ExitStack
from importlib import import_module
from operator import attrgetter
from typing import Any

from .._jax import Feature, UnsupportedJaxError, lookup
from ..pysource.import_watcher import ImportWatcher
from . import (
    callbacks,
    differentiation,
    events,
    executables,
    fastpath,
    jit_caches,
    repeats,
    tape,
    tracing,
    transcripts,
)

Wrapper = Callable[[Any], Any]
"""Takes the original attribute, and returns its replacement."""

PATCHES: dict[Feature, dict[str, Wrapper]] = {
    Feature.TRACES: {
        "core.SetCurrentTraceContextManager.__init__": tracing.wrap_set_current_trace,
    },
    Feature.GRAPHS: {
        "pe.JaxprStackFrame.to_jaxpr": tracing.wrap_to_jaxpr,
    },
    Feature.EAGER_OPERATIONS: {
        "core.EvalTrace.process_primitive": tape.wrap_process_primitive,
        "shard_map.ShardMapTrace.process_primitive": tape.wrap_process_primitive,
        "pjit._pjit_call_impl_python": executables.wrap_call_impl,
    },
    Feature.GRADIENTS: {
        "ad.LinearizeTrace.process_primitive": differentiation.wrap_process_primitive,
        "ad.LinearizeTrace.process_custom_jvp_call": differentiation.wrap_process_custom_call,
        "ad.LinearizeTrace.process_custom_vjp_call": differentiation.wrap_process_custom_call,
        "ad.LinearizeTrace.process_shard_map": differentiation.wrap_process_shard_map,
        "ad.JVPTrace.process_primitive": differentiation.wrap_process_primitive,
        "ad.JVPTrace.process_custom_jvp_call": differentiation.wrap_process_custom_call,
        "ad.JVPTrace.process_custom_vjp_call": differentiation.wrap_process_custom_call,
        "ad.JVPTrace.process_shard_map": differentiation.wrap_process_shard_map,
        "ad.backward_pass": differentiation.wrap_backward_pass,
        "ad.backward_pass3": differentiation.wrap_backward_pass,
    },
    Feature.DIFFERENTIATED_FUNCTIONS: {
        "ad.linearize": differentiation.wrap_differentiate,
        "ad.jvp": differentiation.wrap_differentiate,
    },
    Feature.REPEATED_RULES: {
        "ad.fallback_linearize_rule": repeats.wrap_linearize_rule,
    },
    Feature.RULE_TRACES: {
        "linear_util.WrappedFun.call_wrapped": tracing.wrap_call_wrapped,
    },
    Feature.RULE_TRANSCRIPTS: {
        "pe.DynamicJaxprTrace.process_primitive": transcripts.wrap_process_primitive,
        "pe.DynamicJaxprTrace.process_custom_jvp_call": transcripts.wrap_process_custom_call,
        "pe.DynamicJaxprTrace.process_custom_vjp_call": transcripts.wrap_process_custom_call,
        "pe.JaxprTrace.process_primitive": transcripts.wrap_process_primitive,
        "pe.JaxprTrace.process_custom_jvp_call": transcripts.wrap_process_custom_call,
        "pe.JaxprTrace.process_custom_vjp_call": transcripts.wrap_process_custom_call,
        "batching.BatchTrace.process_primitive": transcripts.wrap_process_primitive,
        "batching.BatchTrace.process_custom_jvp_call": transcripts.wrap_process_custom_call,
        "batching.BatchTrace.process_custom_vjp_call": transcripts.wrap_process_custom_call,
    },
    Feature.TRACE_CACHE: {
        "pjit._infer_params": jit_caches.wrap_infer_params,
    },
    Feature.COMPILE_CACHE: {
        "pjit._resolve_and_lower": jit_caches.wrap_resolve_and_lower,
        "stages.Traced.lower": jit_caches.wrap_traced_lower,
        "pxla.MeshComputation.compile": jit_caches.wrap_compile,
        "compiler.compile_or_get_cached": jit_caches.wrap_backend_compile,
    },
    Feature.PERSISTENT_CACHE: {
        "compiler._cache_read": jit_caches.wrap_cache_read,
    },
    Feature.FAST_PATH: {
        "config.debug_nans._update_global_hook": fastpath.wrap_update_hook,
        "config.debug_infs._update_global_hook": fastpath.wrap_update_hook,
        "config.debug_nans._update_thread_local_hook": fastpath.wrap_update_hook,
        "config.debug_infs._update_thread_local_hook": fastpath.wrap_update_hook,
    },
    Feature.DONATIONS: {
        "pjit._need_to_rebuild_with_fdo": executables.wrap_need_to_rebuild,
    },
    Feature.COMPILED_CALLS: {
        "stages.Compiled.__call__": executables.wrap_compiled_call,
    },
    Feature.TRANSFERS: {
        "dispatch._batched_device_put_impl": executables.wrap_device_put,
    },
    Feature.CALLBACK_BINDINGS: {
        "callback.pure_callback_p.bind": callbacks.wrap_bind,
        "callback.io_callback_p.bind": callbacks.wrap_bind,
        "debugging.debug_callback_p.bind": callbacks.wrap_bind,
        "debugging.debug_print_p.bind": callbacks.wrap_bind,
    },
    Feature.CALLBACK_CALLS: {
        "callback.pure_callback_impl": callbacks.impl_wrapper("pure_callback"),
        "callback.io_callback_impl": callbacks.impl_wrapper("io_callback"),
        "debugging.debug_callback_impl": callbacks.impl_wrapper("debug_callback"),
        "debugging.debug_callback_p.impl": callbacks.impl_wrapper("debug_callback"),
    },
    Feature.EXCEPTIONS: {
        "traceback_util._is_under_reraiser": tracing.wrap_is_under_reraiser,
    },
}

LIBRARY_PATCHES: dict[str, dict[str, str]] = {
    "catalyst": {
        "catalyst.jit:QJIT.capture": "wrap_capture",
        "catalyst.jit:QJIT.jit_compile": "wrap_compile",
        "catalyst.jit:QJIT.aot_compile": "wrap_compile",
        "catalyst.api_extensions.callbacks:python_callback_p.bind": "wrap_bind",
        "catalyst.api_extensions.callbacks:FlatCallable.__call__": "wrap_call",
    },
    "quchip": {
        "quchip.utils.values:DeferredValue.__call__": "wrap_deferred_call",
        "quchip.utils.values:value_fingerprint": "wrap_value_fingerprint",
    },
}
"""The wrappers are in `adapters`, by name, since each loads only once its library has."""

_SETUPS: dict[Feature, Callable[[ExitStack], None]] = {
    Feature.TRACES: tracing.set_up,
    Feature.COMPILE_CACHE: jit_caches.set_up,
    Feature.FAST_PATH: fastpath.set_up,
}
"""What a feature changes besides attributes. Each takes the stack that undoes it."""
_ON_DEMAND = {Feature.REPEATED_RULES, Feature.RULE_TRANSCRIPTS}
"""These would slow every traced operation, so a recording does not start with them."""

_lock = threading.RLock()
_users = Counter[Feature | None]()
"""How many want each feature in place. Under None, how many recordings are running."""
_undo: dict[Feature | None, ExitStack] = {}
_unsupported: dict[Feature, list[str]] = {}
_demanded: set[Feature] = set()


def install(feature: Feature, undo: ExitStack) -> None:
    """Keep one feature's patches in place until `undo` closes. Uses may overlap.

    Raises `UnsupportedJaxError`, with nothing patched, if this JAX lacks a name that they need.
    """
    _share(feature, lambda stack: _patch_feature(feature, stack), undo)


def install_all(undo: ExitStack) -> dict[Feature, list[str]]:
    """Patch for a recording. Returns the features that this JAX rules out, with what it lacks."""
    with _lock:
        _share(None, _patch_everything, undo)
        return dict(_unsupported)


def install_on_demand(feature: Feature) -> bool:
    """Add a feature until the last recording ends. False if it cannot be installed."""
    with _lock:
        if _users[None] and feature not in _demanded and feature not in _unsupported:
            install(feature, _undo[None])
            _demanded.add(feature)
            _undo[None].callback(_demanded.remove, feature)
        return feature in _demanded


def _share(key: Feature | None, apply: Callable[[ExitStack], None], undo: ExitStack) -> None:
    """Call `apply` for the first user of `key`, and undo it after the last."""

    def release() -> None:
        with _lock:
            _users[key] -= 1
            if not _users[key]:
                _undo.pop(key).close()

    with _lock:
        if not _users[key]:
            with ExitStack() as stack:
                apply(stack)
                _undo[key] = stack.pop_all()
        _users[key] += 1
        undo.callback(release)


def _patch_everything(undo: ExitStack) -> None:
    _unsupported.clear()
    try:
        lookup.require(Feature.ESSENTIAL)
    except UnsupportedJaxError as error:
        _unsupported.update(dict.fromkeys(PATCHES, error.names))
        return
    for feature in PATCHES:
        try:
            if feature in _ON_DEMAND:
                lookup.require(feature)
            else:
                install(feature, undo)
        except UnsupportedJaxError as error:
            _unsupported[feature] = error.names
    _watch_libraries(undo)


def _patch_feature(feature: Feature, undo: ExitStack) -> None:
    lookup.require(feature)
    for path, wrap in PATCHES[feature].items():
        if lookup.exists(path):  # `require` allows a name to be absent from some releases.
            owner, _, name = path.rpartition(".")
            patch(undo, lookup.resolve(owner), name, wrap)
    if feature in _SETUPS:
        try:
            _SETUPS[feature](undo)
        except AttributeError as error:  # Of an untested release that has neither form of a shim.
            raise UnsupportedJaxError(feature, [str(error.name)]) from error


def _watch_libraries(undo: ExitStack) -> None:
    """Patch each library now or, if the recorded code imports it, as soon as it has."""
    patched = undo.enter_context(ExitStack())

    def adapt(library: str) -> None:
        events.guarded(_patch_library, library, patched)

    for library in LIBRARY_PATCHES:
        if sys.modules.get(library) is not None:
            adapt(library)
    watcher = ImportWatcher(LIBRARY_PATCHES.__contains__, adapt)
    watcher.start()
    undo.callback(watcher.stop)


def _patch_library(library: str, undo: ExitStack) -> None:
    adapter = import_module(f".adapters.{library}", __package__)
    if not adapter.recognises(sys.modules[library]):
        return
    for target, wrapper in LIBRARY_PATCHES[library].items():
        (module, path), wrap = target.split(":"), getattr(adapter, wrapper)
        owner, _, name = path.rpartition(".")
        if owner:
            patch(undo, attrgetter(owner)(sys.modules[module]), name, wrap)
        else:
            # The library's other modules import a function by name, some while it is patched.
            original = getattr(sys.modules[module], name)
            replacement = wrap(original)
            undo.callback(_rebind, library, name, replacement, original)
            _rebind(library, name, original, replacement)


def _rebind(library: str, name: str, old: Any, new: Any) -> None:
    for module_name, module in list(sys.modules.items()):
        if module_name.startswith(f"{library}.") and getattr(module, name, None) is old:
            vars(module)[name] = new


def patch(undo: ExitStack, owner: Any, name: str, wrap: Wrapper) -> None:
    """Replace `owner.name` with `wrap(owner.name)` until `undo` closes."""
    original = getattr(owner, name)
    is_inherited = hasattr(owner, "__dict__") and name not in vars(owner)
    is_slot = hasattr(getattr(type(owner), name, None), "__set__")
    replacement = wrap(original)

    def restore() -> None:
        # If someone patched over us, ours stays in their chain, where it finds no listeners.
        if getattr(owner, name, None) is not replacement:
            return
        if is_inherited and not is_slot:
            delattr(owner, name)
        else:
            setattr(owner, name, original)

    undo.callback(restore)
    setattr(owner, name, replacement)
