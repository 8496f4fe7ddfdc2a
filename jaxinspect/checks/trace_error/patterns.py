"""The errors that JAX raises while tracing, each with a plain title and a remedy."""

import re
from dataclasses import dataclass

from ...pysource.frames import Owner, installed_module
from ..exceptions import Failure

_STATIC = "If it is the same from call to call, name its argument in `static_argnames`."
_NOT_JAXS = "JAX did not raise this error. Correct {}, as the error's own text says."


@dataclass(frozen=True)
class ErrorPattern:
    cause: str
    regex: str
    """Searched for in the exception's type and message."""
    title: str
    remedy: str
    need: str = ""
    """Why a concrete value was needed. Empty where JAX's own message says what is wrong."""
    is_jaxs_alone: bool = True
    """True if only errors raised by JAX are matched, and not Python's or a library's."""
    primitive: str = ""
    """The primitive at fault, where JAX rejects an equation only after its line has run."""


_PATTERNS = (
    ErrorPattern(
        "numpy-assignment",
        r"(?s)setting an array element.*(Tracer|Concretization)\w*Error",
        "A traced value is stored in a NumPy array",
        "Make the array with `jnp`, and write `x = x.at[index].set(value)`.",
        is_jaxs_alone=False,
    ),
    ErrorPattern(
        "bool-conversion",
        r"TracerBoolConversionError",
        "Python branches on a traced value",
        "Use `jnp.where` or `lax.cond` for `if`, `lax.while_loop` for `while`, and `&`, `|` and "
        f"`~` for `and`, `or` and `not`. {_STATIC}",
        "A Python condition, as in `if`, `while` or `and`, needs a concrete bool to branch on",
    ),
    ErrorPattern(
        "boolean-mask",
        r"NonConcreteBooleanIndexError",
        "A traced boolean mask is used as an index",
        "Keep the shape, and mask the values: `jnp.where(mask, x, 0)`, or `x.sum(where=mask)`.",
        "Indexing with a boolean mask gives a shape that depends on the data, so the mask must be "
        "concrete",
    ),
    ErrorPattern(
        "array-conversion",
        r"TracerArrayConversionError",
        "A traced value is handed to NumPy",
        "Use the `jax.numpy` function, and index `jnp.asarray(table)`. For code that has no JAX "
        "version, use `jax.pure_callback`.",
        "NumPy needs a concrete array, whether to convert, to compute with or to index by",
    ),
    ErrorPattern(
        "integer-conversion",
        r"TracerIntegerConversionError",
        "A traced value is used as a Python integer",
        f"Loop with `lax.fori_loop`, and index a `jnp` array or use `lax.switch`. {_STATIC}",
        "A Python int, such as a loop's `range`, a size or a list index, must be concrete",
    ),
    ErrorPattern(
        "traced-slice",
        r"[Ss]lice (indices|entries) must (have|be) static",
        "A slice has traced bounds",
        f"Use `lax.dynamic_slice` with a fixed size, or a mask. {_STATIC}",
        "The bounds of a slice decide its shape, so each index must be static, not dynamic",
    ),
    ErrorPattern(
        "traced-shape",
        r"Shapes must be 1D sequences of concrete",
        "A shape depends on a traced value",
        f"Compute shapes from `x.shape` with Python or NumPy, not `jnp`. {_STATIC}",
        "A shape or size must be static and concrete",
    ),
    ErrorPattern(
        "scalar-conversion",
        r"(?s)ConcretizationTypeError.*(`(float|int|complex)` function|item\(\)|tolist\(\))",
        "A traced value is converted to a Python number",
        "Keep it an array, with `.astype`, and convert the result outside the function. To see "
        f"it, use `jax.debug.print`. {_STATIC}",
        "Converting to a Python scalar, as `float()`, `int()` and `.item()` do, needs a concrete "
        "value",
    ),
    ErrorPattern(
        "concretization",
        r"ConcretizationTypeError",
        "A traced value is used where a concrete one is needed",
        f"Give a fixed `size=`, length or axis, or compute it outside the function. {_STATIC}",
        "A size, shape or axis must be static and concrete, and cannot depend on the data",
    ),
    ErrorPattern(
        "traced-static",
        r"(?s)[Hh]ashable.*Tracer",
        "A traced value is used as a static one",
        f"Pass it as an ordinary argument, and never use it as a key. {_STATIC}",
        "A static argument, a size or a key must be a concrete, hashable value",
        is_jaxs_alone=False,
    ),
    ErrorPattern(
        "formatted-tracer",
        r"Tracer.__format__",
        "A traced value is formatted as text",
        "Use `jax.debug.print`, or return the value and print it outside the function.",
        "To print or format a number, Python needs a concrete value",
        is_jaxs_alone=False,
    ),
    ErrorPattern(
        "concrete-method",
        r"(not available|method was called) on traced array|Tracer has no attribute block_until",
        "A traced value is asked for what only a real array has",
        "Ask the result for it, outside the function. `jax.typeof` gives a traced value's type.",
    ),
    ErrorPattern(
        "nnx-trace-level",
        r"^TraceContextError|different trace level",
        "An NNX object is changed from within another trace",
        "Pass the object as an argument, not by closure, and use `nnx.jit` or `nnx.grad`.",
        is_jaxs_alone=False,
    ),
    ErrorPattern(
        "varying-carry",
        r"(?s)carry input and carry output.*(manual axis types|varying manual axes)",
        "A loop's carry starts equal on all devices, and then varies",
        "Mark the initial carry as varying along that mesh axis, as the error's own text shows.",
    ),
    ErrorPattern(
        "carry-type",
        r"carry input and carry output|body_fun output and input",
        "A loop's carry changes type",
        "Give the initial carry the structure, shapes and dtypes that the body returns, or cast "
        "the body's result.",
    ),
    ErrorPattern(
        "branch-types",
        r"branch.* must have|_fun output.* must have",
        "The branches return different types",
        "Make every branch return the same pytree structure, shapes and dtypes.",
    ),
    ErrorPattern(
        "unmapped-result",
        r"out_axes.* None but output was batched|mapped output .*but out_axes is None",
        "A result that differs along the mapped axis has `out_axes=None`",
        "Give it an axis in `out_axes`, or first reduce it with `lax.pmean` over an `axis_name`.",
    ),
    ErrorPattern(
        "mapped-axes",
        r"vmap (got|was|in_axes|out_axes|must)|different leading axis",
        "The mapped axes do not fit the arguments",
        "Give the mapped axes one size. For `vmap`, put None in `in_axes` for each argument that "
        "is shared, and for `scan` close over it.",
    ),
    ErrorPattern(
        "unhashable",
        r"[Nn]on-hashable static|unhashable type",
        "A value that must be hashable is not",
        "Pass a tuple or a frozen dataclass as a static argument. Pass arrays as ordinary ones, "
        "and never use them as keys.",
        is_jaxs_alone=False,
    ),
    ErrorPattern(
        "not-an-array",
        r"as an abstract array|not a valid JAX type",
        "A value is not an array",
        "Pass and return only arrays and pytrees of them. Name any other argument in "
        "`static_argnames`, or register its class as a pytree.",
    ),
    ErrorPattern(
        "non-scalar-gradient",
        r"Gradient only defined for scalar",
        "The gradient is of a result that is not a scalar",
        "Reduce it with `.sum()` or `.mean()`, pass `has_aux=True` for extra results, or use "
        "`jax.jacobian`.",
    ),
    ErrorPattern(
        "non-real-result",
        r"requires real-valued outputs",
        "The gradient is of a result that is not a real float",
        "Return a real loss, such as `jnp.abs(z) ** 2` of a complex number, or a smooth score in "
        "place of a count.",
    ),
    ErrorPattern(
        "non-float-gradient",
        r"requires real- or complex-valued|requires real-valued",
        "The gradient involves a value that is not a float",
        "Make it a float, or keep integer leaves out of the differentiated argument.",
    ),
    ErrorPattern(
        "backward-rule",
        r"Custom VJP (bwd )?rule .*must produce",
        "A backward rule's results do not fit the function's arguments",
        "Return a tuple with a cotangent for each argument, of that argument's shape and dtype. "
        "Sum over any axis along which the argument was broadcast.",
    ),
    ErrorPattern(
        "forward-through-vjp",
        r"forward-mode autodiff \(jvp\) to a custom_vjp",
        "A `custom_vjp` function is differentiated in forward mode",
        "Use `jax.jacrev`, for a Hessian twice, or write the rule with `jax.custom_jvp`.",
    ),
    ErrorPattern(
        "reverse-while",
        r"Reverse-mode differentiation does not work",
        "A loop of unknown length is differentiated",
        "Use `lax.scan` or a `fori_loop` with static bounds, or differentiate in forward mode, "
        "with `jax.jacfwd`.",
        primitive="while",
    ),
    ErrorPattern(
        "unbound-axis",
        r"[Uu]nbound axis name",
        "An axis name is not bound",
        "Give the same `axis_name` to the enclosing `vmap` or `shard_map`.",
    ),
    ErrorPattern(
        "non-scalar-condition",
        r"Pred must be a scalar|cond_fun must return a boolean scalar|Branch index must be",
        "A condition is not a scalar",
        "Reduce it with `.any()` or `.all()`, or choose element by element with `jnp.where`.",
    ),
    ErrorPattern(
        "in-place",
        r"JAX arrays are immutable",
        "An array is changed in place",
        "JAX arrays are immutable: write `x = x.at[index].set(value)`.",
    ),
    ErrorPattern(
        "compiled-types",
        r"Argument types differ from the types for which|Function compiled with input pytree",
        "A compiled function gets other arguments than it was compiled for",
        "Pad or cast them to those types, or call the jitted function, which compiles for each.",
    ),
    ErrorPattern(
        "not-one-key",
        r"accepts a single key|invalid PRNG key data|unexpected PRNG key type",
        "A random function does not get one key",
        "Pass a key from `jax.random.key` first. For an array of keys, use `jax.vmap`.",
    ),
    ErrorPattern(
        "pytree-structure",
        r"(?i)pytree|tree structure|key mismatch|arity mismatch|node type|Expected (dict|list)",
        "Two pytrees differ in structure",
        "Give both the same containers, with the same keys and lengths.",
    ),
    ErrorPattern(
        "no-mesh",
        r"requires a non-empty mesh",
        "A `PartitionSpec` is used with no mesh",
        "Call it within `with jax.set_mesh(mesh):`, or pass `NamedSharding(mesh, spec)`.",
    ),
    ErrorPattern(
        "not-replicated",
        r"out_specs which require replication",
        "A result of `shard_map` differs between devices, and `out_specs` says that it does not",
        "Combine the parts with `lax.psum` or `lax.pmean`, or name the mesh axis in `out_specs`. "
        "`check_vma=False` would only hide the difference.",
    ),
    ErrorPattern(
        "indivisible",
        r"(?is)IndivisibleError|shard.*(evenly divi|should be divisible by)",
        "A dimension does not divide among the devices",
        "Pad it to a multiple of the mesh axis, or drop a short last batch.",
    ),
    ErrorPattern(
        "spec-rank",
        r"only valid for values of rank at least",
        "A `PartitionSpec` has more dimensions than its array",
        "Give each leaf a spec of its own rank, and a scalar `P()`.",
    ),
    ErrorPattern(
        "other-placement",
        r"Received incompatible devices|does not match the sharding on the respective arg",
        "An argument is not where the call needs it",
        "Move it with `jax.device_put`, so that all are on one mesh and agree with `in_shardings`.",
    ),
    ErrorPattern(
        "too-few-devices",
        r"Number of devices \d+ must be|Unknown backend|requires \d+ logical devices",
        "The devices that this asks for are not there",
        "See what `jax.devices()` lists. For a mesh of CPUs, first set `jax_num_cpu_devices`.",
    ),
    ErrorPattern(
        "sharding",
        r"ShardingTypeError|\b([Ss]hard(ed|ings?|_map)|(Named|GSPMD)Sharding|[Mm]esh|devices)\b",
        "The shardings do not fit",
        "Say how the result is to be sharded, with `out_sharding=`, or first move the operands to "
        "shardings that fit, with `jax.device_put`. A sharded axis must divide evenly.",
    ),
    ErrorPattern(
        "shape",
        r"(?i)shape|\bdimension|broadcast|\bsizes?\b|\baxis\b|\brank\b|many indices",
        "The shapes do not match",
        "Correct the size where the array is made, or transpose, reshape or add an axis here.",
    ),
    ErrorPattern(
        "dtype",
        r"(?i)(?<!PRNGKey )dtype|integer or boolean type|promotion",
        "The dtypes do not match",
        "Cast with `.astype`, here or where the array is made.",
    ),
)


def pattern_of(failure: Failure, is_traced: bool) -> ErrorPattern:
    """Return the first matching pattern. The user's own messages are never matched."""
    name, cause = type(failure.error).__name__, failure.error.__cause__
    text = f"{name}: {failure.error}" + (f"\n{type(cause).__name__}" if cause else "")
    for pattern in () if failure.is_raise_statement else _PATTERNS:
        may_apply = failure.raiser is Owner.JAX or not pattern.is_jaxs_alone
        if may_apply and re.search(pattern.regex, text):
            return pattern
    if failure.raiser is Owner.JAX and not failure.is_raise_statement:
        remedy = "Correct what this line passes to JAX, as the error's own text says."
        if is_traced:
            remedy += " While JAX traces, arrays have shapes and dtypes, but no values."
        return ErrorPattern("other", "", f"JAX raised {name}", remedy)
    if failure.raiser is Owner.USER:
        return ErrorPattern(
            "user-exception", "", f"Your code raised {name}", _NOT_JAXS.format("this line")
        )
    files = (site.code.co_filename for site in failure.library_sites)
    package = next(filter(None, map(installed_module, files)), "Python").partition(".")[0]
    return ErrorPattern(
        "library-exception",
        "",
        f"`{package}` raised {name}",
        _NOT_JAXS.format("what this line passes to it"),
    )
