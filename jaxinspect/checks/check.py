"""The interface that every check implements."""

from collections.abc import Iterable, Iterator
from dataclasses import dataclass, replace
from typing import ClassVar

from ..compiled.recorded import RecordedPrograms
from ..execute.runs import Runs
from ..execute.taps import Taps, Unread
from ..model import Finding
from ..model.progress import Progress
from ..recorder.alive_arrays import AliveSampler
from ..recorder.log_writer import LogWriter
from ..recorder.traces import Traces
from .coverage import count_unkept


@dataclass(frozen=True)
class Evidence:
    """What one recording has gathered. Checks read it, and never write to it."""

    writer: LogWriter
    traces: Traces
    runs: Runs
    compiled: RecordedPrograms
    alive: AliveSampler


@dataclass(frozen=True)
class Unchecked:
    """Something that a check did not look at, and in how many calls. See `Log.unchecked`."""

    what: str
    calls: int


Outcome = Finding | Unchecked


class Check:
    """Looks for one kind of fault in one recording.

    To add a kind, subclass this in a module of its own and list it in `diagnosis.CHECKS`:

        class DeepNesting(Check):
            kind = "deep-nesting"

            def findings(self):
                for trace in self.log.traces:
                    if trace.depth == 10:
                        words = "Deep nesting", "Ten traces enclose this one.", "Flatten them."
                        yield Finding(self.kind, "note", trace.location, *words, cause="too-deep")

    A check reads the log and the runs, keeps whatever state it needs, and changes nothing else.
    A method that is marked with `events.handles` is called for that event, after the recorder's.
    """

    kind: ClassVar[str]

    def __init__(self, evidence: Evidence) -> None:
        self.log = evidence.writer.log
        self.sites = evidence.writer.sites
        self.traces = evidence.traces
        self.runs = evidence.runs
        self.compiled = evidence.compiled

    def findings(self) -> Iterable[Outcome]:
        """Return what can be seen without a replay. Called at any time; runs no JAX program."""
        return ()

    def diagnose(self, progress: Progress) -> Iterable[Outcome]:
        """Return all findings of this kind, with those that need a replay. Replaces `findings`."""
        return self.findings()

    def with_coverage(self, what: str, taps: Taps, found: Iterable[Finding]) -> Iterator[Outcome]:
        """For a check that taps only the kept runs: add the count of the calls that it missed."""
        count = count_unkept(self.runs, taps.eqn_paths) + len(taps.incomplete)
        yield from (replace(finding, is_lower_bound=count > 0) for finding in found)
        yield Unchecked(f"the {what} in", count)

    def unread_note(self, what: str, taps: Taps) -> Iterator[Finding]:
        """Yield a note if the taps could not read some operands."""
        if taps.unread is None:
            return
        title = f"Some {what} were not checked"
        message = f"{title}, because {taps.unread.value}."
        if taps.unread is Unread.CALLBACK:
            remedy = "Return them, and check them yourself."
        else:
            remedy = "To check them, call `jaxinspect.inspect(function, *args).diagnose()`."
        yield Finding(self.kind, "note", None, title, message, remedy, cause="not-checked")
