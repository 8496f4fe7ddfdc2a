"""Records the functions that are traced, as a tree of `Trace`s."""

import sys
import threading
import weakref
from collections.abc import Container, Hashable, Sequence
from dataclasses import dataclass, field, replace
from types import CodeType
from typing import Any

from ..graph.arguments import Arguments
from ..graph.result_names import ResultNames
from ..graph.tensors import as_traced, tensor_of
from ..hooks import active_traces, jit_caches
from ..hooks.active_traces import ActiveTrace, trace_closed, trace_opened, trace_staged
from ..hooks.events import handles
from ..hooks.origins import Origin
from ..jaxpr import jaxprs
from ..jaxpr.jaxprs import Equations
from ..model import Tensor, Trace
from ..pysource.cells import with_cell_names
from ..pysource.frames import Owner, is_jax, outward, owner_of, raised_at, starts_staging
from ..runtime import tracers
from ..transforms.captured import captured_models, captured_paths
from .graphs import Graphs
from .keys import Keys
from .library_traces import LibraryTraces
from .log_writer import LogWriter
from .misses import Lookup

_MAX_ERROR = 4000
_MOST_IF_INTERRUPTED = 500


@dataclass
class TraceState:
    """A trace, with what is needed to finish it and to add its cache entries."""

    trace: Trace | None
    is_users: bool
    lookup: Lookup | None = None
    input_names: list[str] | None = None
    outer: Sequence[CodeType] = field(default_factory=tuple)
    passed: dict[str, Any] = field(default_factory=dict)
    """For a jit within a trace, each argument's variable in the caller's jaxpr."""
    is_library_function: bool = False
    """As in `Origin`."""
    result_names: ResultNames | None = None
    classes: dict[str, frozenset[str]] = field(default_factory=dict)
    """As in `Arguments`."""
    captured: dict[int, str] = field(default_factory=dict)
    """The path of each array of the models that the function closes over, by its `id`."""
    unnamed: "weakref.ref[Equations] | None" = None
    """Its equations, if their results had no paths yet when the trace ended."""
    origin: Origin | None = None
    """Of a library's outermost jit, until its jaxpr shows whether the user should see it."""


def _name_results(traced: TraceState, equations: Equations, paths: Sequence[str]) -> None:
    types = [x.aval for x in equations.outvars or ()]
    if paths and len(paths) == len(types):
        names = traced.result_names
        equations.output_names = names.rename(paths, [*map(tensor_of, types)]) if names else paths


class Traces:
    def __init__(self, writer: LogWriter, keys: Keys) -> None:
        self._writer = writer
        self._keys = keys
        self._graphs = Graphs(writer)
        self._library_traces = LibraryTraces(writer, self._graphs)
        self._by_active = weakref.WeakKeyDictionary[ActiveTrace, TraceState]()
        self._thread = threading.local()
        self.by_origin: dict[str, TraceState] = {}
        """The user's latest trace of each function."""
        self._lambdas: dict[Trace, Hashable] = {}

    def current(self) -> Trace | None:
        """The innermost of the user's traces that is open on this thread."""
        active = active_traces.current()
        while active is not None:
            traced = self._by_active.get(active)
            if traced and traced.is_users and traced.trace:
                return traced.trace
            active = active.parent
        return None

    def of(self, active: ActiveTrace) -> Trace | None:
        traced = self._by_active.get(active)
        return traced.trace if traced else None

    def traced(self, active: ActiveTrace) -> TraceState | None:
        return self._by_active.get(active)

    def is_adopted(self, trace: Trace | None) -> bool:
        """Whether it is of a library's function, though it is shown as the user's."""
        return trace in self._library_traces.adopted

    def is_users(self, active: ActiveTrace | None) -> bool:
        traced = active and self._by_active.get(active)
        return bool(traced and traced.is_users)

    @handles(trace_opened)
    def on_trace_opened(self, active: ActiveTrace, origin: Origin) -> None:
        traced = self._by_active[active] = self._begin(origin, self.current())
        trace = traced.trace
        if trace and active.parent is None and _is_library_jit(origin):
            traced.origin = origin
        if trace is None or not (traced.is_users or self._is_own_gradient(active)):
            return
        if active.owns_jaxpr:
            self._describe_inputs(traced, trace, origin, active.inputs())
        elif active.is_captured and origin.call:
            arguments = Arguments(origin.call)
            trace.arguments, traced.input_names = arguments.tensors, list(arguments.leaves)
            traced.lookup = self._keys.lookup(origin, arguments, _unplaced(arguments.tensors))
        elif origin.call:
            arguments = Arguments(origin.call)
            trace.arguments, traced.classes = arguments.tensors, arguments.classes
            if active.is_eager and not self._graphs.admits_eager(trace):
                return
            if active.is_eager:
                active.start_tape(self._graphs.room)
            for path, leaf in arguments.leaves.items():
                active.name_input(leaf, path)
            traced.outer = _code_since_staging()
        trace.start = self._writer.now()

    @handles(trace_closed)
    def on_trace_closed(self, active: ActiveTrace, error: BaseException | None) -> None:
        traced = self._by_active.get(active)
        if traced is None or (trace := traced.trace) is None:
            return
        trace.seconds = self._writer.now() - trace.start
        if error is not None:
            traced.origin = None
            text = with_cell_names(f"{type(error).__name__}: {error}")
            trace.error = text.removesuffix(": ")[:_MAX_ERROR]
            trace.error_location = self._writer.sites.locate(raised_at(error))
            if traced.is_users and not isinstance(error, Exception):
                self._abandon(trace, active.count_equations())
        elif not traced.is_users and self._is_own_gradient(active):
            self._library_traces.note_gradient(active, trace, traced.outer)
        # Should `grad` stop between its passes, the enclosing trace has its equations.
        is_more_coming = active.owns_jaxpr or (active.awaits_backward and not active.is_eager)
        if (
            traced.is_users
            and not (is_more_coming and error is None)
            and not trace.note
            and (equations := active.equations())
        ):
            if active.owns_jaxpr:
                equations.names = dict(
                    zip(equations.invars, traced.input_names or (), strict=False)
                )
            equations.classes = traced.classes
            self._graphs.attach(trace, equations, outer=traced.outer, missed=active.take_dropped())

    def _abandon(self, trace: Trace, equations: int) -> None:
        """Drop the graphs of a long interrupted trace, since building them would delay the exit."""
        inside = {trace}
        for other in self._writer.log.traces:
            if other.parent in inside:
                inside.add(other)
        if equations + sum(x.size for x in inside) > _MOST_IF_INTERRUPTED:
            for each in inside:
                each._graph, each.note = None, "Tracing was interrupted, so its graph was not kept."

    @handles(trace_staged)
    def on_trace_staged(self, active: ActiveTrace, jaxpr: Any, consts: Sequence[Any]) -> None:
        if traced := self._by_active.get(active):
            origin, traced.origin = traced.origin, None
            if (
                traced.trace
                and not traced.is_users
                and (origin or self._may_be_adopted(active, jaxpr))
            ):
                traced.is_users = self._library_traces.adopt(active, traced.trace, jaxpr)
                if traced.is_users and origin:
                    self._describe_inputs(traced, traced.trace, origin, _inputs_of(jaxpr))
            self._finish(traced, jaxpr, consts)
            self._thread.just_staged = traced, active.function_id

    def _may_be_adopted(self, active: ActiveTrace, jaxpr: Any) -> bool:
        """True for a library's outermost trace, and for a scan it builds in a user's function."""
        if owner_of(jaxprs.function_of(jaxpr)[1] or __file__) is not Owner.LIBRARY:
            return False
        if active.parent is None:
            return active.kind != "eval_shape"
        caller = self._by_active.get(active.parent) if active.kind == "scan" else None
        return bool(caller and caller.is_users and not caller.is_library_function)

    def _is_own_gradient(self, active: ActiveTrace) -> bool:
        """Whether this is a `grad` that a library stages, outside any trace of the user's."""
        return active.kind == "grad" and not active.is_eager and self.current() is None

    def take_just_staged(self, function: Any) -> TraceState | None:
        """The trace of `function`, if it was the last thing that this thread traced."""
        traced, staged = vars(self._thread).pop("just_staged", (None, None))
        return traced if staged == id(function) else None

    def name_results(self, traced: TraceState, jaxpr: Any) -> None:
        """Add the paths of a jit's results, which JAX 0.8 sets only after the trace has ended."""
        if equations := traced.unnamed and traced.unnamed():
            _name_results(traced, equations, jaxprs.equations_of(jaxpr).output_names)

    def add_warm(self, origin: Origin, jaxpr: Any) -> TraceState:
        """Add a function that JAX traced before the recording began."""
        traced = self._begin(origin, self.current())
        if trace := traced.trace:
            trace.warm = True
            if _is_library_jit(origin) and active_traces.current() is None:
                traced.is_users = self._library_traces.adopt(None, trace, jaxpr)
            if traced.is_users:
                self._describe_inputs(traced, trace, origin, _inputs_of(jaxpr))
        self._finish(traced, jaxpr, getattr(jaxpr, "consts", ()))
        return traced

    def add_loop(self, kind: str, body: Any, whole: Any, taken: Container[Trace]) -> Trace | None:
        """The trace of a user's loop outside jit. Its graph becomes `whole`, the body inside it."""
        traced = self.by_origin.get(jaxprs.origin_of(body))
        trace = traced and traced.trace
        if not trace or trace.kind != kind or trace.parent or trace in taken:
            name, file = jaxprs.function_of(body)
            if not (trace or owner_of(file or __file__) is Owner.USER):
                return None
            trace = self._begin(Origin(kind, trace.name if trace else name, True, None), None).trace
            if trace is None:
                return None
            trace.warm = True
        self._graphs.attach(trace, jaxprs.equations_of(whole))
        return trace

    def _begin(self, origin: Origin, parent: Trace | None) -> TraceState:
        trace = self._writer.add_trace(origin.name, origin.kind, parent, origin.is_users)
        if trace:
            trace.thread = threading.current_thread().name
            trace.note = "" if origin.is_users else "It is part of the graph of its caller."
        return TraceState(trace, origin.is_users, is_library_function=origin.is_library_function)

    def _finish(self, traced: TraceState, jaxpr: Any, consts: Sequence[Any]) -> None:
        if traced.is_users and traced.trace:
            self.by_origin[jaxprs.origin_of(jaxpr)] = traced
            equations = jaxprs.equations_of(jaxpr, traced.input_names)
            _name_results(traced, equations, equations.output_names)
            traced.unnamed = None if equations.output_names else weakref.ref(equations)
            equations.classes = traced.classes
            equations.captured = captured_paths(equations, consts, traced.captured)
            self._graphs.attach(traced.trace, equations, consts)

    def _describe_inputs(
        self, traced: TraceState, trace: Trace, origin: Origin, inputs: list[tuple[str, Any]]
    ) -> None:
        """Name a jaxpr's inputs by the user's paths, where the call is known, else by JAX's."""
        names = [name or f"args[{index}]" for index, (name, _) in enumerate(inputs)]
        arguments = None
        if origin.call:
            arguments, paths = paths_of(origin)
            repacked = None if origin.jit_call is origin.call else origin.jit_call
            traced.result_names = ResultNames(arguments, repacked, origin.result_structure)
            traced.classes = arguments.classes
            if trace.parent is None:
                models = captured_models(origin.call.function)
                traced.classes = models.classes | arguments.classes
                traced.captured = {id(x): path for path, x in models.leaves.items()}
            # A function that closes over tracers gets them as extra inputs, in front.
            for index, path in zip(reversed(range(len(names))), reversed(paths), strict=False):
                names[index] = path or names[index]
        avals = {x: aval for x, (_, aval) in zip(names, inputs, strict=True)}
        trace.arguments = {x: tensor_of(aval) for x, aval in avals.items()}
        if arguments and origin.jit_call:
            trace.arguments = arguments.tensors
            if trace.parent:
                traced.passed = {k: tracers.variable_of(x) for k, x in arguments.leaves.items()}
            avals = {path: avals[path] for path in arguments.tensors if path in avals}
        traced.input_names = names
        types = {x: as_traced(aval) for x, aval in avals.items()}
        traced.lookup = self._keys.lookup(origin, arguments, types)
        if trace.name == "<lambda>":
            self._lambdas[trace] = traced.lookup.family

    def function_key(self, trace: Trace, jaxpr: Any) -> Hashable:
        """The same for all traces of one function. Two lambdas may share a name and a line."""
        return trace.name, jaxprs.origin_of(jaxpr), self._lambdas.get(trace)

    def clear(self) -> None:
        self._by_active.clear()
        self._library_traces.clear()


def paths_of(origin: Origin) -> tuple[Arguments, list[str]]:
    """The user's arguments, and the path of each leaf that JAX received."""
    assert origin.call
    jit_call = origin.jit_call
    if jit_call is None or jit_call is origin.call:
        arguments = Arguments(origin.call)
        return arguments, list(arguments.leaves)
    statics = jit_call.static_numbers, jit_call.static_names
    _, leaves = jit_caches.parse_arguments(jit_call.args, jit_call.kwargs, *statics)
    arguments = Arguments(origin.call, leaves)
    paths = arguments.paths_of(leaves)
    if not all(paths):  # `eqx.filter_jit(model)` passes the model's own arrays too.
        own = captured_models(origin.call.function).paths_of(leaves)
        paths = [path or other for path, other in zip(paths, own, strict=True)]
    return arguments, paths


def _is_library_jit(origin: Origin) -> bool:
    return origin.kind == "jit" and origin.is_library_function and not origin.is_users


def _inputs_of(jaxpr: Any) -> list[tuple[str, Any]]:
    equations = jaxprs.equations_of(jaxpr)
    return [(equations.names.get(var, ""), var.aval) for var in equations.invars]


def _unplaced(tensors: dict[str, Tensor]) -> dict[str, Tensor]:
    return {path: replace(tensor, sharding=None) for path, tensor in tensors.items()}


def _code_since_staging() -> list[CodeType]:
    """The code, other than JAX's, that is running within the innermost jaxpr, outermost first."""
    codes = []
    for frame in outward(sys._getframe()):
        if not is_jax(frame):
            codes.append(frame.f_code)
        elif starts_staging(frame.f_code):
            break
    return codes[::-1]
