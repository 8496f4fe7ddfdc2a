"""The half of a recording that needs JAX: listening, checking and replaying."""

from .diagnose.check import Evidence
from .diagnose.diagnosis import Diagnosis
from .execute.frames import UnavailableError
from .execute.runs import Run, Runs
from .model import Finding, Log, Trace
from .model.progress import Progress, silent
from .recorder.ledger import Limits
from .recorder.recorder import Recorder


class Live:
    """A recording that was made in this process. One that was loaded from a file has only a log."""

    def __init__(self, log: Log, limits: Limits) -> None:
        self._log = log
        self._recorder = recorder = Recorder(log, limits)
        self.runs = Runs(recorder.journal, log, recorder.templates.by_trace)
        self._diagnosis = Diagnosis(Evidence(recorder.ledger, recorder.traces, self.runs))
        for check in self._diagnosis.checks:
            recorder.attach(check, check.hooks)
        self.is_recording = False

    def start(self) -> None:
        self._recorder.start()
        self.is_recording = True

    def stop(self, error: BaseException | None) -> None:
        self.is_recording = False
        self._diagnosis.forget()
        self._recorder.stop(error)

    def findings(self) -> list[Finding]:
        """Bring the log's findings up to date, without a replay."""
        if self.is_recording:
            self._diagnosis.forget()
        self._log.findings = self._diagnosis.findings()
        self._log.unchecked = self._diagnosis.unchecked()
        return self._log.findings

    def diagnose(self, progress: Progress) -> list[Finding]:
        if self.is_recording:
            self._diagnosis.forget()
        self._log.findings = self._diagnosis.diagnose(progress)
        self._log.unchecked = self._diagnosis.unchecked()
        self._log.is_diagnosed = not self.is_recording
        return self._log.findings

    def run_of(self, trace: Trace, step: int | None = None, progress: Progress = silent) -> Run:
        """By default a finding's run, or the latest. It raises `NotReplayableError`."""
        return self.runs.of(trace, step, progress)


def diagnose_run(run: Run, progress: Progress) -> list[Finding]:
    """Diagnose a program as a recording that held just this run. It raises `NotReplayableError`."""
    frame = run.frame()
    if run.trace is None:
        run.trace = Trace(0, run.name, "inspect", None, run.location, _graph=run.graph)
    outputs = []
    for value in frame.body.outputs:
        try:
            outputs.append(frame.value(value))
        except UnavailableError:
            outputs.append(None)
    live = Live(Log([run.trace]), Limits())
    live.runs.journal.add_call_of(run.trace, run.jaxpr, run.inputs, outputs)
    return live.diagnose(progress)
