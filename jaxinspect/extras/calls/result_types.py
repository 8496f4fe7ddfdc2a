"""What a callback is declared to return, and whether it did."""

import inspect
import typing
from collections.abc import Callable
from typing import Any

import jax
import numpy as np

from ...pysource.peeking import children_of
from ...pysource.sites import at_user

_EXAMPLES = "float, jax.ShapeDtypeStruct((3,), 'float32'), or a pytree of those"
_PYTHON_KINDS = {bool: "b", int: "iu", float: "fV", complex: "c"}  # bfloat16 is of kind V.
_NARROWED = {"float64": "float32", "int64": "int32", "uint64": "uint32", "complex128": "complex64"}


class MismatchError(Exception):
    """A result has the wrong type. Each enclosing container prepends its step to `path`."""

    path = ""


def declared_type(function: Callable[..., Any], name: str, given: Any) -> Any:
    """Return a pytree of `ShapeDtypeStruct`, from `given` or else from the return annotation."""
    start = f"pure_callback({name})"
    declared = _annotation(function, start) if given is None else given
    if declared is None or declared is inspect.Signature.empty:
        raise TypeError(
            f"{at_user()}{start} has no result type. Pass result_type=..., or give {name} a return "
            f"annotation: {_EXAMPLES}."
        )

    def resolve(path: Any, part: Any, before: str = "result") -> Any:
        where = before + jax.tree_util.keystr(path)
        if (expanded := _expand(part)) is not None:
            return jax.tree.map_with_path(lambda steps, x: resolve(steps, x, where), expanded)
        if (struct := _struct_of(part)) is None:
            raise TypeError(
                f"{at_user()}{start} cannot use {part!r:.80} as the type of `{where}`: it gives no "
                f"shape and dtype. Use {_EXAMPLES}."
            )
        return struct

    return jax.tree.map_with_path(resolve, declared)


def _annotation(function: Callable[..., Any], start: str) -> Any:
    try:
        annotation = inspect.signature(function).return_annotation
    except (TypeError, ValueError):
        return None
    if not isinstance(annotation, str):
        return annotation
    # Only this one is evaluated: those of the arguments may name what is not imported.
    inner = inspect.unwrap(getattr(function, "func", function))
    scope = getattr(inner, "__globals__", None) or getattr(inner.__call__, "__globals__", {})
    try:
        return eval(annotation, scope)
    except Exception as error:
        raise TypeError(
            f"{at_user()}{start} cannot evaluate the return annotation {annotation!r}: {error}. "
            "Pass result_type=... instead."
        ) from error


def _expand(part: Any) -> Any:
    """Turn `tuple[float, int]` or a `NamedTuple` class into the pytree that it describes."""
    if typing.get_origin(part) is tuple:
        return typing.get_args(part)
    if isinstance(part, type) and issubclass(part, tuple) and hasattr(part, "_fields"):
        hints = typing.get_type_hints(part)
        return part(**hints) if hints else None
    return None


def _struct_of(part: Any) -> Any:
    if isinstance(part, type | np.dtype):
        is_scalar = part in (*_PYTHON_KINDS,) or isinstance(getattr(part, "dtype", part), np.dtype)
        if not (is_scalar or part in np.sctypeDict.values()):
            return None
        shape, dtype = (), np.dtype(part)
    elif hasattr(part, "shape") and hasattr(part, "dtype"):
        shape, dtype = part.shape, part.dtype
    else:
        return None
    is_numeric = dtype == np.bool_ or jax.dtypes.issubdtype(dtype, np.number)
    return jax.ShapeDtypeStruct(shape, dtype) if is_numeric else None


def canonical(types: Any) -> Any:
    """Canonicalise the dtypes: without `jax_enable_x64`, `float` is float32."""
    narrow = jax.dtypes.canonicalize_dtype
    return jax.tree.map(lambda x: jax.ShapeDtypeStruct(x.shape, narrow(x.dtype)), types)


def conform(expected: Any, got: Any, is_wide: bool, step: str = "") -> list[Any]:
    """Return the leaves of `got` as arrays of the expected types. `is_wide` means x64 is on."""
    try:
        if isinstance(expected, jax.ShapeDtypeStruct):
            return [_conform_leaf(expected, got, is_wide)]
        wanted, found = dict(_children(expected) or ()), _children(got)
        is_sequence = isinstance(expected, tuple | list) and isinstance(got, tuple | list)
        if found is None or not (is_sequence or isinstance(got, type(expected))):
            raise MismatchError(f"expected {describe(expected)}, got {describe(got)}")
        if len(found) != len(wanted) or not (is_sequence or wanted.keys() == dict(found).keys()):
            raise MismatchError(f"expected {describe(expected)}, got {describe(got)}")
        parts = list(got) if is_sequence else map(dict(found).get, wanted)
        pairs = zip(wanted.items(), parts, strict=True)
        return [x for (key, inner), part in pairs for x in conform(inner, part, is_wide, key)]
    except MismatchError as error:
        error.path = step + error.path
        raise


def _children(value: Any) -> list[tuple[str, Any]] | None:
    node = children_of(value)
    return None if node is None else node[0]


def _conform_leaf(expected: Any, got: Any, is_wide: bool) -> Any:
    if type(got) in _PYTHON_KINDS:  # It has a kind but no width, as anywhere in JAX.
        if expected.shape == () and expected.dtype.kind in _PYTHON_KINDS[type(got)]:
            return np.asarray(got, expected.dtype)
    elif hasattr(got, "shape") and hasattr(got, "dtype") and got.shape == expected.shape:
        if got.dtype == expected.dtype:
            return got
        # NumPy computes in 64 bits, which JAX narrows unless it is told not to.
        if not is_wide and _NARROWED.get(str(got.dtype)) == expected.dtype.name:
            narrowed = got.astype(expected.dtype)
            if expected.dtype.kind in "iu" and (narrowed != got).any():
                number = np.asarray(got)[np.asarray(narrowed != got)].flat[0]
                raise MismatchError(
                    f"{number} does not fit in {expected.dtype} without jax_enable_x64"
                )
            return narrowed
    raise MismatchError(f"expected {describe(expected)}, got {describe(got)}")


def describe(value: Any) -> str:
    if hasattr(value, "shape") and hasattr(value, "dtype"):
        return f"{value.dtype}[{','.join(map(str, value.shape))}]"
    kind = type(value).__name__
    if isinstance(value, tuple | list):
        return f"a {kind} of length {len(value)}"
    if isinstance(value, dict):
        return f"a {kind} with the keys {', '.join(sorted(map(repr, value)))}"
    return "None" if value is None else f"the {kind} {value!r:.60}"
