"""What every kind of finding is built on."""

from collections.abc import Iterable, Mapping
from dataclasses import dataclass
from typing import ClassVar

from ..compat.hub import Installer
from ..execute.runs import Runs
from ..model import Finding
from ..model.progress import Progress
from ..recorder.ledger import Ledger
from ..recorder.traces import Traces


@dataclass(frozen=True)
class Evidence:
    """What one recording has gathered."""

    ledger: Ledger
    traces: Traces
    runs: Runs


class Check:
    """Looks for one kind of fault in one recording.

    A method `on_<event>` hears that event of `compat`, after the recorder has. Two more are
    `on_resolved(callee)`, at an executable's first fast-path hit, and `on_ended(error)`.
    """

    kind: ClassVar[str]
    hooks: ClassVar[Mapping[str, Installer]] = {}
    """Hooks that only this check needs, each under the name of what is missed without it."""

    def __init__(self, evidence: Evidence) -> None:
        self.log = evidence.ledger.log
        self.sites = evidence.ledger.sites
        self.traces = evidence.traces
        self.runs = evidence.runs

    def findings(self) -> Iterable[Finding]:
        """Those that cost little to see. It may be called at any time, and runs no JAX program."""
        return ()

    def diagnose(self, progress: Progress) -> Iterable[Finding]:
        """All of this kind, in place of `findings`, with those that need a replay."""
        return self.findings()
