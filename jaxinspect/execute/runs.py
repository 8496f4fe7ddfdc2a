"""One execution of a function, with the arrays that it took and gave."""

import sys
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from functools import cached_property
from typing import Any

import jax

from ..compat import jaxprs
from ..compat.jaxprs import Equations, Jaxpr, Literal, Var
from ..compat.tape import Tape
from ..model import Graph, Location, Log, Trace, Value
from ..recorder.answers import Answers
from ..recorder.entries import Entry, is_deleted, strong
from ..recorder.journal import Journal
from ..recorder.templates import Template
from ..render import units
from ..transform.graph import build_graph
from .frames import Frame


class NotReplayableError(RuntimeError):
    """Says why, and how to pass the arguments by hand."""

    def __init__(self, name: str, reason: str, remedy: str = "") -> None:
        self.problem = f"`{name}` cannot be replayed: {reason}."
        self.remedy = remedy or (
            f"Pass the arguments by hand: `jaxinspect.inspect({name}, *args)` keeps them, and has "
            "diagnose(), debug() and a panel of its own."
        )
        super().__init__(f"{self.problem} {self.remedy}")


@dataclass(eq=False, repr=False)
class Run:
    """A call of a jitted function, a transformation outside jit, or a stretch of loose operations.

    Arrays are shared by identity: one run's output may be a later one's input. One that was too
    large to keep is None, and one that was donated is deleted.
    """

    name: str
    jaxpr: Jaxpr
    inputs: Sequence[Any]
    outputs: Sequence[Any] = ()
    """What it really gave. Empty for a program that has not run."""
    trace: Trace | None = None
    location: Location | None = None
    number: int = 0
    """Which call of its function it was, from 0."""
    log: Log | None = None
    x64: bool = False
    seen: Mapping[Var, Any] = field(default_factory=dict)
    """Outside jit, the result of each operation."""
    names: Mapping[Var, str] | None = None
    """Outside jit, the paths of the inputs that were arguments."""
    arguments: Mapping[str, Any] = field(default_factory=dict)
    """Outside jit, the arguments by path."""
    answers: Answers | None = None
    drawn: Graph | None = None
    """A graph that may be of this same jaxpr."""

    @cached_property
    def graph(self) -> Graph:
        jaxpr, trace = jaxprs.open_jaxpr(self.jaxpr), self.trace
        known = self.drawn or (trace.graph if trace else None)
        if known and [x.op for x in known.body.nodes] == [x.primitive.name for x in jaxpr.eqns]:
            return known
        if self.names is None:
            return build_graph(self.name, jaxprs.equations_of(jaxpr))
        graph = build_graph(self.name, Equations(jaxpr.eqns, list(self.names), names=self.names))
        if trace and known is None:
            trace._graph, trace.note = graph, ""
        return graph

    @cached_property
    def values(self) -> dict[Var, Value]:
        """The graph's value for each variable of the jaxpr's top level."""
        body, jaxpr = self.graph.body, jaxprs.open_jaxpr(self.jaxpr)
        pairs = [] if self.names is not None else [*zip(jaxpr.invars, body.inputs, strict=True)]
        for node, eqn in zip(body.nodes, jaxpr.eqns, strict=True):
            pairs += zip((*eqn.invars, *eqn.outvars), node.inputs + node.outputs, strict=True)
        return {var: value for var, value in pairs if type(var) is not Literal}

    @cached_property
    def _inputs_by_value(self) -> dict[Value, Any]:
        pairs = zip(jaxprs.open_jaxpr(self.jaxpr).invars, self.inputs, strict=True)
        return {self.values[var]: array for var, array in pairs if var in self.values}

    def input_for(self, value: Value) -> Any | None:
        """The array that was passed for a value of the top level, if one was."""
        return self._inputs_by_value.get(value)

    def value_of(self, array: Any) -> Value | None:
        """The value of the top level that gave this very array."""
        if self.names is None:
            pairs = zip(self.graph.outputs, self.outputs, strict=True)
            return next((value for value, output in pairs if output is array), None)
        return next((self.values[var] for var, x in self.seen.items() if x is array), None)

    @property
    def obstacle(self) -> str | None:
        """Why it cannot be replayed, if it cannot."""
        for index, array in enumerate(self.inputs):
            if array is None or is_deleted(array) or isinstance(array, jax.ShapeDtypeStruct):
                value = self.values.get(jaxprs.open_jaxpr(self.jaxpr).invars[index])
                name = f"`{value.name}`" if value and value.name else "an input"
                if array is None:
                    size = f" ({units.size(value.nbytes)})" if value else ""
                    return f"{name}{size} was too large to keep within max_bytes"
                return f"{name} {'was donated or deleted' if is_deleted(array) else 'is a shape'}"
        return None

    def frame(self) -> Frame:
        """Each call gives a new one, with a memory of its own."""
        if reason := self.obstacle:
            raise NotReplayableError(self.name, reason)
        if self.graph.dropped:
            raise NotReplayableError(self.name, "its graph is past the limit on equations")
        seen = {var: array for var, array in self.seen.items() if not is_deleted(array)}
        return Frame.of(self.graph.body, self.jaxpr, self.inputs, seen, self.x64, self.answers)

    def __repr__(self) -> str:
        return f"<Run {self.number} of {self.name}>"


class Runs:
    """The runs that a recording has kept, in order."""

    def __init__(self, journal: Journal, log: Log, templates: Mapping[Trace, Template]) -> None:
        self.journal, self._log, self.templates = journal, log, templates
        self.featured: dict[Trace, Entry] = {}
        """The run that a finding is about, which is then the one to show."""
        self._eager: dict[Entry, tuple[int, Run]] = {}

    def __iter__(self) -> Iterator[Run]:
        return (self.run_of(entry) for entry in self.journal.entries() if entry.operations)

    def of(self, trace: Trace) -> Run:
        """The run to show for a trace: that of a finding, else the latest that can be replayed."""
        entries = [entry for entry in self.journal.entries() if entry.trace is trace]
        entries += [self.featured[trace]] if trace in self.featured else []
        runs = [self.run_of(entry) for entry in reversed(entries) if entry.operations]
        if runs:
            return next((run for run in runs if not run.obstacle), runs[0])
        if trace.parent:
            reason = f"it ran as a part of `{trace.parent.name}`"
            raise NotReplayableError(trace.name, reason, "Look at that function's graph instead.")
        if entries:
            raise NotReplayableError(trace.name, "its values were too large for max_bytes")
        if trace.error:
            raise NotReplayableError(
                trace.name, "it raised an error while it was traced", "Fix that first."
            )
        raise NotReplayableError(trace.name, "no call of it was kept")

    def run_of(self, entry: Entry) -> Run:
        if entry.is_call:  # Made anew each time, so that it holds no large array for long.
            [call] = entry.operations
            run = Run("", call.params["jaxpr"], [*map(strong, call.args)], entry.results())
        elif (known := self._eager.get(entry)) and known[0] == len(entry.operations):
            return known[1]
        else:
            run = _eager_run(entry)
            self._eager[entry] = len(entry.operations), run
        run.name = entry.trace.name if entry.trace else "code outside jit"
        run.trace, run.location, run.number = entry.trace, entry.location, entry.number
        run.log, run.x64, run.arguments = self._log, entry.x64, entry.names
        run.answers = self.journal.answers
        return run


def _eager_run(entry: Entry) -> Run:
    tape = Tape()
    tape.room = sys.maxsize
    inputs: dict[Var, Any] = {}
    seen: dict[Var, Any] = {}
    names = {tape.atom(x): path for path, x in entry.names.items() if isinstance(x, jax.Array)}
    inputs.update({var: entry.names[path] for var, path in names.items()})
    for primitive, args, params, results, source in entry.operations:
        atoms = [(tape.atom(arg), arg) for arg in args]
        inputs.update({x: arg for x, arg in atoms if type(x) is not Literal and x not in seen})
        tape.add(primitive, args, params, results, source)
        made = [(tape.atom(result), result) for result in results]
        seen.update({x: array for x, array in made if type(x) is not Literal and x not in inputs})
    outputs = {tape.atom(array): array for array in entry.results() if isinstance(array, jax.Array)}
    outputs = {var: x for var, x in outputs.items() if type(var) is not Literal and var in seen}
    jaxpr = jaxprs.closed_over("eager", list(inputs), tape.eqns, list(outputs))
    return Run("", jaxpr, [*inputs.values()], [*outputs.values()], seen=seen, names=names)
