"""Every private name of JAX's that jaxinspect uses, under the feature that needs it.

A name is a path from one of `MODULES`. Those under a class may be fields of its instances.
`jaxinspect doctor` looks for each, and a test keeps this list equal to what the code uses.
"""

from enum import Enum
from typing import NamedTuple

MODULES = {
    "ad": "interpreters.ad",
    "api": "api",
    "api_util": "api_util",
    "array_lib": "array",
    "batching": "interpreters.batching",
    "callback": "callback",
    "compiler": "compiler",
    "config": "config",
    "core": "core",
    "debugging": "debugging",
    "dispatch": "dispatch",
    "distributed": "distributed",
    "effects": "effects",
    "hlo_interpreter": "pallas.hlo_interpreter",
    "jax_jit": "lib:jax_jit",
    "linear_util": "linear_util",
    "mesh_lib": "mesh",
    "pe": "interpreters.partial_eval",
    "pjit": "pjit",
    "prng": "random.prng or prng",
    "profiler": "profiler",
    "pxla": "interpreters.pxla",
    "shard_map": "shard_map",
    "sharding_impls": "sharding_impls",
    "source_info_util": "source_info_util",
    "stages": "stages",
    "traceback_util": "traceback_util",
    "tree_util": "tree_util",
    "xla_bridge": "xla_bridge",
    "xla_client": "lib:xla_client",
    "xla_profiler": "lib:_profiler",
}
"""Where each is under `jax._src`. There is also `jitted`, for what `jax.jit` returns."""


class InReleases(NamedTuple):
    """A name that only some releases have, so that the code asks before it uses it.

    The bounds are the first and last releases that it was seen in. Others may lack it.
    """

    path: str
    since: str | None = None
    until: str | None = None


class Feature(Enum):
    """What is lost when one of its names is missing. The value is how messages say it."""

    ESSENTIAL = "all its work"
    TRACES = "traces"
    GRAPHS = "graphs"
    EAGER_OPERATIONS = "operations outside jit"
    GRADIENTS = "gradients"
    DIFFERENTIATED_FUNCTIONS = "inputs without a gradient"
    REPEATED_RULES = "fast adjoints of repeated layers"
    RULE_TRACES = "custom derivative rules"
    RULE_TRANSCRIPTS = "wrong derivative rules"
    TRACE_CACHE = "the trace cache"
    COMPILE_CACHE = "the compile cache"
    PERSISTENT_CACHE = "the persistent compilation cache"
    FAST_PATH = "fast-path hits"
    DONATIONS = "donated arguments"
    COMPILED_CALLS = "calls of compiled executables"
    TRANSFERS = "transfers to devices"
    CALLBACK_BINDINGS = "callback bindings"
    CALLBACK_CALLS = "callback calls"
    EXCEPTIONS = "exceptions"
    LEAKS = "the origin of leaked tracers"
    CHECKPOINTS = "checkpoints"
    RANKS = "jobs of several processes"
    REWRITING = "rewriting jaxprs"
    PALLAS = "the inside of Pallas kernels"
    REFERENCES = "the line of a NaN behind a mutable reference"
    SUBCALLS = "running on another device"
    PROFILING = "timing and profiling"


_MESH_STATES: list[str | InReleases] = [
    "config.config_ext.unset",
    InReleases("config.abstract_mesh_context_manager", until="0.10.2"),
    InReleases("config.device_context", until="0.10.2"),
    InReleases("mesh_lib.abstract_mesh_context_manager", since="0.11.2"),
    InReleases("mesh_lib.device_context", since="0.11.2"),
]
NAMES: dict[Feature, list[str | InReleases]] = {
    Feature.ESSENTIAL: [
        "array_lib.ArrayImpl._committed",
        "config.trace_context",
        "core.DebugInfo",
        "core.Jaxpr",
        "core.JaxprEqn",
        "core.Literal",
        "core.Primitive",
        "core.Tracer._trace",
        "core.Var",
        "core.new_jaxpr_eqn",
        "core.trace_ctx.trace",
        "jax_jit.parse_arguments",
        "jitted._fun",
        "jitted._jit_info",
        "linear_util.WrappedFun",
        "pe.DynamicJaxprTrace",
        "pjit.jit_p",
        "prng.PRNGKeyArray._base_array",
        "sharding_impls.UnspecifiedValue",
        "source_info_util.Scope",
        "source_info_util.Traceback.get_traceback",
        "source_info_util.Transform",
        "source_info_util._source_info_context.context",
        "source_info_util.current",
        "source_info_util.register_exclusion",
        "traceback_util.register_exclusion",
        "tree_util.flatten_one_level_with_keys",
        InReleases("core.ClosedJaxpr", until="0.11.2"),
    ],
    Feature.TRACES: [
        "core.SetCurrentTraceContextManager.__init__",
        "core.SetCurrentTraceContextManager.trace",
        "pe.DynamicJaxprTrace.frame",
        "pe.JaxprStackFrame.constvar_to_val",
        "pe.JaxprStackFrame.debug_info",
        "pe.JaxprStackFrame.invars",
        "pe.JaxprStackFrame.tracing_eqns",
    ],
    Feature.GRAPHS: [
        "pe.JaxprStackFrame.to_jaxpr",
        "pe.TracingEqn.in_tracers",
    ],
    Feature.EAGER_OPERATIONS: [
        "core.EvalTrace.process_primitive",
        "pjit._pjit_call_impl_python",
        "shard_map.ShardMapTrace.process_primitive",
    ],
    Feature.GRADIENTS: [
        "ad.JVPTrace.process_custom_jvp_call",
        "ad.JVPTrace.process_custom_vjp_call",
        "ad.JVPTrace.process_primitive",
        "ad.JVPTrace.process_shard_map",
        "ad.LinearizeTrace.process_custom_jvp_call",
        "ad.LinearizeTrace.process_custom_vjp_call",
        "ad.LinearizeTrace.process_primitive",
        "ad.LinearizeTrace.process_shard_map",
        "ad.LinearizeTracer",
        "ad.backward_pass",
        "ad.backward_pass3",
        "source_info_util.NameStack",
        "source_info_util.SourceInfo.replace",
        InReleases("linear_util.transformation2", until="0.12.1"),
    ],
    Feature.DIFFERENTIATED_FUNCTIONS: [
        "ad.jvp",
        "ad.linearize",
        "linear_util.wrap_init",
    ],
    Feature.REPEATED_RULES: [
        "ad.fallback_linearize_rule",
    ],
    Feature.RULE_TRACES: [
        "linear_util.WrappedFun.call_wrapped",
        "linear_util.WrappedFun.transforms",
    ],
    Feature.RULE_TRANSCRIPTS: [
        "batching.BatchTrace.process_custom_jvp_call",
        "batching.BatchTrace.process_custom_vjp_call",
        "batching.BatchTrace.process_primitive",
        "batching.BatchTracer.batch_dim",
        "core.EvalTrace",
        "linear_util.wrap_init",
        "pe.DynamicJaxprTrace.process_custom_jvp_call",
        "pe.DynamicJaxprTrace.process_custom_vjp_call",
        "pe.DynamicJaxprTrace.process_primitive",
        "pe.DynamicJaxprTracer.get_const",
        "pe.JaxprTrace.process_custom_jvp_call",
        "pe.JaxprTrace.process_custom_vjp_call",
        "pe.JaxprTrace.process_primitive",
        "pe.JaxprTracer.pval",
    ],
    Feature.TRACE_CACHE: [
        "pjit._infer_params",
        "pjit._infer_params_cached.cache_keys",
        InReleases("config.trace_context_names", since="0.10.2"),
        InReleases("config.config_ext.Config", until="0.9.2"),
    ],
    Feature.COMPILE_CACHE: [
        "compiler.compile_or_get_cached",
        "pjit._resolve_and_lower",
        "pxla.MeshComputation.compile",
        "stages.Lowered._lowering",
        "stages.Traced.lower",
        InReleases("stages.Traced._meta_tys_flat", since="0.8.3"),
        InReleases("stages.Traced._params", since="0.8.3"),
    ],
    Feature.PERSISTENT_CACHE: [
        "compiler._cache_read",
    ],
    Feature.FAST_PATH: [
        "config.debug_infs._update_global_hook",
        "config.debug_infs._update_thread_local_hook",
        "config.debug_nans._update_global_hook",
        "config.debug_nans._update_thread_local_hook",
        "jitted._cache_size",
        "pjit._infer_params",
        InReleases("api._post_hook_state.get_global", since="0.8.3"),
        InReleases("jax_jit.global_state", until="0.7.2"),
        InReleases("jax_jit.thread_local_state", until="0.7.2"),
    ],
    Feature.DONATIONS: [
        "jitted._cache_size",
        "jitted._clear_cache",
        "pjit._cpp_pjit",
        "pjit._cpp_pjit_cache_explicit_attributes",
        "pjit._infer_params_cached.cache_keys",
        "pjit._need_to_rebuild_with_fdo",
    ],
    Feature.COMPILED_CALLS: [
        "pjit._infer_params_cached.cache_keys",
        "pxla.MeshComputation.compile_args",
        "pxla.MeshExecutable._all_args_info",
        "pxla.MeshExecutable._in_shardings",
        "pxla.MeshExecutable._kept_var_idx",
        "pxla.MeshExecutable._out_shardings",
        "pxla.MeshExecutable.unsafe_call",
        "stages.Compiled.__call__",
        "stages.Compiled._executable",
        "stages.Compiled._params",
    ],
    Feature.TRANSFERS: [
        "dispatch._batched_device_put_impl",
    ],
    Feature.CALLBACK_BINDINGS: [
        "callback.io_callback_p.bind",
        "callback.pure_callback_p.bind",
        "debugging._format_print_callback",
        "debugging.debug_callback_p.bind",
        InReleases("debugging.debug_print_p.bind", since="0.7.2"),
    ],
    Feature.CALLBACK_CALLS: [
        "callback.io_callback_impl",
        "callback.pure_callback_impl",
        "debugging.debug_callback_impl",
        "debugging.debug_callback_p.impl",
        "dispatch.runtime_tokens.current_tokens",
        "dispatch.runtime_tokens.output_runtime_tokens",
    ],
    Feature.EXCEPTIONS: [
        "traceback_util._is_under_reraiser",
    ],
    Feature.LEAKS: [
        "core.Tracer._line_info",
        "pe.DynamicJaxprTracer._debug_info",
    ],
    Feature.CHECKPOINTS: [
        "array_lib.ArrayImpl._arrays",
        "array_lib.ArrayImpl._npy_value",
        "config.config._value_holders",
        "config.enable_x64",
        "mesh_lib.get_concrete_mesh",
        "mesh_lib.thread_resources",
        "prng.PRNGKeyArray._impl",
        "pxla.batched_device_put",
        "pxla.get_default_device",
        "sharding_impls.NamedSharding._internal_device_list",
        "xla_client.ArrayCopySemantics",
        "xla_client.CompileOptions",
        "xla_client.DeviceAssignment",
        "xla_client.DeviceList",
        "xla_client.batched_copy_array_to_devices_with_sharding",
        *_MESH_STATES,
    ],
    Feature.RANKS: [
        "distributed.global_state.client",
        "distributed.global_state.coordinator_address",
        "distributed.global_state.num_processes",
        "distributed.global_state.process_id",
        "xla_bridge.backends_are_initialized",
    ],
    Feature.REWRITING: [
        "api_util.save_wrapped_fun_debug_info",
        "core.NamedAxisEffect",
        "pe.convert_constvars_jaxpr",
        "pe.make_jaxpr_effects",
        "source_info_util.current_name_stack",
        "source_info_util.new_source_info",
        "source_info_util.user_context",
    ],
    Feature.PALLAS: [
        "hlo_interpreter.pallas_call_hlo_interpret",
    ],
    Feature.REFERENCES: [
        "pxla._discharge_internal_refs",
        "pxla._discharge_refs",
    ],
    Feature.SUBCALLS: [
        "callback._callback_op_sharding",
        "core.physical_aval",
        "dispatch.prim_requires_devices_during_lowering",
        "prng.KeyTy._impl",
        "xla_client.make_cpu_client",
        *_MESH_STATES,
    ],
    Feature.PROFILING: [
        "callback._callback_op_sharding",
        "callback.pure_callback_impl",
        "config.compilation_cache_include_metadata_in_key",
        "config.persistent_cache_min_compile_time_secs",
        "core.InternalMutableArrayEffect",
        "effects.JaxprInputEffect",
        "pe.inline_jaxpr_into_trace",
        "profiler._profile_state.lock",
        "source_info_util.new_name_stack",
        "xla_profiler.ProfilerSession",
    ],
}
