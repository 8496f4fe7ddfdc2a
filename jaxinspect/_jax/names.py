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
    "array": "array",
    "batching": "interpreters.batching",
    "callback": "callback",
    "compiler": "compiler",
    "config": "config",
    "core": "core",
    "debugging": "debugging",
    "dispatch": "dispatch",
    "dtypes": "dtypes",
    "effects": "effects",
    "jax_jit": "lib:jax_jit",
    "linear_util": "linear_util",
    "mesh_lib": "mesh",
    "mlir": "interpreters.mlir",
    "pe": "interpreters.partial_eval",
    "pjit": "pjit",
    "prng": "random.prng or prng",
    "pxla": "interpreters.pxla",
    "shard_map": "shard_map",
    "source_info_util": "source_info_util",
    "stages": "stages",
    "traceback_util": "traceback_util",
    "tree_util": "tree_util",
    "xla_client": "lib:xla_client",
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

    TRACES = "traces"
    GRAPHS = "graphs"
    EAGER_OPERATIONS = "operations outside jit"
    GRADIENTS = "gradients"
    DIFFERENTIATED_FUNCTIONS = "inputs without a gradient"
    RULE_TRACES = "custom derivative rules"
    RULE_TRANSCRIPTS = "wrong derivative rules"
    TRACE_CACHE = "the trace cache"
    COMPILE_CACHE = "the compile cache"
    FAST_PATH = "fast-path hits"
    DONATIONS = "donated arguments"
    COMPILED_CALLS = "calls of compiled executables"
    TRANSFERS = "transfers to devices"
    CALLBACK_BINDINGS = "callback bindings"
    CALLBACK_CALLS = "callback calls"
    EXCEPTIONS = "exceptions"


NAMES: dict[Feature, list[str | InReleases]] = {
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
        "ad.JVPTracer",
        "ad.LinearizeTrace.process_custom_jvp_call",
        "ad.LinearizeTrace.process_custom_vjp_call",
        "ad.LinearizeTrace.process_primitive",
        "ad.LinearizeTrace.process_shard_map",
        "ad.LinearizeTracer",
        "ad.backward_pass",
        "ad.backward_pass3",
        "source_info_util.NameStack",
        "source_info_util.SourceInfo",
        "source_info_util._source_info_context.context",
    ],
    Feature.DIFFERENTIATED_FUNCTIONS: [
        "ad.jvp",
        "ad.linearize",
        "linear_util.wrap_init",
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
        InReleases("config.config_ext.Config", until="0.10.1"),
    ],
    Feature.COMPILE_CACHE: [
        "compiler.compile_or_get_cached",
        "pjit._resolve_and_lower",
        "pxla.MeshComputation.compile",
        "stages.Lowered._lowering",
        "stages.Traced.lower",
        InReleases("stages.Traced._meta_tys_flat", since="0.10.2"),
        InReleases("stages.Traced._params", since="0.10.2"),
    ],
    Feature.FAST_PATH: [
        "config.debug_infs._update_global_hook",
        "config.debug_infs._update_thread_local_hook",
        "config.debug_nans._update_global_hook",
        "config.debug_nans._update_thread_local_hook",
        "jitted._cache_size",
        "pjit._infer_params",
        InReleases("api._post_hook_state.get_global", since="0.10.2"),
        InReleases("jax_jit.global_state", until="0.7.1"),
        InReleases("jax_jit.thread_local_state", until="0.7.1"),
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
        "pxla.MeshExecutable._all_args_info",
        "pxla.MeshExecutable.unsafe_call",
        "stages.Compiled.__call__",
        "stages.Compiled._executable",
    ],
    Feature.TRANSFERS: [
        "dispatch._batched_device_put_impl",
    ],
    Feature.CALLBACK_BINDINGS: [
        "callback.io_callback_p.bind",
        "callback.pure_callback_p.bind",
        "debugging.debug_callback_p.bind",
        InReleases("debugging.debug_print_p.bind", since="0.10.2"),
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
}
