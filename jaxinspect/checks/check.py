"""What every kind of finding is built on."""

from collections import Counter
from collections.abc import Iterable, Mapping
from dataclasses import dataclass
from typing import ClassVar

from ..execute.runs import Runs
from ..execute.taps import Taps
from ..hooks.hub import Installer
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
        self.unchecked: dict[str, int] = {}
        """What its last look left out, as in `Log.unchecked`."""

    def findings(self) -> Iterable[Finding]:
        """Those that cost little to see. It may be called at any time, and runs no JAX program."""
        return ()

    def diagnose(self, progress: Progress) -> Iterable[Finding]:
        """All of this kind, in place of `findings`, with those that need a replay."""
        return self.findings()

    def count_unread(self, what: str, taps: Taps, found: Iterable[Finding]) -> None:
        """For a check that reads the kept runs alone: count the others, and mark its own counts."""
        entries = [entry for entry in self.runs.steps.kept if entry.operations]
        kept = Counter(entry.series for entry in entries)
        firsts = {x.series: x for x in reversed(entries) if x.series.count > kept[x.series]}
        missed = [x for x in firsts.values() if any(map(taps.routes, x.operations))]
        count = sum(x.series.count - kept[x.series] for x in missed) + len(taps.incomplete)
        self.unchecked = {what: count}
        for finding in found:
            finding.is_lower_bound = count > 0
