"""Tracing a function raises an error."""

import re
from collections.abc import Iterator
from dataclasses import dataclass, field, replace
from functools import partial
from typing import Any

from ...hooks import fastpath
from ...hooks.active_traces import ActiveTrace
from ...jaxpr.dataflow import backward_slice
from ...model import Finding, Location, Trace
from ...pysource.frames import Owner, frames_of, locals_of
from ...pysource.objects import ARRAYS, values_within
from ...recorder.samples import spelled
from ...recorder.traces import Traces
from ...runtime import tracers
from ...runtime.tracers import is_tracer, traceback_of
from ..exceptions import ErrorCheck, Failure, LazyFinding
from ..locations import by_package
from ..sentences import clipped, joined, quoted
from .patterns import pattern_of

_MOST_VALUES = 4
_SHAPE = re.compile(r"[\[(][\d, ]*[\])]")


@dataclass
class ArgumentSource:
    """The arguments of one trace that a value depends on."""

    trace: Trace
    paths: list[str]
    is_direct: bool
    """True if the value is that one argument itself."""


@dataclass
class Lineage:
    """Where a tracer comes from, through all the open traces."""

    sources: list[ArgumentSource] = field(default_factory=list)
    """The innermost trace first."""
    steps: list[int] = field(default_factory=list)
    """The indices of the equations that compute the value, in the innermost trace."""


class TraceErrors(ErrorCheck):
    kind = "trace-error"

    def findings(self) -> Iterator[Finding]:
        if fatal := self.fatal():
            yield fatal
        yield from self.caught()

    def explain(self, failure: Failure, active: ActiveTrace | None) -> LazyFinding:
        assert failure.site
        location, pattern = failure.site.location, pattern_of(failure, active is not None)
        values = (failure.rejected_tracers if pattern.need else []) or _operands(failure)
        loop = failure.line_of_rejected(pattern.primitive) if pattern.primitive else None
        values = [] if loop else values
        lineages = [_lineage_of(value, active, self.traces) for value in values[:_MOST_VALUES]]
        described = [
            self._describe(value, failure, lineage, active, is_needed=bool(pattern.need))
            for value, lineage in zip(values, lineages, strict=False)
        ]
        trace = self.traces.of(active) if active else self._latest_trace_at(location)
        if pattern.need:
            opening = f"{pattern.need}{_asked_by(failure)}."
        elif loop:
            opening = (
                f"This gradient passes through the loop at {loop}, `{clipped(loop.text, 100)}`. "
                "That is a `while_loop`, or a `fori_loop` with traced bounds, so its number of "
                "steps is not known beforehand, and reverse-mode differentiation cannot save them."
            )
        else:
            where = f", under {trace.kind} of `{trace.name}`" if trace else ""
            opening = f"{pattern.title}{where}. {type(failure.error).__name__}: {failure.text}."
        extras = _static_arguments(failure), _integer_leaves(failure)
        message = joined(opening, *dict.fromkeys(described), *extras)
        finding = Finding(self.kind, "error", location, pattern.title, message, pattern.remedy)
        finding.trace, finding.module = trace, failure.module
        finding.cause, finding.subject = pattern.cause, type(failure.error).__name__
        finding.library_lines = by_package((x.location for x in failure.library_sites), location)
        label = "JAX says" if failure.raiser is Owner.JAX else "error"
        finding.details = {label: f"{type(failure.error).__name__}: {failure.error}"}
        if loop:
            finding.library_lines, finding.related["the loop"] = (), loop
        if active and trace and trace.location and trace.location != location:
            finding.related[f"call of {trace.name}"] = trace.location
        return partial(_with_path, finding, sorted({i for x in lineages for i in x.steps}))

    def _describe(
        self,
        value: Any,
        failure: Failure,
        lineage: Lineage,
        active: ActiveTrace | None,
        is_needed: bool,
    ) -> str:
        name, sources = failure.name_of(value), lineage.sources
        kind = spelled(value)
        if not is_needed:
            if sources and sources[0].is_direct and name in (None, sources[0].paths[0]):
                return f"`{sources[0].paths[0]}` is {kind}{_origin(sources[1:], name)}."
            subject = f"`{name}`" if name else "An operand"
            return f"{subject} is {kind}{_origin(sources, name)}." if name or sources else ""
        names = [name] if name else [x.path for x in failure.variables if is_tracer(x.value)]
        subject = f"`{name}`" if name else f"The value made from {quoted([*dict.fromkeys(names)])}"
        subject = f"{subject if names else 'The value'} ({kind}) is traced"
        if sources:
            links = [f"{_relation(x)} {_arguments(x)} under {x.trace.kind}" for x in sources]
            return f"{subject}: it {', which '.join(links)}."
        made = self.sites.locate(frames_of(traceback_of(value)))
        if active and active.is_eager:  # There, nothing is traced that no argument led to.
            return f"{subject}: it comes from an argument that {active.kind} transforms."
        if not lineage.steps or made is None:
            return f"{subject}."
        return (
            f"{subject}, though it depends on no argument: the JAX operation at {made} made it, "
            "and a trace stages those even for constants."
        )

    def _latest_trace_at(self, location: Location) -> Trace | None:
        """A loop or a cond checks types only after the traces of its functions have closed."""
        return next((x for x in reversed(self.log.traces) if x.location == location), None)


def _lineage_of(value: Any, innermost: ActiveTrace | None, traces: Traces) -> Lineage:
    """Follow a tracer back through the open traces to the arguments that it depends on."""
    lineage, is_direct = Lineage(), True
    wanted = {innermost.variable_of(value)} - {None} if innermost else set()
    active = innermost
    while active is not None and wanted:
        traced = traces.traced(active)
        if traced and traced.trace and traced.is_users and (equations := active.equations()):
            steps, inputs = backward_slice(equations.eqns, wanted, looks_inside=True)
            wanted = set(inputs)
            is_direct &= all(_only_moves(equations.eqns[index]) for index in steps)
            if active is innermost:
                lineage.steps = steps
            names = equations.names
            if active.owns_jaxpr:
                names = dict(zip(equations.invars, traced.input_names or (), strict=False))
            if paths := [path for variable, path in names.items() if variable in wanted]:
                lineage.sources.append(
                    ArgumentSource(traced.trace, paths, is_direct and len(paths) == 1)
                )
            if active.owns_jaxpr:
                outer = [x for var, x in active.closed_over().items() if var in wanted]
                wanted |= {*map(tracers.variable_of, outer), *map(traced.passed.get, paths)}
                wanted.discard(None)
        active = active.parent
    return lineage


def _only_moves(eqn: Any) -> bool:
    return eqn.primitive.name in ("copy", "device_put", "pvary")


def _operands(failure: Failure) -> list[Any]:
    """Return the arrays that the failing expression names, or that a library passed to JAX."""
    named = [x.value for x in failure.variables if isinstance(x.value, ARRAYS)]
    values = [*{id(x): x for x in (*failure.operands, *named)}.values()]
    if len(values) > _MOST_VALUES or not values:  # Of a whole pytree, those that the text is about.
        values += [y.value for x in failure.variables for y in values_within(x, 200)]
        shapes = {tuple(map(int, re.findall(r"\d+", x))) for x in _SHAPE.findall(failure.text)}
        values = [
            *{id(x): x for x in values if isinstance(x, ARRAYS) and x.shape in shapes}.values()
        ]
    return values


def _static_arguments(failure: Failure) -> str:
    """Name the static arguments, which the dispatcher's error does not."""
    jitted = [x for x in failure.variables if fastpath.is_decorated(x.value)]
    if not (jitted and failure.is_from_dispatcher):
        return ""
    names = fastpath.parts_of(jitted[0].value)[1].static_argnames
    return f"`{jitted[0].path}` takes {quoted(names, 6)} as static." if names else ""


def _integer_leaves(failure: Failure) -> str:
    """Name the integer leaf that `grad` rejected, which its error does not."""
    if "requires real- or complex-valued inputs" not in failure.text:
        return ""
    checked = [x for frame in failure.inner_frames[:1] for x in locals_of(frame).values()]
    name = next((failure.name_of(x) for x in checked if _is_integer(x)), None)
    return f"The integer is `{name}`." if name else ""


def _is_integer(value: Any) -> bool:
    return type(value) is int or (isinstance(value, ARRAYS) and value.dtype.kind in "iub")


def _asked_by(failure: Failure) -> str:
    callee = failure.site.callee if failure.site else ""
    is_function = callee.replace(".", "").isidentifier() and callee not in ("index", "negate")
    return f" (here, in `{callee.lstrip('.')}`)" if is_function else ""


def _relation(source: ArgumentSource) -> str:
    return "is" if source.is_direct else "is computed from"


def _arguments(source: ArgumentSource) -> str:
    noun = "argument" if len(source.paths) == 1 else "arguments"
    return f"the {noun} {quoted(source.paths)} of `{source.trace.name}`"


def _origin(sources: list[ArgumentSource], name: str | None) -> str:
    """Say which arguments of the outermost function a value comes from."""
    if not sources or sources[-1].paths == [name]:
        return ""
    source = sources[-1]
    if source.is_direct:
        return f", {_arguments(source)}"
    return f", computed from {quoted(source.paths[::-1])}"


def _with_path(finding: Finding, steps: list[int]) -> Finding:
    """Add the graph nodes of the equations at `steps` to a finding."""
    graph = finding.trace.graph if finding.trace and steps else None
    nodes = graph.body.nodes if graph else []
    path = tuple(nodes[index].id for index in steps if index < len(nodes))
    return replace(finding, path=path, node=path[-1] if path else None)
