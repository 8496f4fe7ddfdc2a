"""Remembers how each function was called, so that it can become a `Program` later."""

import inspect
import sys
import weakref
from collections import defaultdict
from collections.abc import Callable, Sequence
from contextlib import suppress
from dataclasses import dataclass, replace
from typing import Any

import jax

from ..hooks import calls, fastpath, jit_caches, origins
from ..hooks.active_traces import ActiveTrace, trace_opened
from ..hooks.events import handles
from ..hooks.jit_caches import looked_up
from ..hooks.origins import Origin
from ..jaxpr import jaxprs
from ..model import Trace
from ..pysource.functions import Invocation
from ..pysource.peeking import parameters_of
from .caches import Caches
from .hits import ResolvedCall, resolved
from .traces import Traces


@dataclass(frozen=True)
class Repacking:
    """Maps the user's arguments to and from the inputs of the jaxpr, where a wrapper such as
    `nnx.jit` passes other arguments to `jax.jit`. It holds no arrays.
    """

    tree: Any
    """That of the user's `(args, kwargs)`."""
    inputs: dict[int, int]
    """For each traced leaf of theirs, its position among the inputs of the jaxpr."""
    static: dict[int, Any]

    def arguments(self, arrays: Sequence[Any]) -> Any:
        leaves = self.static | {leaf: arrays[position] for leaf, position in self.inputs.items()}
        return self.tree.unflatten(leaves[index] for index in range(len(leaves)))

    def arrays(self, args: tuple[Any, ...], kwargs: dict[str, Any]) -> list[Any] | None:
        """The inputs of the jaxpr. None for arguments with another structure or static value."""
        leaves, tree = jax.tree.flatten((args, kwargs))
        pairs = ((leaves[index], value) for index, value in self.static.items())
        if tree != self.tree or not all(
            x is y or (type(x) is type(y) and x == y) for x, y in pairs
        ):
            return None
        arrays = {position: leaves[leaf] for leaf, position in self.inputs.items()}
        return [arrays[position] for position in range(len(arrays))]


def repacking_of(origin: Origin) -> Repacking | None:
    """None for a plain `jax.jit`, and if the two calls do not hold the same arrays."""
    users, call = origin.call, origin.jit_call
    if users is None or call is None or users is call:
        return None
    statics = call.static_numbers, call.static_names
    _, traced = jit_caches.parse_arguments(call.args, call.kwargs, *statics)
    positions = defaultdict(list)
    for position, array in enumerate(traced):
        positions[id(array)].append(position)
    leaves, tree = jax.tree.flatten((users.args, users.kwargs))
    inputs, static = {}, {}
    for index, leaf in enumerate(leaves):
        if found := positions.get(id(leaf)):
            inputs[index] = found.pop(0) if len(found) > 1 else found[0]  # Layers may share it.
        else:
            static[index] = leaf
    is_whole = len({*inputs.values()}) == len(traced)
    has_arrays = any(hasattr(type(x), "shape") for x in static.values())
    return Repacking(tree, inputs, static) if is_whole and not has_arrays else None


_OF_WHOLE_ARGUMENTS = ("grad", "vjp", "jvp", "linearize")


@dataclass(frozen=True)
class Template:
    """A call, with types in place of its arrays."""

    call: Invocation
    """Its function is only a name and a signature, and its traced arguments are None."""
    tree: Any
    leaves: Sequence[Any]
    subject: Callable[[], Any]
    """Gives a jit's jaxpr, or else the function, for as long as that lives."""
    out_tree: Any = None
    repacking: Repacking | None = None

    def arguments(self) -> tuple[tuple[Any, ...], dict[str, Any]]:
        def shape(leaf: Any) -> Any:
            return jaxprs.struct_of(leaf) if isinstance(leaf, jax.core.ShapedArray) else leaf

        args, kwargs = self.tree.unflatten(map(shape, self.leaves))
        static = self.call.args
        args = tuple(x if x is not None else y for x, y in zip(static, args, strict=True))
        return args, kwargs | self.call.kwargs


class Templates:
    def __init__(self, traces: Traces, caches: Caches) -> None:
        self._traces, self._caches = traces, caches
        self.by_trace: dict[Trace, Template] = {}

    @handles(looked_up)
    def on_looked_up(self, function: Any, info: Any, args: Any, kwargs: Any, jaxpr: Any) -> None:
        trace = self._caches.trace_of(jaxpr)
        if trace and trace not in self.by_trace and not jaxprs.is_checking_leaks():
            call = origins.jit_invocation(function, info, args, kwargs)
            if (out_tree := calls.result_structure(function, info, args, kwargs)) is not None:
                template = _template(trace, call, weakref.ref(jaxpr), out_tree)
                repacking = repacking_of(origins.of_jit(call, sys._getframe()))
                self.by_trace[trace] = replace(template, repacking=repacking)

    @handles(resolved)
    def on_resolved(self, callee: ResolvedCall) -> None:
        if callee.params:
            parts = fastpath.parts_of(callee.jitted)
            self.on_looked_up(*parts, callee.args, callee.kwargs, callee.params["jaxpr"])

    @handles(trace_opened)
    def on_trace_opened(self, active: ActiveTrace, origin: Origin) -> None:
        trace, call = self._traces.of(active), origin.call
        if not (trace and origin.is_users and call) or call.function is None or active.owns_jaxpr:
            return
        if trace.note or trace.kind not in _OF_WHOLE_ARGUMENTS or jaxprs.is_checking_leaks():
            return
        function = call.function
        with suppress(TypeError):  # An inner function may close over tracers, so is not held.
            subject = weakref.ref(function) if active.parent else lambda: function
            self.by_trace[trace] = _template(trace, call, subject)


def _template(
    trace: Trace, call: Invocation, subject: Callable[[], Any], out_tree: Any = None
) -> Template:
    count = len(call.args)
    numbers = {number % count for number in call.static_numbers if -count <= number < count}
    traced = (
        tuple(None if index in numbers else arg for index, arg in enumerate(call.args)),
        {name: arg for name, arg in call.kwargs.items() if name not in call.static_names},
    )
    leaves, tree = calls.flatten(traced)
    types = [jaxprs.aval_of(leaf) or leaf for leaf in leaves]
    static = replace(
        call,
        function=stand_in(trace.name, call.function),
        args=tuple(arg if index in numbers else None for index, arg in enumerate(call.args)),
        kwargs={name: arg for name, arg in call.kwargs.items() if name in call.static_names},
    )
    return Template(static, tree, types, subject, out_tree)


def stand_in(name: str, function: Any) -> Any:
    """An empty function with the same parameters, which keeps no closure alive."""

    def named(*args: Any, **kwargs: Any) -> None: ...

    named.__name__ = name
    if (parameters := parameters_of(function)) is not None:
        bare = [inspect.Parameter(x.name, x.kind) for x in parameters]
        named.__signature__ = inspect.Signature(bare)  # type: ignore[attr-defined]
    return named
