"""The compiled programs of a recording, which its checks, its panel and its `Program`s share."""

from collections import deque
from collections.abc import Iterator
from dataclasses import replace
from weakref import WeakSet

from ..capture.kernels import Kernel
from ..execute.recorded_programs import stage_recorded
from ..execute.runs import NotReplayableError, Run, Runs
from ..hooks.executables import is_opaque
from ..jaxpr.jaxprs import ClosedJaxpr
from ..jaxpr.jit_options import JitOptions
from ..model import Log, Trace
from ..recorder.entries import RunEntry
from ..recorder.jit_requests import JitRequests
from ..transforms.staging import Staged
from .programs import CompiledProgram

_MOST_KEPT = 4


class RecordedPrograms:
    def __init__(self, log: Log, runs: Runs, requests: JitRequests) -> None:
        self._log, self._runs, self.requests = log, runs, requests
        self._known = WeakSet[CompiledProgram]()
        self._latest = deque[CompiledProgram](maxlen=_MOST_KEPT)
        """Those that were compiled last. An executable and its HLO can be large."""
        self.inspected: tuple[Trace, CompiledProgram] | None = None
        """For the diagnosis of a `Program`, which no jit was asked for."""

    def get(self, trace: Trace, jaxpr: ClosedJaxpr, options: JitOptions) -> CompiledProgram:
        """The one for a jaxpr of this trace. It compiles only when it is read."""
        own = None if is_opaque(jaxpr) else jaxpr
        for known in self._known:
            if known.trace is trace and known.jaxpr is own and known.options == options:
                return known
        given = None if own else next((x.compiled for x in self._kernels(trace)), None)
        if not (own or given):
            remedy = "Pass it by hand: `jaxinspect.inspect(function, *args)`."
            raise NotReplayableError(trace.name, "JAX no longer has its jaxpr", remedy)
        run = Run(trace.name, jaxpr, (), trace=trace)
        program = CompiledProgram(trace.name, own, lambda: run.graph, options, given, trace)
        program.on_compiled, program.log = self._latest.append, self._log
        self._known.add(program)
        return program

    def stage(self, wanted: Trace | str, step: int | None) -> tuple[Staged, RunEntry | None, Trace]:
        """As `stage_recorded`, with the options that the call had."""
        with self._runs.frozen():
            staged, entry, trace = stage_recorded(self._log, self._runs, wanted, step)
        options = self.requests.options_of(trace, entry)
        return replace(staged, options=options) if options else staged, entry, trace

    def of(self, trace: Trace, step: int | None = None) -> CompiledProgram:
        """That of one call of a function, without a replay. It raises `NotReplayableError`."""
        staged, entry, own = self.stage(trace, step)
        if not (own in self.requests.by_trace or (entry and entry.is_call)):
            remedy = "Put it under `jax.jit`, or pass it to `jaxinspect.inspect`."
            raise NotReplayableError(
                trace.name, "it ran outside jit, one operation at a time", remedy
            )
        return self.get(own, staged.jaxpr, staged.options)

    def all(self) -> Iterator[tuple[Trace, CompiledProgram | None]]:
        """One for each executable of the user's jitted functions. None where its jaxpr is gone."""
        if self.inspected:
            yield self.inspected
        for trace, requests in [*self.requests.by_trace.items()]:
            for number, request in enumerate(requests):
                if all(x.options != request.options for x in requests[:number]):
                    jaxpr = request.jaxpr() or self._held_jaxpr(trace)
                    yield trace, self.get(trace, jaxpr, request.options) if jaxpr else None

        for trace in self._only_called():
            try:
                yield trace, self.of(trace)
            except NotReplayableError:
                yield trace, None

    def _only_called(self) -> list[Trace]:
        """The executables that were compiled ahead of time, and before the recording."""
        every = [
            x for y in [*self._runs.call_buffer.functions.series.values()] for x in y.functions
        ]
        called = (x.trace for x in every if x.kernel and x.kernel.compiled)
        return [x for x in dict.fromkeys(called) if x not in self.requests.by_trace]

    def _held_jaxpr(self, trace: Trace) -> ClosedJaxpr | None:
        """The call log keeps a copy of a jaxpr whose constants were too large to hold."""
        held = (x.held_params() for x in self._kernels(trace))
        return next((x["jaxpr"] for x in held if x), None)

    def _kernels(self, trace: Trace) -> list[Kernel]:
        series = self._runs.series_of(trace)
        return (
            [x.kernel for x in series.functions if x.trace is trace and x.kernel] if series else []
        )
