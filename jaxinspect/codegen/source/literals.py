"""Values as code: numbers, arrays, and the parameters of primitives."""

import base64
import enum
import math
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from ...graph.tensors import tensor_of
from .ir import Constant, tuple_of
from .namespace import Namespace

MAX_LISTED, MAX_ENCODED_BYTES = 256, 64 * 1024


class NoText(Exception):
    """Raised when a value or an equation cannot be written in the form that was tried."""


def dtype_text(dtype: Any) -> str:
    if dtype == jax.dtypes.float0:
        return "jax.dtypes.float0"
    if not isinstance(dtype, np.dtype):
        raise NoText
    name = "bool_" if dtype.kind == "b" else dtype.name
    return f"jnp.{name}" if hasattr(jnp, name) else f"np.dtype({name!r})"


def number_text(value: Any) -> str:
    """The shortest text that gives a NumPy scalar back, in its own dtype."""
    if jnp.issubdtype(value.dtype, jnp.complexfloating):
        return f"complex({number_text(value.real)}, {number_text(value.imag)})"
    if not jnp.issubdtype(value.dtype, jnp.floating):
        return repr(value.item())
    exact = float(value)
    if not math.isfinite(exact):
        return "jnp.nan" if math.isnan(exact) else "-" * (exact < 0) + "jnp.inf"
    with np.errstate(over="ignore"):
        rounded = (float(f"{exact:.{digits}g}") for digits in range(1, 18))
        return repr(next((x for x in rounded if value.dtype.type(x) == value), exact))


def constant(value: Any, aval: Any, namespace: Namespace) -> Constant:
    """A literal or a captured array, as an operand."""
    try:
        if isinstance(value, jax.core.Tracer) or not isinstance(aval, jax.core.ShapedArray):
            raise NoText
        if aval.dtype == jax.dtypes.float0:
            code = f"np.zeros({aval.shape}, jax.dtypes.float0)"
            return Constant(code, code)
        if aval.shape == () and isinstance(aval.dtype, np.dtype):
            return _scalar(np.asarray(value).astype(aval.dtype)[()])
        name = namespace.define("CONSTANT", _array_text(value, aval.dtype, namespace))
    except NoText:
        name = namespace.keep("CONSTANT", value, f"A captured {tensor_of(aval)}")
        name = f"jnp.asarray({name})" if isinstance(value, np.ndarray) else name
    return Constant(name, name)


def _scalar(value: Any) -> Constant:
    bare = number_text(value)
    typed = f"{dtype_text(value.dtype)}({bare})"
    # JAX reads a Python integer as an int32 before it looks at the other operand.
    is_wide = jnp.issubdtype(value.dtype, jnp.integer) and not -(2**31) <= int(value) < 2**31
    return Constant(typed if is_wide else f"({bare})", typed)


def _array_text(value: Any, dtype: Any, namespace: Namespace) -> str:
    if jnp.issubdtype(dtype, jax.dtypes.prng_key):
        words, impl = jax.random.key_data(value), jax.random.key_impl(value)
        if not isinstance(impl, str):
            raise NoText
        return (
            f"jax.random.wrap_key_data({_array_text(words, words.dtype, namespace)}, impl={impl!r})"
        )
    kind = dtype_text(dtype)
    if math.prod(value.shape) * dtype.itemsize > MAX_ENCODED_BYTES:
        raise NoText
    array = np.asarray(value).astype(dtype)
    if array.size == 0:
        return f"jnp.zeros({array.shape}, {kind})"
    if array.tobytes() == array.flat[0].tobytes() * array.size:
        return f"jnp.full({array.shape}, {number_text(array.flat[0])}, {kind})"
    if array.size <= MAX_LISTED:
        return f"jnp.array({_listing(array)}, {kind})"
    namespace.imports.add("import base64")
    data = f"base64.b64decode({base64.b64encode(array.tobytes()).decode()!r})"
    return f"jnp.asarray(np.frombuffer({data}, {kind}).reshape({array.shape}))"


def _listing(array: Any) -> str:
    return f"[{', '.join(map(_listing, array))}]" if array.ndim else number_text(array)


def parameter_text(value: Any, namespace: Namespace) -> str:
    """Code for a static value. Raises `NoText` if there is none."""

    def each(items: Any) -> list[str]:
        return [parameter_text(item, namespace) for item in items]

    def class_text() -> str:
        if name := namespace.imported(type(value)):
            return name
        raise NoText

    if isinstance(value, enum.Enum):
        return f"{class_text()}.{value.name}"
    if value is None or type(value) in (bool, int, str, bytes):
        return repr(value)
    if isinstance(value, float | complex | np.number | np.bool_):
        return number_text(np.asarray(value)[()])
    if isinstance(value, np.dtype):
        return f"np.dtype({dtype_text(value)})"
    if type(value) is tuple:
        return tuple_of(each(value))
    if type(value) is list:
        return f"[{', '.join(each(value))}]"
    if type(value) is frozenset:
        return f"frozenset([{', '.join(sorted(each(value)))}])"
    if isinstance(value, jax.sharding.PartitionSpec) and not (value.unreduced or value.reduced):
        return f"jax.P({', '.join(each(value))})"
    if name := namespace.imported(value):
        return name
    if isinstance(value, tuple) and hasattr(value, "_fields"):
        fields = [f"{name}={text}" for name, text in zip(value._fields, each(value), strict=True)]
        return f"{class_text()}({', '.join(fields)})"
    raise NoText
