"""The functions of JAX's that jaxinspect recognises by name, on the stack or in a traceback.

Renaming one of these in JAX raises no error: a trace just gets the wrong kind, or a finding the
wrong line. So each is declared with its module and the local variables that are read from its
frame, and `jaxinspect doctor` looks for them in the installed JAX.
"""

from typing import NamedTuple


class JaxFunction(NamedTuple):
    module: str
    """Under `jax._src`."""
    name: str
    variables: tuple[str, ...]
    since: str | None
    until: str | None
    """As in `names.InReleases`."""


RECOGNISED: list[JaxFunction] = []


def _function(
    module: str, name: str, *variables: str, since: str | None = None, until: str | None = None
) -> str:
    RECOGNISED.append(JaxFunction(module, name, variables, since, until))
    return name


_AD, _PE = "interpreters.ad", "interpreters.partial_eval"
_LOOPS, _CONDITIONALS = "lax.control_flow.loops", "lax.control_flow.conditionals"

# Functions that open a trace.

STAGERS = {
    _function(_PE, "trace_to_jaxpr", "fun", since="0.8.3", until="0.10.2"),
    _function(_PE, "trace_to_jaxpr_nocache", "fun", since="0.11.2"),
    _function(_PE, "trace_to_jaxpr_dynamic", "fun"),
}
"""These build a jaxpr of their own."""
STARTS_STAGING = STAGERS | {_function(_PE, "trace_to_jaxpr_dynamic2", until="0.7.2")}
LINEARIZE = _function(_AD, "linearize")
_function(_AD, "linearize", "out_primals", since="0.10.2")
DIRECT_LINEARIZE = _function(_AD, "direct_linearize", "ans", until="0.9.2")
BATCH = _function("interpreters.batching", "_batch_inner", "trace", "axis_data", "outs")
RUN_SHARD_MAP = _function("shard_map", "_run_shmap", "f", "in_tracers")
INTERPRETERS = {
    LINEARIZE,
    DIRECT_LINEARIZE,
    BATCH,
    RUN_SHARD_MAP,
    _function(_AD, "jvp"),
    _function(_AD, "jvp_subtrace", "ans", until="0.10.2"),
}
"""These pass each operation on to the enclosing trace."""
RESULT_VARIABLES = ("ans", "out_primals", "aux", "auxs", "outs", "out_tracers")
"""Where one of the `INTERPRETERS` may hold what the traced function returned."""

# The transformations that a user calls.

API_FILE = "api.py"
VALUE_AND_GRAD = _function("api", "value_and_grad_f", "fun", "args", "kwargs", "argnums")
GRAD = {_function("api", "grad_f"), _function("api", "grad_f_aux")}
JACOBIAN = _function("api", "jacfun", "fun", "args", "argnums")
VMAP = _function("api", "vmap_f", "fun", "args", "kwargs")
VJP = _function("api", "vjp", "fun", "primals")
KINDS_IN_API = {
    VALUE_AND_GRAD: "grad",
    VJP: "vjp",
    _function("api", "_vjp", "fun", "primals", until="0.9.2"): "vjp",
    _function("api", "linearize", "fun", "primals"): "linearize",
    _function("api", "jvp", "fun", "primals"): "jvp",
    _function("api", "_jvp", "fun", "primals"): "jvp",
    VMAP: "vmap",
}
KINDS_OF_JIT = {
    _function("api", "eval_shape"): "eval_shape",
    _function("pjit", "jit_eval_shape"): "eval_shape",
    _function("api", "make_jaxpr_f"): "make_jaxpr",
}
"""These trace through jit's cache, and run nothing."""
KINDS_BY_CALLER = {
    _function(_LOOPS, "scan"): "scan",
    _function(_LOOPS, "while_loop"): "while",
    _function(_CONDITIONALS, "cond"): "cond",
    _function(_CONDITIONALS, "_cond", until="0.7.2"): "cond",
    _function(_CONDITIONALS, "switch"): "cond",
    _function("ad_checkpoint", "fun_remat"): "remat",
}
KINDS_INSIDE_BIND = {
    _function("shard_map", "_shard_map_staging"): "shard_map",
    _function(_PE, "process_custom_jvp_call"): "custom_jvp",
    _function(_PE, "process_custom_vjp_call"): "custom_vjp",
}
"""These trace a function from inside `bind`, where everything else only rewrites jaxprs."""
SHARD_MAP_FILE = "shard_map.py"
SHARD_MAP = _function("shard_map", "wrapped", "f", "args")
PMAP_FILE = "pmap.py"
PMAP = _function("pmap", "wrapped", "args", "kwargs", "infer_params", "jitted_f", since="0.8.3")
_function("pmap", "wrapped", "p", since="0.8.3", until="0.8.3")
_function("pmap", "infer_params", "static_broadcasted_tuple", "f", since="0.8.3", until="0.8.3")
_function("pmap", "infer_params", "static_broadcasted_tuple", "wrapped_fun", since="0.9.2")
CUSTOM_DERIVATIVES_FILE = "custom_derivatives.py"
BACKWARD_RULE = _function("custom_derivatives", "_flatten_bwd")
KINDS_OF_RULES = {
    _function("custom_derivatives", "_flatten_jvp"): "custom_jvp",
    _function("custom_derivatives", "_flatten_fwd"): "custom_vjp",
    BACKWARD_RULE: "custom_vjp",
}
TREE_MAP = _function("tree_util", "tree_map")
MAPS_OVER_LEAVES = {
    TREE_MAP,
    _function("tree_util", "tree_map_with_path"),
}
REDUCES_LEAVES = {
    _function("tree_util", "tree_reduce"),
    _function("tree_util", "tree_reduce_associative"),
}
OPERATOR_METHODS = {
    _function("numpy.array_methods", "op"),
    _function("numpy.array_methods", "meth"),
}
OPERATOR_PREFIX = _function("numpy.array_methods", "_operator_eq", since="0.9.2").removesuffix(
    "_eq"
)
"""These forward an array's operators and methods to `jnp`."""
NUMERICAL_PACKAGES = ("numpy", "ops", "nn", "lax", "scipy", "random", "image", "stats")

# Dispatch.

BIND = _function("core", "bind")
CACHE_MISS = _function("pjit", "cache_miss", "fun", "jit_info", "args", "kwargs")
INFER_PARAMS = _function("pjit", "_infer_params", "fun", "ji", "args", "kwargs")
AHEAD_OF_TIME = {_function("pjit", "jit_trace"), _function("pjit", "jit_lower")}
JIT_IMPL = _function(
    "pjit",
    "_pjit_call_impl",
    *("jaxpr", "name", "donated_invars", "in_shardings", "out_shardings", "compiler_options_kvs"),
)
COMPILED_CALL = _function("stages", "Compiled.__call__", "self")
CACHE_WRAPPER = _function("util", "wrapper")
FILTERS_TRACEBACK = _function("traceback_util", "reraise_with_filtered_traceback")
THIN_WRAPPERS = {
    FILTERS_TRACEBACK,
    _function("api", "grad_f"),
    _function("pjit", "_python_pjit_helper", until="0.8.3"),
    CACHE_MISS,
}
"""A call that passes through only these comes straight from its caller."""
WRAPPED_VARIABLES = ("fun", "f", "body_fun", "body_fun_ref", "func", "fn")
"""What the wrappers of JAX and of libraries call the function that they close over."""
PLUMBING = (
    "wrap",
    "inner",
    "decorat",
    "reraise",
    CACHE_MISS,
    BIND,
    "process_",
    "current",
    "method",
)
"""Parts of names that mean nothing to a user."""

# What the timeline tells apart, by qualified name.

COMPILERS = {
    _function("pjit", "_resolve_and_lower"),
    _function("stages", "Traced.lower"),
    _function("interpreters.pxla", "lower_sharding_computation"),
    _function("interpreters.pxla", "MeshComputation.compile"),
    _function("compiler", "compile_or_get_cached"),
}
BLOCKERS = {_function("api", "block_until_ready"), _function("api", "effects_barrier")}
READERS = {
    _function("array", "ArrayImpl._value"),
    _function("array", "ArrayImpl.__float__"),
    _function("api", "device_get"),
    _function("numpy.array_methods", "_item"),
}
SENDERS = {
    _function("api", "device_put"),
    _function("array", "make_array_from_callback"),
    _function("array", "make_array_from_process_local_data"),
    _function("dispatch", "_batched_device_put_impl"),
    _function("interpreters.pxla", "shard_args"),
}
MAKE_ARRAY = _function("numpy.array_constructors", "array")
HOST_FILES = (
    "tree.py",
    "tree_util.py",
    "config.py",
    "distributed.py",
    "profiler.py",
    "traceback_util.py",
    "xla_bridge.py",
    "xla_client.py",
)
"""Their functions send nothing to a device."""
HOST_QUERIES = ("typeof", "get_aval", "get_opaque_trace_state", "__instancecheck__")
"""Nor do these, which a library such as Flax NNX calls for each leaf at each step."""

# Work on jaxprs that JAX already has.

REWRITERS = (
    _function("core", "eval_jaxpr"),
    _function(_AD, "backward_pass"),
    _function("interpreters.mlir", "jaxpr_subcomp"),
    _function("interpreters.mlir", "lower_jaxpr_to_module").removesuffix("_to_module"),
    _function("pjit", "_resolve_and_lower"),
)
"""Prefixes."""
PROCESS_PRIMITIVE = _function("core", "process_primitive").removesuffix("primitive")
"""The prefix of a trace's methods."""
TANGENT_BUILDERS = {_function("pjit", "tangent_fun"), _function(_AD, "linearized")}
"""These write the linear program of a gradient."""

# Callbacks.

CALLBACK_FILES = ("callback.py", "debugging.py")
CALLBACK_BINDERS = {
    _function("callback", "pure_callback"),
    _function("callback", "io_callback"),
    _function("debugging", "debug_callback"),
    _function("debugging", "debug_print"),
    _function("debugging", "_debug_callback", since="0.10.2"),
    _function("debugging", "_debug_print", since="0.10.2"),
}
CALLBACK_IMPLS = {
    _function("callback", "pure_callback_impl"),
    _function("callback", "io_callback_impl"),
    _function("debugging", "debug_callback_impl"),
}
