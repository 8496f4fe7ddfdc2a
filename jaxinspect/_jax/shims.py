"""One spelling for what differs between releases of JAX, and for the private fields of objects.

Each difference is found by looking for a name, not by comparing version numbers, so a release that
keeps the name keeps working.
"""

from collections.abc import Callable
from functools import lru_cache
from operator import attrgetter, methodcaller
from typing import Any, NamedTuple

import jax

from . import api, config, jax_jit, mesh_lib

# What `jax.jit` returns. The names are for objects whose `__getattr__` must not run.

JIT_FUNCTION, JIT_INFO, IS_PRIMITIVE_CALL = "_fun", "_jit_info", "_apply_primitive"
jit_function = attrgetter(JIT_FUNCTION)
jit_info = attrgetter(JIT_INFO)
jit_cache_size = methodcaller("_cache_size")
clear_jit_cache = methodcaller("_clear_cache")


def is_inlined(inline: Any) -> bool:
    """Whether the `inline` parameter of a `jit` equation makes JAX inline it while tracing."""
    return inline is True or getattr(inline, "name", None) == "JAX_EARLY"


def new_ref(array: Any) -> Any:
    """`jax.new_ref`, which JAX 0.7.1 calls `array_ref`."""
    return getattr(jax.ref, "new_ref" if hasattr(jax.ref, "new_ref") else "array_ref")(array)


# Ahead-of-time compilation.

executable_of = attrgetter("_executable")
computation_of = attrgetter("_lowering")


def debug_info_of(stage: Any) -> Any | None:
    """The debug info of a `Lowered`'s or a `Compiled`'s jaxpr. None if it was loaded from bytes."""
    if isinstance(stage, jax.stages.Lowered):
        args_info = _compile_args(stage).get("all_args_info")
    else:
        args_info = getattr(stage._executable, "_all_args_info", None)
    return args_info and args_info.debug_info


def input_shardings_of(stage: Any) -> list[Any]:
    """For each flat argument of a `Lowered` or a `Compiled`, its sharding, or None."""
    if isinstance(stage, jax.stages.Compiled):
        # `input_shardings` fails for a function that captures a reference.
        executable: Any = stage._executable
        kept, shardings = executable._kept_var_idx, executable._in_shardings
        hoisted = len(getattr(stage._params, "const_args", ()))
    else:
        args, hoisted = _compile_args(stage), len(getattr(stage._lowering, "const_args", ()))
        kept, shardings = args.get("kept_var_idx", ()), args.get("in_shardings", ())
    pairs = zip(sorted(kept), shardings, strict=False)
    known = {n - hoisted: x for n, x in pairs if isinstance(x, jax.sharding.Sharding)}
    return [*map(known.get, range(stage.in_tree.num_leaves))]


def output_shardings_of(compiled: Any) -> list[Any]:
    """For each flat result, its sharding. The executable also returns each reference."""
    return list(compiled._executable._out_shardings[: compiled.out_tree.num_leaves])


def captured_references(compiled: Any) -> int:
    """How many of an executable's parameters follow the arguments."""
    return len(compiled._executable._in_shardings) - len(compiled._executable._kept_var_idx)


def _compile_args(lowered: Any) -> dict[str, Any]:
    return getattr(lowered._lowering, "compile_args", {})


def lowering_of(traced: Any, lowered: Any) -> tuple[Any, Any, dict[str, Any]] | None:
    """The computation, flat argument types and `jit` parameters behind `traced.lower()`.

    From JAX 0.12.2, that no longer passes through `pjit._resolve_and_lower`.
    """
    if not hasattr(traced, "_meta_tys_flat"):
        return None
    return computation_of(lowered), traced._meta_tys_flat, traced._params


# Arrays and tracers.

trace_of = attrgetter("_trace")
key_impl_of = attrgetter("_impl")
"""Of an array of typed keys, or of its dtype."""
is_array_committed = attrgetter("_committed")
shard_arrays_of = attrgetter("_arrays")
host_copy_of = attrgetter("_npy_value")
"""What JAX keeps of an accelerator's array once it has been read. Else None."""
device_list_of = attrgetter("_internal_device_list")
single_device_sharding = getattr(jax.sharding, "make_single_device_sharding", None) or (
    jax.sharding.SingleDeviceSharding
)


def is_committed(argument: Any) -> bool:
    """Of an array, or of the type that JAX lowers for in its place."""
    return bool(getattr(argument, "committed", getattr(argument, "_committed", True)))


def data_of(array: Any) -> Any:
    """The integers of typed keys, without an operation on them. Any other array as it is."""
    return getattr(array, "_base_array", array)


def source_info_of(tracer: Any) -> Any | None:
    """Where this tracer was made, if its kind keeps that."""
    for slot in ("_line_info", "source_info"):
        if hasattr(type(tracer), slot) and (info := getattr(tracer, slot, None)):
            return info
    return None


def debug_info_of_tracer(tracer: Any) -> Any | None:
    return tracer._debug_info if hasattr(type(tracer), "_debug_info") else None


# Tracing.


def with_consts(jaxpr: Any, consts: Any) -> Any:
    """Complete what `to_jaxpr` returned. In later releases, constants pass for inputs till then."""
    return jaxpr.with_consts(consts) if hasattr(jaxpr, "with_consts") else jaxpr


def constants_of(frame: Any) -> dict[Any, Any]:
    """Of a jaxpr that is being built, by variable. JAX 0.7.2 pairs each with its original."""
    return {var: x[-1] if isinstance(x, tuple) else x for var, x in frame.constvar_to_val.items()}


def unwrapped_literal(value: Any) -> Any:
    """Outside jit, JAX 0.7.2 wraps a NumPy residual in a type that lacks most operators."""
    return value.val if type(value).__name__ == "LiteralArray" else value


def results_of_rule(returned: Any) -> Any:
    """The arrays that a flattened custom rule returned. Later releases pair them with logs."""
    return returned[0] if returned and isinstance(returned[0], list | tuple) else returned


def is_flat_tree(value: Any) -> bool:
    """Whether this is JAX's `FlatTree`, in which later releases pass results. Leaves are `vals`."""
    return hasattr(type(value), "unflatten")


# Configuration.


def config_option(name: str) -> Any:
    """The object behind `jax.config.<name>`. Most are context managers."""
    return jax.config._value_holders[name]


def mesh_states() -> tuple[Any, Any]:
    """The thread-local options that hold the abstract mesh and the concrete mesh."""
    holder: Any = config if hasattr(config, "device_context") else mesh_lib
    return holder.abstract_mesh_context_manager, holder.device_context


@lru_cache
def trace_context_names(count: int) -> list[str]:
    """The name of each item of `config.trace_context()`.

    Before 0.10.2 JAX does not name them, so each option is set to a marker to see where it lands.
    """
    if hasattr(config, "trace_context_names"):
        return list(config.trace_context_names())[:count]  # An import may have added more since.
    names, marker = [f"option {number}" for number in range(count)], object()
    for name, option in (vars(config) | jax.config._value_holders).items():
        if isinstance(option, config.config_ext.Config):
            before = option.swap_local(marker)
            try:
                values = config.trace_context()
            finally:
                option.set_local(before)
            names = [name if x is marker else old for old, x in zip(names, values, strict=False)]
    return names


def is_profiling(state: Any) -> bool:
    """Whether `profiler._profile_state` has a session, under either of that field's names."""
    return bool(getattr(state, "session", None) or getattr(state, "profile_session", None))


# The fast path.


class PostHookSlot(NamedTuple):
    """Where the C++ dispatcher finds the function that it calls after each fast-path call."""

    get: Callable[[], Any]
    set: Callable[[Any], None]
    defers: Callable[[Any], bool]
    """Whether this content means "use the global slot"."""


def post_hook_slot(*, is_global: bool) -> PostHookSlot:
    """The slot of the process, or that of whichever thread uses the result."""
    if hasattr(api, "_post_hook_state"):
        state = api._post_hook_state
        if is_global:
            return PostHookSlot(state.get_global, state.set_global, lambda _: False)
        return PostHookSlot(
            state.get_local, state.set_local, lambda hook: not (hook is None or callable(hook))
        )
    old: Any = jax_jit
    holder = old.global_state if is_global else old.thread_local_state
    return PostHookSlot(
        lambda: holder().post_hook,
        lambda hook: setattr(holder(), "post_hook", hook),
        lambda hook: hook is None and not is_global,
    )
