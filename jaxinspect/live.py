"""The half of a recording that needs JAX: listening, checking and replaying."""

import warnings
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager

from .checks.afterwards import as_told_afterwards
from .checks.check import Evidence
from .checks.diagnosis import Diagnosis
from .checks.exceptions import shown_afterwards
from .checks.together import BLOCKED, UNBLOCK, JointDiagnosis, blocked_note, why_not
from .compiled.collectives import sharding_report
from .compiled.memory.advice import memory_of
from .compiled.meshes import spans_devices
from .compiled.programs import CompiledProgram
from .compiled.recorded import RecordedPrograms
from .execute.frames import UnavailableError
from .execute.layers import MeasuredLayers
from .execute.runs import NotReplayableError, Run, Runs
from .hooks import events
from .hooks.replaying import inspecting
from .model import Finding, Log, Trace
from .model.collectives import ShardingReport
from .model.findings import ranked
from .model.history import Curves, Layer
from .model.memory import AliveArrays, Memory
from .model.processes import STALLED_AFTER_S, Process, State
from .model.progress import Progress, silent
from .pysource.frames import counted_as_users, user_packages
from .recorder.log_writer import Limits
from .recorder.recorder import Recorder
from .replay.curves import curves_of
from .runtime import ranks


class Live:
    """A recording that was made in this process. One that was loaded from a file has only a log."""

    def __init__(self, log: Log, limits: Limits) -> None:
        self._log = log
        self._packages = user_packages()
        self._recorder = recorder = Recorder(log, limits)
        self.runs = Runs(recorder.call_buffer, log, recorder.templates.by_trace)
        self.compiled = RecordedPrograms(log, self.runs, recorder.requests)
        self._layers = MeasuredLayers(self.runs)
        evidence = Evidence(
            recorder.writer, recorder.traces, self.runs, self.compiled, recorder.alive
        )
        self._diagnosis = Diagnosis(evidence)
        for check in self._diagnosis.checks:
            recorder.listener.subscribe(check)
        # Its watcher removes itself, which would make a call skip any watcher that came after it.
        recorder.listener.subscribe(recorder.alive)
        self.is_recording = False
        self._had_unfinished = self._was_blocked = False
        self._joint: list[Finding] = []
        """What the ranks have found together, or why they could not look."""

    def start(self) -> None:
        self._recorder.start()
        self.is_recording = True

    def stop(self, error: BaseException | None) -> None:
        self.is_recording = False
        self._diagnosis.forget()
        if error:
            events.guarded(self.runs.call_buffer.process.add_error, error)
        self._recorder.stop(error)

    @contextmanager
    def _looking(self) -> Iterator[None]:
        with counted_as_users(self._packages), inspecting():
            self.catch_up()
            yield

    def catch_up(self) -> None:
        """Count and log the latest tiny calls."""
        self.runs.call_buffer.flush()

    def findings(self) -> list[Finding]:
        """Bring the log's findings up to date, without a replay."""
        return self._publish(self._diagnosis.findings)

    def diagnose(self, progress: Progress, *, may_stop_early: bool = False) -> list[Finding]:
        self._was_blocked = self._is_device_blocked()
        if self._was_blocked:
            return self.findings()
        findings = self._publish(
            lambda: self._diagnosis.diagnose(progress, may_stop_early=may_stop_early)
        )
        self._log.is_diagnosed = not (self.is_recording or self._diagnosis.lacked_memory)
        return findings

    def _is_device_blocked(self) -> bool:
        """A device works in order, so a replay would wait behind a call that another rank lacks."""
        with self._looking():
            window = self.runs.call_buffer.window
            return not ranks.poll(lambda: not window.has_unfinished(), STALLED_AFTER_S)

    def diagnose_together(self, progress: Progress) -> None:
        """Look for the line behind a NaN in a shared call, with the other ranks."""
        joint, self._joint = JointDiagnosis(self.runs, progress), []
        try:
            with self._looking():
                joint.meet()
            self._diagnosis.forget()
            seen = [*filter(self._is_shared_nan, self.findings())]
            with self._looking():
                self._joint = joint.explain(seen, lambda run: diagnose_run(run, progress).findings)
        except ranks.AloneError as error:
            self._joint = [why_not(x, error) for x in filter(self._is_shared_nan, self.findings())][
                :1
            ]

    def _is_shared_nan(self, finding: Finding) -> bool:
        is_bad = finding.kind == "nonfinite" and finding.is_at_least("warning")
        series = self.runs.series_of(finding.trace) if is_bad and finding.trace else None
        return any(x.kernel and x.kernel.is_shared for x in series.functions) if series else False

    def _with_joint(self, findings: list[Finding]) -> list[Finding]:
        """A root cause replaces the bare sightings of its NaN, and their lack of a replay."""
        if not self._joint:
            return findings
        is_explained = any(x.is_at_least("warning") for x in self._joint)
        kept = (x for x in findings if not (is_explained and self._is_shared_nan(x)))
        return ranked([*self._joint, *(x for x in kept if x.cause != "not-replayable")])

    @property
    def rank(self) -> int:
        return ranks.rank_and_size()[0]

    def idle_s(self) -> float:
        self.catch_up()
        return self.runs.call_buffer.process.idle_s()

    def process(self, state: State | None = None) -> Process:
        """Where this process stands."""
        self.catch_up()
        state = state or ("running" if self.is_recording else "ended")
        return self.runs.call_buffer.process.status(state)

    def _publish(self, run_checks: Callable[[], list[Finding]]) -> list[Finding]:
        """Run the checks and store what they return. They write to nothing themselves."""
        if self.is_recording:
            self.refresh_timeline()
        if self.is_recording or self._had_unfinished:
            self._diagnosis.forget()
        with self._looking():
            self._had_unfinished = self.runs.call_buffer.window.has_unfinished()
            findings = self._with_joint(run_checks())
            findings += [blocked_note()] if self._was_blocked else []
            # Only the first few runs outside jit keep a graph. A finding's node needs one too.
            for trace in (x.trace for x in findings if x.trace and x.node is not None):
                if not trace.has_graph and (graph := self.runs.graph_of(trace)):
                    trace._graph, trace.note = graph, ""
        self._log.findings, self._log.unchecked = findings, self._diagnosis.unchecked()
        return findings

    def refresh_timeline(self) -> None:
        with self._looking():
            self._recorder.timeline.refresh()

    def run_of(self, trace: Trace, step: int | None = None, progress: Progress = silent) -> Run:
        """By default a finding's run, or the latest. It raises `NotReplayableError`."""
        if self._is_device_blocked():
            raise NotReplayableError(trace.name, BLOCKED, UNBLOCK)
        with self._looking():
            return self.runs.of(trace, step, progress)

    def compiled_of(self, trace: Trace, step: int | None = None) -> CompiledProgram:
        """It needs no replay, and raises `NotReplayableError`."""
        with self._looking():
            return self.compiled.of(trace, step)

    def memory_reports(self) -> list[tuple[Trace, Memory | None]]:
        """Compile each executable of a jitted function. None for one whose jaxpr is gone."""
        with self._looking():
            return [(trace, memory_of(x) if x else None) for trace, x in self.compiled.all()]

    def sharding_reports(self) -> list[tuple[Trace, ShardingReport | None]]:
        """As `memory_reports`, for the executables that may be on several devices."""
        with self._looking():
            return [
                (trace, sharding_report(x) if x else None)
                for trace, x in self.compiled.all()
                if x is None or x.jaxpr is None or spans_devices(x.jaxpr, x.options)
            ]

    def alive(self) -> list[AliveArrays]:
        """What stayed alive between calls. Empty after too few calls."""
        with self._looking():
            return self._recorder.alive.report()

    def curves(self, least_calls: int = 2, of: Trace | None = None) -> list[Curves]:
        """Of each function that ran so often, or of one trace's, with its measured layers."""
        with self._looking(), self.runs.frozen() as steps:
            every = [*self.runs.call_buffer.functions.series.values()]
            every = [*filter(None, [self.runs.series_of(of)])] if of else every
            chosen = [x for x in every if x.functions and x.count >= least_calls]
            found = [curves_of(steps, series) for series in chosen]
        for series, curves in zip(chosen, found, strict=True):
            curves.layers = self._layers.known(series)
        return found

    def layers(self, trace: Trace, steps: Sequence[int] | None, progress: Progress) -> list[Layer]:
        """It raises `NotReplayableError`."""
        marked = [x.step for x in self.findings() if x.trace is trace and x.step is not None]
        with self._looking():
            return self._layers.at(trace, steps, marked[:1], progress)


def explain_afterwards(error: BaseException) -> list[Finding]:
    """Findings for the exception of code that was not recorded. Empty unless it met JAX."""
    live = Live(Log(), Limits())
    with events.unrecorded():
        live._recorder.listener.dispatch(shown_afterwards, error)
    if crash := live._recorder.listener.first_error:
        warnings.warn(f"jaxinspect had an internal error.\n{crash}", RuntimeWarning, 1)
    return as_told_afterwards(error, live.findings())


def diagnose_run(run: Run, progress: Progress, compiled: CompiledProgram | None = None) -> Log:
    """The diagnosed log of a recording that held just this run. It raises `NotReplayableError`."""
    frame = run.frame()
    if run.trace is None:
        run.trace = Trace(0, run.name, "inspect", None, run.location, _graph=run.graph)
    outputs = []
    for value in frame.body.outputs:
        try:
            outputs.append(frame.value(value))
        except UnavailableError:
            outputs.append(None)
    live = Live(log := Log([run.trace]), Limits())
    live.runs.call_buffer.add_call_of(run.trace, run.jaxpr, run.inputs, outputs)
    if compiled:
        live.compiled.inspected = run.trace, compiled
    live.diagnose(progress)
    return log
