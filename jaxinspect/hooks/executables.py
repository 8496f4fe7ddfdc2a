"""Hooks that come before a donation, and on what runs without passing through a trace.

Events: `will_donate(args, flags)` before a call that Python serves deletes its arguments,
`will_call_compiled(compiled, args, kwargs)` and `called_compiled(compiled, args, kwargs, result)`
around a call of what `lower().compile()` returned, and `transferred(sources, results)` after
`jax.device_put`.
"""

import gc
import sys
import threading
import weakref
from collections.abc import Iterator, Sequence
from contextlib import ExitStack
from typing import Any, NamedTuple

import jax

from .._jax import core, dispatch, pjit
from ..jaxpr.jaxprs import Jaxpr, closed_over, open_jaxpr, with_debug_info
from ..pysource.frames import is_jax
from . import dispatch as caches
from . import hub, tape
from .calls import flatten

OPAQUE = core.Primitive("compiled_executable")
"""Stands for an executable whose jaxpr JAX no longer has."""
OPAQUE.multiple_results = True


ARGUMENTS = core.Primitive("arguments")
"""Stands for the start of a transformation outside jit, which takes its arguments."""
TRANSFER = core.Primitive("transfer")
"""Stands for `jax.device_put` of a JAX array, to the `sharding` among its parameters."""


class _Thread(threading.local):
    stays_in_python = False


_thread = _Thread()
_searched = weakref.WeakValueDictionary[int, Any]()
_parted = weakref.WeakSet[Any]()


class Source(NamedTuple):
    """The jitted function behind an executable."""

    function: Any
    jit_info: Any
    static_values: Sequence[Any]
    static_names: Sequence[str]
    params: dict[str, Any]

    def with_statics(self, args: Any, kwargs: Any) -> tuple[tuple[Any, ...], dict[str, Any]]:
        """The arguments that the function itself would take. An executable takes no static ones."""
        count = len(self.static_values) - len(self.static_names)
        total, whole = len(args) + count, list(args)
        numbers = sorted({x % total for x in self.jit_info.static_argnums if -total <= x < total})
        for number, value in zip(numbers, self.static_values[:count], strict=False):
            whole.insert(number, value)
        named = zip(self.static_names, self.static_values[count:], strict=True)
        return tuple(whole), kwargs | dict(named)


def stay_in_python() -> None:
    """Have Python serve the next call of the running function too, so `will_donate` is heard."""
    _thread.stays_in_python = True


def leave_fast_path(jitted: Any) -> None:
    """Have Python serve its next call. JAX still has the jaxpr and the executable."""
    jitted._clear_cache()


def install_donations(undo: ExitStack) -> None:
    def wrap_call(original: Any) -> Any:
        def call(*args: Any, **params: Any) -> Any:
            _thread.stays_in_python = False
            if any(params["donated_invars"]):
                hub.emit("will_donate", args, params["donated_invars"])
            return original(*args, **params)

        return call

    def wrap_is_temporary(original: Any) -> Any:
        # JAX's own way to keep a call out of the C++ cache, made for profile-guided compilation.
        return lambda profiler: _thread.stays_in_python or original(profiler)

    hub.patch(undo, pjit, "_pjit_call_impl_python", wrap_call)
    hub.patch(undo, pjit, "_need_to_rebuild_with_fdo", wrap_is_temporary)


def expose_first_donations() -> None:
    """The C++ dispatcher reports a call only after it has deleted the donated arguments.

    So each donating function that JAX can serve again without tracing leaves that cache.
    """
    if not pjit._cpp_pjit_cache_explicit_attributes.size():
        return
    keys = {
        (id(f), id(x)): (f, x)
        for f, x, *_ in _trace_cache_keys()
        if x.donate_argnums or x.donate_argnames
    }
    donors = {function for function, _ in keys}
    # Jitting a function again gives the same C++ cache, unless `jax.clear_caches` has parted them.
    twins = [pjit._cpp_pjit(function, info) for function, info in keys.values()]
    if parted := {
        id(x._fun): x._fun for x in twins if not x._cache_size() and id(x._fun) not in _searched
    }:
        _searched.update(parted)
        kind = type(twins[0])
        _parted.update(
            x for x in gc.get_objects() if type(x) is kind and id(vars(x).get("_fun")) in donors
        )
    for jitted in (*twins, *(x for x in _parted if id(x._fun) in donors)):
        leave_fast_path(jitted)


def _trace_cache_keys() -> Iterator[tuple[Any, ...]]:
    for reference, _, rest, _ in caches.all_keys():
        if (function := reference()) is not None:
            yield function, *rest


def source_of(compiled: Any) -> Source | None:
    """Search JAX's trace cache, since an executable keeps only its jaxpr's debug info."""
    if (wanted := debug_info_of(compiled)) is None:
        return None
    for key in _trace_cache_keys():
        function, info, signature = key[:3]
        if info.fun_sourceinfo != wanted.func_src_info:
            continue
        found = pjit._infer_params_cached(*key).pjit_params
        if found and open_jaxpr(found.params["jaxpr"]).debug_info is wanted:
            names = signature.static_arg_names
            return Source(function, info, signature.static_args, names, found.params)
    return None


def executable_of(compiled: Any) -> Any:
    """Unlike a `Compiled`, it takes a weak reference."""
    return compiled._executable


def debug_info_of(compiled: Any) -> Any | None:
    """None for an executable that was loaded from bytes."""
    described = getattr(compiled._executable, "_all_args_info", None)
    return described and described.debug_info


def name_of(compiled: Any) -> str:
    info = debug_info_of(compiled)
    return str(info.func_name) if info else "a compiled executable"


def opaque_jaxpr(name: str, args: Sequence[Any], results: Sequence[Any], info: Any) -> Jaxpr:
    """One equation with an executable's types."""
    ins, outs = ([core.Var(core.shaped_abstractify(x)) for x in xs] for xs in (args, results))
    eqn = core.new_jaxpr_eqn(ins, outs, OPAQUE, {}, set(), tape.current_source())
    closed = closed_over(name, ins, [eqn], outs)
    own = open_jaxpr(closed).debug_info._replace(func_src_info=name)
    return with_debug_info(closed, info or own)


def has_effects(compiled: Any) -> bool:
    call = compiled._executable.unsafe_call
    return bool(call.has_host_callbacks or call.ordered_effects or call.has_unordered_effects)


def donations_of(compiled: Any) -> tuple[bool, ...]:
    return tuple(x.donated for x in jax.tree.leaves(compiled.args_info))


def call_flat(compiled: Any, arrays: Sequence[Any]) -> list[Any]:
    args, kwargs = compiled.in_tree.unflatten(arrays)
    return list(flatten(compiled(*args, **kwargs))[0])


def install_compiled_calls(undo: ExitStack) -> None:
    def wrap(original: Any) -> Any:
        def call_compiled(compiled: Any, /, *args: Any, **kwargs: Any) -> Any:
            if is_jax(sys._getframe(1)):  # JAX's own call, or ours for a subcall.
                return original(compiled, *args, **kwargs)
            hub.emit("will_call_compiled", compiled, args, kwargs)
            result = original(compiled, *args, **kwargs)
            hub.emit("called_compiled", compiled, args, kwargs, result)
            return result

        return call_compiled

    hub.patch(undo, jax.stages.Compiled, "__call__", wrap)


def install_transfers(undo: ExitStack) -> None:
    def wrap(original: Any) -> Any:
        def device_put(*sources: Any, **params: Any) -> Any:
            results = original(*sources, **params)
            # JAX also puts the arguments of each callback on the CPU, which no later call takes.
            is_for_callback = sys._getframe(2).f_code.co_name.endswith("callback_impl")
            if not (tape.thread.is_inside or is_for_callback):
                hub.emit("transferred", sources, results)
            return results

        return device_put

    hub.patch(undo, dispatch, "_batched_device_put_impl", wrap)
