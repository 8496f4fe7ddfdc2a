"""What is said of an input without a gradient."""

from collections.abc import Sequence

from ...model import Finding, Location, Trace
from ...pysource.sites import Sites
from ...render.units import shorten
from ..places import Stack
from ..sentences import quoted
from .flows import Blocker
from .inputs import Leaf

_KIND = "zero-gradient"
_THROUGH = (
    "To train through it, use a straight-through estimator, "
    "`x + jax.lax.stop_gradient(f(x) - x)`, or a smooth stand-in"
)
_SIGNS = {"lt": "<", "le": "<=", "gt": ">", "ge": ">=", "eq": "==", "ne": "!=", "lt_to": "<"}


def blocked_finding(
    trace: Trace, blocker: Blocker, leaves: Sequence[Leaf], sites: Sites
) -> Finding:
    stack = Stack.of(blocker.tracebacks, sites)
    what, why, remedy = _explain(blocker)
    callee = stack.user[0].callee if stack.user else ""
    if callee.replace(".", "").isidentifier() and f"`{callee.rpartition('.')[2]}`" not in what:
        what += f" in `{shorten(callee.lstrip('.'), 40)}`"
    elif callee == "//":
        what += " in the floor division `//`"
    paths = _listed(leaves)
    message = (
        f"The gradient of {paths} is always zero in `{shorten(trace.name, 40)}`. Every path to "
        f"the result goes through {what}, which {why}, so its derivative is zero."
    )
    remedy += "."
    if blocker.op != "stop_gradient":
        remedy += " If it is meant to stay fixed, say so with `jax.lax.stop_gradient`."
    title = f"No gradient reaches {_listed(leaves, 1)}"
    at = stack.location or trace.location
    details = {"inputs": ", ".join(x.path for x in leaves)}
    return Finding(_KIND, "warning", at, title, message, remedy, "forward", trace, details=details)


def unused_finding(trace: Trace, at: Location, leaves: Sequence[Leaf], is_read: bool) -> Finding:
    how = "whatever is computed from it is never used there" if is_read else "it is never read"
    message = (
        f"The gradient of {_listed(leaves)} is always zero, because the result of "
        f"`{shorten(at.function, 40)}` does not depend on it. It is unused: {how}."
    )
    remedy = (
        "Look for a result that is dropped or overwritten before the return."
        if is_read
        else "Look for a forgotten term, or an outer variable read in place of the argument."
    )
    remedy += " If it is not meant to be trained, leave it out of the differentiated argument."
    title = f"No gradient reaches {_listed(leaves, 1)}"
    details = {"inputs": ", ".join(x.path for x in leaves)}
    return Finding(_KIND, "warning", at, title, message, remedy, "forward", trace, details=details)


def skipped_finding(trace: Trace, paths: Sequence[str]) -> Finding:
    names = [shorten(path, 60) for path in paths]
    message = (
        f"{quoted(names, 4)} {'is a Python float' if len(names) == 1 else 'are Python floats'}. "
        "This gradient is taken only with respect to arrays, so it has None there, and training "
        "leaves the value as it is."
    )
    remedy = (
        "To train it, make it an array: `jnp.asarray(value)`. If it is a fixed setting, make it a "
        "static field."
    )
    title = f"No gradient is taken for {quoted(names, 1)}"
    details = {"inputs": ", ".join(paths)}
    return Finding(
        _KIND, "note", trace.location, title, message, remedy, "forward", trace, details=details
    )


def _explain(blocker: Blocker) -> tuple[str, str, str]:
    op = blocker.op
    if op in _SIGNS or blocker.dtype == "bool":
        sign = f" `{_SIGNS[op]}` ({op})" if op in _SIGNS else f" `{op}`"
        remedy = "Use a smooth step, such as `jax.nn.sigmoid((x - threshold) / temperature)`"
        return f"the comparison{sign}", "is a step with a boolean result", remedy
    if op == "stop_gradient":
        remedy = "Stop only the part that is a fixed target, as in `x + stop_gradient(f(x) - x)`"
        return "`stop_gradient`", "blocks the gradient of every input here", remedy
    if op == "convert_element_type":
        what = f"a cast to the integer type {blocker.dtype} (`astype`)"
        return what, "is piecewise constant", f"{_THROUGH}, such as interpolation for an index"
    if op in ("argmax", "argmin", "sort", "top_k"):
        remedy = "Train on the scores themselves, with a softmax or a cross-entropy loss"
        return f"`{op}`", "gives only an integer index", remedy
    return f"`{op}`", "is piecewise constant", _THROUGH


def _listed(leaves: Sequence[Leaf], most: int = 4) -> str:
    return quoted([shorten(x.path, 60) for x in leaves], most)
