"""One execution of a function, with the arrays that it took and gave."""

import sys
import weakref
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager, suppress
from dataclasses import dataclass, field, replace
from functools import cached_property
from typing import Any, cast

import jax
import numpy as np

from ..capture.callback_results import RecordedResults
from ..graph.build import build_graph
from ..hooks.executables import MUTATION
from ..hooks.replaying import replaying
from ..hooks.tape import Tape
from ..jaxpr import building, jaxprs
from ..jaxpr.jaxprs import Atom, ClosedJaxpr, Equations, Literal, Var
from ..jaxpr.side_effects import without_references
from ..model import Graph, Location, Log, Trace, Value
from ..model.progress import Progress, silent
from ..recorder.call_buffer import CallBuffer
from ..recorder.entries import (
    SMALL_BYTES,
    RunEntry,
    Series,
    SharedOperation,
    is_deleted,
    is_inexact,
    nbytes,
    strong,
)
from ..recorder.templates import Template
from ..render import units
from ..replay.differences import DETERMINISTIC, Difference
from ..replay.plans import GoneError, NoRoomError, OutOfReachError, SharedError
from ..replay.steps import Steps, with_arrays
from ..runtime.arrays import is_ref_type
from ..runtime.settings import RunContext
from .frames import Frame
from .taps import Taps

_MOST_RANGES = 6
_FIRST_CALLS = 3
_LOOSE = "code outside jit"
NEEDS_ALL_RANKS = (
    "To find the line behind a NaN, run every rank under `jaxinspect run`, or call "
    "`diagnose(all_ranks=True)` on every rank."
)
_NO_OPERATIONS = "it ran outside jit, and the operations of that run were not kept"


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
    jaxpr: ClosedJaxpr
    inputs: Sequence[Any]
    outputs: Sequence[Any] = ()
    """What it really gave. Empty for a program that has not run."""
    trace: Trace | None = None
    location: Location | None = None
    number: int = 0
    """Which call of its function it was, from 0."""
    log: Log | None = None
    context: RunContext = field(default_factory=RunContext)
    seen: Mapping[Var, Any] = field(default_factory=dict)
    """Outside jit, the result of each operation."""
    names: Mapping[Var, str] | None = None
    """Outside jit, the paths of the inputs that were arguments."""
    arguments: Mapping[str, Any] = field(default_factory=dict)
    """Outside jit, the arguments by path."""
    answers: RecordedResults | None = None
    known_graph: Graph | None = None
    """A graph that may be of this same jaxpr."""
    caveat: str = ""
    """Says so if the replay that made its inputs gave other results than the program had."""
    is_shared: bool = False
    """Whether it ran on the devices of several processes."""
    is_rewritten: bool = False
    """Whether its nodes are not those of its trace's graph."""

    @cached_property
    def graph(self) -> Graph:
        jaxpr, trace = jaxprs.open_jaxpr(self.jaxpr), self.trace
        known = self.known_graph or (trace.graph if trace else None)
        if known and [x.op for x in known.body.nodes] == [x.primitive.name for x in jaxpr.eqns]:
            return known
        if self.names is None:
            return build_graph(self.name, jaxprs.equations_of(jaxpr))
        return build_graph(self.name, Equations(jaxpr.eqns, list(self.names), names=self.names))

    @cached_property
    def values(self) -> dict[Var, Value]:
        """The graph's value for each variable of the jaxpr's top level."""
        body, jaxpr = self.graph.body, jaxprs.open_jaxpr(self.jaxpr)
        pairs: list[tuple[Atom, Value]] = []
        if self.names is None:
            pairs += zip(jaxpr.invars, body.inputs, strict=True)
        for node, eqn in zip(body.nodes, jaxpr.eqns, strict=True):
            pairs += zip((*eqn.invars, *eqn.outvars), node.inputs + node.outputs, strict=True)
        return {var: value for var, value in pairs if type(var) is not Literal}

    @cached_property
    def input_values(self) -> list[Value | None]:
        """The graph's value for each input. Outside jit, one that nothing uses has none."""
        return [*map(self.values.get, jaxprs.open_jaxpr(self.jaxpr).invars)]

    @cached_property
    def output_values(self) -> Sequence[Value]:
        if self.names is None:
            return self.graph.outputs
        outvars = jaxprs.open_jaxpr(self.jaxpr).outvars
        return [self.values[cast(Var, x)] for x in outvars]  # Outside jit, no result is a literal.

    @cached_property
    def _inputs_by_value(self) -> dict[Value, Any]:
        return {x: array for x, array in zip(self.input_values, self.inputs, strict=True) if x}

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
        if self.is_shared:
            return str(SharedError())
        for index, array in enumerate(self.inputs):
            if array is None or is_deleted(array) or isinstance(array, jax.ShapeDtypeStruct):
                value = self.input_values[index]
                name = f"`{value.name}`" if value and value.name else "an input"
                if array is None:
                    size = f" ({units.size(value.nbytes)})" if value else ""
                    return f"{name}{size} was too large to keep within max_bytes"
                return f"{name} {'was donated or deleted' if is_deleted(array) else 'is a shape'}"
        return None

    def frame(self, kind: type[Frame] = Frame) -> Frame:
        """Each call gives a new one, with a memory of its own."""
        if reason := self.obstacle:
            raise NotReplayableError(self.name, reason)
        if self.graph.dropped:
            raise NotReplayableError(self.name, "its graph is past the limit on equations")
        seen = {var: array for var, array in self.seen.items() if not is_deleted(array)}
        return kind.of(self.graph.body, self.jaxpr, self.inputs, seen, self.context, self.answers)

    def __repr__(self) -> str:
        return f"<Run {self.number} of {self.name}>"


class Runs:
    """The runs of a recording. Iterating gives those that it kept, in order."""

    def __init__(
        self, call_buffer: CallBuffer, log: Log, templates: Mapping[Trace, Template]
    ) -> None:
        self.call_buffer, self._log, self.templates = call_buffer, log, templates
        self.differences: dict[Series, Difference] = {}
        """For each function, the first step whose replay gave other results, and what they were."""
        self._steps: Steps | None = None
        self._eager = weakref.WeakKeyDictionary[RunEntry, tuple[int, Run]]()
        self._restored = weakref.WeakValueDictionary[tuple[Series, int], Run]()

    @property
    def steps(self) -> Steps:
        return self._steps or Steps(self.call_buffer, self.differences)

    @contextmanager
    def frozen(self) -> Iterator[Steps]:
        """Within it, `steps` stays one view, with the same objects for the same runs."""
        outer, self._steps = self._steps, self.steps
        try:
            yield self._steps
        finally:
            self._steps = outer

    def __iter__(self) -> Iterator[Run]:
        return (self.run_of(entry) for entry in self.steps.kept if entry.operations)

    def graph_of(self, trace: Trace) -> Graph | None:
        """Build the graph of a transformation outside jit from the operations of its run."""
        kept = (x for x in self.steps.kept if x.trace is trace and x.operations and not x.is_call)
        return next((self.run_of(entry).graph for entry in kept), None)

    def series_of(self, trace: Trace) -> Series | None:
        """The runs that a trace is one of, or was made for."""
        series = self.call_buffer.functions.series
        found = (x for x in [*series.values()] if any(y.trace is trace for y in x.functions))
        return next(found, series.get((trace.kind, trace.name, trace.location)))

    def of(self, trace: Trace, step: int | None = None, progress: Progress = silent) -> Run:
        """A run of a trace's function, with its inputs. It raises `NotReplayableError`."""
        with self.frozen():
            entry = self.entry_of(trace, step)
            if not entry.operations:
                raise NotReplayableError(trace.name, _NO_OPERATIONS)
            return self.restored(entry, progress)

    def entry_of(self, trace: Trace, step: int | None = None) -> RunEntry:
        """By default that of the gravest finding about the trace, else its latest run in reach."""
        with self.frozen() as steps:
            series = self.series_of(trace)
            if series and step is not None:
                return self._entry_at(trace.name, series, step)
            at_fault = [
                x.step for x in self._log.findings if x.trace is trace and x.step is not None
            ]
            latest = [x.number for x in reversed(steps.kept) if x.trace is trace and x.operations]
            for choice in (*at_fault[:1], *latest[:1]) if series else ():
                if series and steps.is_in_reach(series, choice):
                    return steps.at(series, choice)
            if series and latest:
                reach = steps.in_reach(series)
                return self._entry_at(trace.name, series, reach[-1][-1] if reach else latest[0])
        if trace.parent:
            reason = f"it ran as a part of `{trace.parent.name}`"
            raise NotReplayableError(trace.name, reason, "Look at that function's graph instead.")
        if trace.error:
            raise NotReplayableError(
                trace.name, "it raised an error while it was traced", "Fix that first."
            )
        if series and self.call_buffer.budget and (logged := self._last_logged(series, trace)):
            return logged
        raise NotReplayableError(trace.name, "no call of it was kept")

    def _last_logged(self, series: Series, trace: Trace) -> RunEntry | None:
        rows = (self.steps.rows(x) for x in series.functions if x.trace is trace)
        last = max((int(x.steps[-1]) for x in rows if len(x.steps)), default=None)
        return None if last is None else self._entry_at(trace.name, series, last)

    def _entry_at(self, name: str, series: Series, step: int) -> RunEntry:
        steps = self.steps
        try:
            entry = steps.at(series, step)
            if missing := steps.missing(entry):
                steps.log.plan(missing.values())
        except OutOfReachError as error:
            raise self._out_of_reach(name, series, step, error) from None
        return entry

    def _out_of_reach(
        self, name: str, series: Series, step: int, error: Exception
    ) -> NotReplayableError:
        if isinstance(error, SharedError):
            return NotReplayableError(name, str(error), NEEDS_ALL_RANKS)
        reach = self.steps.in_reach(series)
        spans = [f"{x[0]:,}" + (f" to {x[-1]:,}" if len(x) > 1 else "") for x in reach]
        if len(spans) > _MOST_RANGES:
            spans[_MOST_RANGES // 2 : -_MOST_RANGES // 2] = ["…"]
        remedy = f"The steps in reach are {', '.join(spans)}." if spans else "No step is in reach."
        if isinstance(error, NoRoomError):
            remedy += " To reach more, raise max_disk_bytes in jaxinspect.record()."
        elif isinstance(error, GoneError):
            remedy += f" {error.remedy}"
        return NotReplayableError(name, f"step {step:,} is out of reach, because {error}", remedy)

    def restored(self, entry: RunEntry, progress: Progress) -> Run:
        """The run with all its inputs, by a replay if need be. It raises `NotReplayableError`."""
        key = entry.series, entry.number
        if (run := self._restored.get(key)) and not run.obstacle:
            return run
        whole = self.whole(entry, progress)
        run = self.run_of(whole)
        if whole is not entry:
            self._restored[key], run.caveat = run, self.caveat()
        return run

    def whole(self, entry: RunEntry, progress: Progress) -> RunEntry:
        try:
            return self.steps.restored(entry, progress)
        except OutOfReachError as error:
            name = entry.trace.name if entry.trace else _LOOSE
            raise self._out_of_reach(name, entry.series, entry.number, error) from None

    def with_small_inputs(self, taps: Taps, progress: Progress) -> list[RunEntry]:
        """The kept runs. Each function's first calls get back their lost keys and integers."""
        steps, stand_ins = self.steps, dict[int, Any]()
        entries = list(steps.kept)
        for number, entry in enumerate(entries):
            if (
                entry.is_call
                and entry.number < _FIRST_CALLS
                and taps.eqn_paths(entry.operations[0])
            ):
                [call] = entry.operations
                small = [
                    n for n, aval in enumerate(call.params["jaxpr"].in_avals) if _is_small(aval)
                ]
                with suppress(OutOfReachError):
                    entries[number] = steps.restored(entry, progress, small)
                pairs = zip(call.args, entries[number].operations[0].args, strict=True)
                stand_ins |= {id(old): new for old, new in pairs if old is not None}
        # The call that made one must give the same object, since dataflow is followed by identity.
        return [with_arrays(entry, lambda x: stand_ins.get(id(x), x)) for entry in entries]

    def worst_difference(self) -> Difference | None:
        return min(self.differences.values(), key=lambda x: x.is_reordering, default=None)

    def caveat(self) -> str:
        """Empty unless a replay has given other results than the program had."""
        if (difference := self.worst_difference()) is None:
            return ""
        entry, text, is_reordering = difference
        name = entry.trace.name if entry.trace else _LOOSE
        reason = f" A GPU adds in an order that varies, unless Python starts with {DETERMINISTIC}."
        return (
            f"The replay of step {entry.number:,} of `{name}` gave {text}, so the values of "
            f"later steps may differ from the run's too.{reason if is_reordering else ''}"
        )

    def run_of(self, entry: RunEntry) -> Run:
        """With the arrays that are at hand."""
        if entry.is_call:  # Made anew each time, so that it holds no large array for long.
            [call] = entry.operations
            run = Run("", call.params["jaxpr"], [*map(strong, call.args)], entry.results())
            run.is_shared = isinstance(call, SharedOperation)
        elif (known := self._eager.get(entry)) and known[0] == len(entry.operations):
            return known[1]
        else:
            run = _eager_run(entry)
            self._eager[entry] = len(entry.operations), run
        run.name = entry.trace.name if entry.trace else _LOOSE
        run.trace, run.location, run.number = entry.trace, entry.location, entry.number
        run.log, run.context = self._log, entry.context
        run.arguments = {path: strong(x) for path, x in entry.names.items()}
        run.answers = self.answers_in(entry)
        return run

    def plain_run_of(self, entry: RunEntry) -> Run:
        """A replay cannot follow a reference, so this has the jaxpr as JAX compiles it.

        A call that is given references must have gone through `Steps.on_contents`.
        """
        run = self.run_of(entry)
        if not entry.is_call:
            return run
        with replaying(run.context):
            is_plain = entry.operations[0].primitive is MUTATION
            jaxpr = run.jaxpr if is_plain else without_references(run.jaxpr)
        if jaxpr is None:
            return run
        equations = jaxprs.equations_of(jaxpr)
        if traced := run.trace and run.trace.graph:
            names = (x.name for x in traced.inputs)
            equations.names = dict(zip(equations.invars, names, strict=False))
        graph = build_graph(run.name, equations)
        return replace(run, jaxpr=jaxpr, known_graph=graph, is_rewritten=True)

    def answers_in(self, entry: RunEntry) -> RecordedResults | None:
        """What the callbacks of a run returned."""
        indices = [x.index for x in entry.operations if x.index is not None]
        return (
            self.call_buffer.callback_results.during(indices[0], indices[-1]) if indices else None
        )


def _is_small(aval: Any) -> bool:
    """A mutable array stays itself, since that is what links one call to the next."""
    return not is_ref_type(aval) and (nbytes(aval) <= SMALL_BYTES or not is_inexact(aval.dtype))


def _with_identity(array: Any) -> Any:
    """JAX 0.7 wraps a NumPy array in an object that takes no weak reference, as a tape needs."""
    is_wrapped = hasattr(array, "__array__") and not type(array).__weakrefoffset__
    return np.asarray(array) if is_wrapped and array.shape else array


def _eager_run(entry: RunEntry) -> Run:
    tape = Tape()
    tape.room = sys.maxsize
    inputs: dict[Var, Any] = {}
    seen: dict[Var, Any] = {}
    names = {tape.variable(x): path for path, x in entry.names.items() if isinstance(x, jax.Array)}
    inputs.update({var: entry.names[path] for var, path in names.items()})
    for primitive, held, params, results, source, _ in entry.operations:
        if any(x is None for x in results):  # It has lost some of its shards to a donation.
            continue
        args = [_with_identity(strong(x)) for x in held]
        atoms = [(tape.atom(arg), arg) for arg in args]
        inputs.update({x: arg for x, arg in atoms if type(x) is not Literal and x not in seen})
        tape.add(primitive, args, params, results, source)
        made = [(tape.atom(result), result) for result in results]
        seen.update({x: array for x, array in made if type(x) is not Literal and x not in inputs})
    outputs = {tape.atom(array): array for array in entry.results() if isinstance(array, jax.Array)}
    outputs = {var: x for var, x in outputs.items() if type(var) is not Literal and var in seen}
    jaxpr = building.closed_over("eager", list(inputs), tape.eqns, list(outputs))
    return Run("", jaxpr, [*inputs.values()], [*outputs.values()], seen=seen, names=names)
