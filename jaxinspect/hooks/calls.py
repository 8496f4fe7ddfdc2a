"""The flat arguments and results of jitted calls and of eager transformations."""

import sys
from collections.abc import Callable, Sequence
from itertools import takewhile
from typing import Any, cast

import jax

from .._jax import frames, pjit, shims
from .._jax.frames import INTERPRETERS
from ..pysource.frames import is_jax, locals_of, outward
from ..pysource.peeking import peek
from . import active_traces, events
from .tracing import run_backward

flatten: Callable[[Any], tuple[list[Any], Any]] = jax.tree_util.default_registry.flatten
_CONTAINERS = {tuple, list, dict, type(None)}


def flattener(jitted: Any, args: Any, kwargs: Any) -> Callable[[Any, Any], Sequence[Any]] | None:
    """A function from `(args, kwargs)` to the traced leaves. None if `args` are flat already."""
    info = shims.jit_info(jitted)
    numbers, names = info.static_argnums, info.static_argnames
    if not (kwargs or numbers) and jax.tree_util.all_leaves(args):
        return None

    def traced(args: Any, kwargs: Any) -> Any:
        if numbers:
            static = {number % len(args) for number in numbers if -len(args) <= number < len(args)}
            args = [arg for index, arg in enumerate(args) if index not in static]
        if kwargs:
            args = args, {name: value for name, value in kwargs.items() if name not in names}
        return args

    leaves_of = leaves_like(traced(args, kwargs))
    return lambda args, kwargs: leaves_of(traced(args, kwargs))


def leaves_like(example: Any) -> Callable[[Any], list[Any]]:
    """A function that gives the leaves of any tree with the same structure."""
    others = jax.tree.leaves(example, lambda x: type(x) not in _CONTAINERS)
    if jax.tree_util.all_leaves(others):
        # Four times as quick, but it would hold and compare the static data of any other node.
        return cast("Callable[[Any], list[Any]]", flatten(example)[1].flatten_up_to)
    return lambda tree: flatten(tree)[0]


def result_structure(function: Any, jit_info: Any, args: Any, kwargs: Any) -> Any | None:
    """The pytree that a call of a jitted function returns, if JAX has it without tracing."""
    try:
        with active_traces.cached_only():
            return events.call_unrecorded(pjit._infer_params, function, jit_info, args, kwargs)[
                0
            ].out_tree
    except active_traces.WouldTraceError:
        return None


def is_bare_primitive(jitted: Any) -> bool:
    """Whether this is the jit with which JAX runs a single primitive eagerly."""
    return bool(peek(shims.jit_function(jitted), shims.IS_PRIMITIVE_CALL))


def returned_by_closing_trace() -> list[Any]:
    """The arrays under the tracers that a function has just returned to `grad`, `vmap` or `jvp`."""
    callers = outward(sys._getframe(1))
    opener = next(
        (x for x in callers if x.f_code.co_name in (*INTERPRETERS, run_backward.__name__)), None
    )
    found = dict(locals_of(opener)) if opener else {}
    if any(x.f_code.co_name in frames.GRAD for x in takewhile(is_jax, outward(opener))):
        found.pop("out_primals", None)  # Unlike `value_and_grad`, `grad` drops the value.
    pending, arrays = [found[name] for name in frames.RESULT_VARIABLES if name in found], []
    while pending:
        value = pending.pop()
        if isinstance(value, jax.core.Tracer):
            pending += [getattr(value, x) for x in ("primal", "tangent", "val") if x in dir(value)]
        elif isinstance(value, list | tuple):
            pending += value
        elif shims.is_flat_tree(value):
            pending += peek(value, "vals", ())
        elif hasattr(type(value), "is_deleted"):
            arrays.append(value)
    return [*{id(x): x for x in reversed(arrays)}.values()]


def axis_size_of_opening_vmap() -> int | None:
    """The size of the axis that the `vmap` which is just beginning maps over."""
    opener = next((x for x in outward(sys._getframe(1)) if x.f_code.co_name in INTERPRETERS), None)
    size = getattr(locals_of(opener).get("axis_data"), "size", None) if opener else None
    return size if isinstance(size, int) else None
