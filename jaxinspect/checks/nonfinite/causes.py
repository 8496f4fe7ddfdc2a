"""Why each operation gives a NaN or an infinity, and what to do about it."""

from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np


class NonfiniteCause(NamedTuple):
    reason: str
    remedy: str
    is_overflow: bool = False


_GUARD = "or mask those inputs before the operation, with jnp.where(ok, x, 1.0)"
_POSITIVE = (
    "Keep the value positive: store its logarithm or pass it through softplus, or clip it from "
    "below. If it drifted there in training, lower the learning rate."
)
_OVERFLOW = (
    "Scale the inputs down, or compute in a wider dtype. If they grow from step to step, the "
    "iteration diverges: lower the step size, or clip the gradient."
)
_CLIP = "Clip the input to just inside its range: rounding can carry it past the edge."
_SINGULAR = NonfiniteCause(
    "needs a matrix that is not singular",
    "Add a small multiple of the identity, or use lstsq or pinv.",
)
_ROOT = NonfiniteCause(
    "is infinite at 0", f"Add a small constant under the root, as in sqrt(x + 1e-12), {_GUARD}."
)
_EDGE = NonfiniteCause("is infinite at ±1", _CLIP)
_REPEATED = NonfiniteCause(
    "divides by the gaps between its values, and two are equal or zero",
    "Add a little noise or a small diagonal to tell them apart, or use the values alone.",
)
_OF_DERIVATIVE = {
    "sqrt": _ROOT,
    "rsqrt": _ROOT,
    "cbrt": _ROOT,
    "log": NonfiniteCause(
        "is infinite at 0", f"Add a small constant, as in log(x + 1e-12), {_GUARD}."
    ),
    "log1p": NonfiniteCause("is infinite at -1", _CLIP),
    "pow": NonfiniteCause(
        "is infinite at 0 for an exponent below 1, and takes the log of the base",
        f"Add a small constant to the base, {_GUARD}.",
    ),
    "div": NonfiniteCause(
        "divides by the divisor and its square, which is zero or too small",
        f"Add a small constant to the divisor, {_GUARD}.",
    ),
    "atan2": NonfiniteCause("is 0 / 0 at the origin", f"Move the point off zero, {_GUARD}."),
    "acos": _EDGE,
    "asin": _EDGE,
    "atanh": _EDGE,
    "acosh": _EDGE,
    "eigh": _REPEATED,
    "eig": _REPEATED,
    "svd": _REPEATED,
}
SINGULAR_DERIVATIVES = frozenset(_OF_DERIVATIVE)
_OUTSIDE = NonfiniteCause("got an input outside [-1, 1]", _CLIP)
_OF_OPERATION = {
    "acos": _OUTSIDE,
    "asin": _OUTSIDE,
    "atanh": NonfiniteCause("got an input at or beyond ±1", _CLIP),
    "erf_inv": NonfiniteCause("got an input at or beyond ±1", _CLIP),
    "acosh": NonfiniteCause("got an input below 1", _CLIP),
    "log1p": NonfiniteCause("got an input at or below -1", _CLIP),
    "cholesky": NonfiniteCause(
        "got a matrix that is not positive definite",
        "Add a small multiple of the identity (jitter), or compute in float64.",
    ),
    "triangular_solve": _SINGULAR,
    "custom_linear_solve": _SINGULAR,
    "lu": _SINGULAR,
    "call_exported": NonfiniteCause(
        "runs an exported function, of which JAX has only StableHLO, so the line inside is unknown",
        "Call the Python function that was exported in its place, and diagnose again.",
    ),
    "gather": NonfiniteCause(
        "read at an index that is out of bounds, and filled the result with NaN",
        "Check the indices against the size of the axis, or pass mode='clip' or a fill_value.",
    ),
    "convert_element_type": NonfiniteCause(
        "got a value too large for the narrower dtype, an overflow",
        "Scale it down first, or use bfloat16 or float32, which have a wider range.",
        is_overflow=True,
    ),
}
_EXPONENTIAL = NonfiniteCause(
    "overflowed",
    "Use a stable form (jax.nn.softmax, log_softmax, logsumexp, softplus or sigmoid), or subtract "
    "the maximum first. If the input grows from step to step, lower the step size.",
    is_overflow=True,
)
FROM_INFINITY = (
    "Keep the infinity out of this arithmetic: mask with a large finite number such as -1e9, see "
    "that no row is wholly masked, and select with jnp.where instead of multiplying by zero."
)
UNSELECTED = (
    "Guard the input as well as the result: safe = jnp.where(ok, x, 1.0), then "
    "jnp.where(ok, f(safe), other). Or use a stable built-in function."
)


DISCARDED = (
    "You cannot change the library's `where`, so make this line safe for every input: clip it "
    "into the domain first, as in jnp.sqrt(jnp.maximum(x, 1e-12))."
)
WRAPPED = (
    "Convert to a float before the arithmetic, as in `step.astype(jnp.float32) * size`, or enable "
    "64-bit integers."
)
_GRADIENT_OVERFLOW = NonfiniteCause(
    "overflowed",
    "Compute this operation in float32 or bfloat16, and cast its result back, or scale its inputs "
    "down. With a loss scale, lower that.",
    is_overflow=True,
)
_GROWING = {
    *("add", "add_any", "sub", "mul", "square", "exp", "dot_general", "conv_general_dilated"),
    *("reduce_sum", "cumsum", "convert_element_type", "sinh", "cosh"),
}


def in_derivative(op: str, part: str, numbers: Sequence[Any], result: Any) -> NonfiniteCause:
    """Explain a bad derivative of `op`. `part` is the primitive in its rule that gave `result`."""
    is_pole = any(x == 0 for x in numbers)
    is_power = part.endswith("pow") and op.endswith("pow") and bool(numbers) and abs(numbers[0]) > 1
    is_scaled = part == "div" and bool(numbers) and not is_pole and op != "div"
    is_product = part in _GROWING and op != "div" and _OF_DERIVATIVE.get(op) is not _REPEATED
    if np.isinf(result) and (is_power or is_scaled or is_product):
        is_narrow = result.dtype == np.float16 or result.dtype.itemsize == 1
        return _GRADIENT_OVERFLOW if is_narrow else _GRADIENT_OVERFLOW._replace(remedy=_OVERFLOW)
    return _OF_DERIVATIVE.get(op) or NonfiniteCause(
        "is not finite here", f"Move its input away from that point, {_GUARD}."
    )


def of_operation(op: str, numbers: Sequence[Any]) -> NonfiniteCause:
    """Explain a bad result of `op`. `numbers` are one element's operands, if it is elementwise."""
    first, last = (np.real(numbers[0]), np.real(numbers[-1])) if numbers else (1, 1)
    if op in _OF_OPERATION:
        return _OF_OPERATION[op]
    if op in ("div", "rem") and last == 0:
        reason = "divided zero by zero" if first == 0 else "made a division by zero"
        return NonfiniteCause(reason, f"Add a small constant to the divisor, {_GUARD}.")
    if op in ("log", "sqrt", "rsqrt") and first < 0:
        return NonfiniteCause("got a negative input", _POSITIVE)
    if op == "log":
        return NonfiniteCause(
            "got zero",
            "Work with logarithms throughout (log_softmax, log_sigmoid, xlogy), or add a small "
            "constant, as in log(x + 1e-12).",
        )
    if op in ("rsqrt", "pow", "integer_pow", "lgamma", "digamma") and first == 0:
        return NonfiniteCause("got zero, where it is infinite", f"Add a small constant, {_GUARD}.")
    if op == "pow" and first < 0:
        return NonfiniteCause(
            "raised a negative base to a fractional power",
            "Use jnp.sign(x) * jnp.abs(x) ** p, or keep the base positive.",
        )
    if op in ("exp", "exp2", "expm1", "sinh", "cosh"):
        return _EXPONENTIAL
    if op.startswith(("add", "sub", "mul", "div", "square", "dot", "conv", "cum", "red", "scat")):
        return NonfiniteCause("overflowed", _OVERFLOW, is_overflow=True)
    if op.endswith("pow"):
        return NonfiniteCause("overflowed", _OVERFLOW, is_overflow=True)
    return NonfiniteCause(
        "is not finite for its inputs", f"Check the range of its inputs, {_GUARD}."
    )
