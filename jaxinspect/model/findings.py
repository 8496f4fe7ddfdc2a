"""A finding, and the order in which findings are shown."""

from collections.abc import Container, Iterable
from dataclasses import dataclass, field, replace
from typing import Literal, get_args

from .events import Trace
from .graph import Phase
from .location import Location
from .processes import ranks_text
from .text import for_stdout, printable

Severity = Literal["error", "warning", "note"]
SEVERITIES: tuple[Severity, ...] = get_args(Severity)
"""The most severe first."""
STOPPED = "stopped-by-jax"
"""The cause of a finding that only repeats an error of JAX's."""
TIMED_KINDS = frozenset({"host-sync", "eager-loop", "both-branches"})
"""Whether these are found depends on the speed of the machine."""


@dataclass(eq=False, slots=True)
class Finding:
    """A fault, with your line and what to do about it. It prints with all of that.

        for finding in recording.diagnose():
            print(finding)

    A program can rely on `kind`, `cause`, `severity` and `location`. The wording is for people.
    """

    kind: str
    severity: Severity
    location: Location | None
    title: str
    message: str
    """What happened, and with which values. It reads whole without the title."""
    remedy: str
    phase: Phase | None = None
    trace: Trace | None = None
    node: int | None = None
    """The id of the node at fault, in the graph of `trace`."""
    path: tuple[int, ...] = ()
    """The nodes that the fault passes through, in the order that values flow."""
    details: dict[str, str] = field(default_factory=dict)
    """More than the message has room for, such as each operand."""
    related: dict[str, Location] = field(default_factory=dict)
    """Other lines, by their part in the fault, such as `first use`."""
    count: int = 1
    """How many repeats it stands for."""
    module: str = ""
    """The instance that ran the line, such as `model.blocks[4].attention`, where that is known."""
    library_lines: tuple[Location, ...] = ()
    """Beneath `location`, the innermost line in each installed package, the outermost first."""
    is_lower_bound: bool = False
    """Whether there may be more repeats, in calls that were not looked at."""
    step: int | None = None
    """Which call of the function of `trace` it is about, from 0."""
    loop_steps: dict[int, int] = field(default_factory=dict)
    """By node id, the step of each loop around the fault."""
    cause: str = ""
    """A fixed word for this variant of its kind, such as `unrolled-loop`. Empty in format 1."""
    subject: str = ""
    """What it is about, such as a pytree path, where one line can have several of one cause."""
    ranks: tuple[int, ...] = ()
    """In the recording of a job of several processes, those that it is about."""

    def is_at_least(self, severity: Severity) -> bool:
        """Whether it is this grave or graver. From the gravest: "error", "warning", "note"."""
        if severity not in SEVERITIES:
            raise ValueError(f"severity is {severity!r:.80}. Choose among {SEVERITIES}.")
        return SEVERITIES.index(self.severity) <= SEVERITIES.index(severity)

    @for_stdout
    def __str__(self) -> str:
        at = self.location
        heading = f"{self.severity}: {self.title}{self.on_ranks}{self._repeats}"
        lines = [heading + (f"    {at}, in {at.function}" if at else "")]
        lines[0] += f", of {self.module}" if self.module else ""
        lines += [f"    {at.text}"] if at and at.text else []
        for inner in self.library_lines:
            lines.append(f"  which calls {inner}, in {inner.function}")
            lines += [f"    {inner.text}"] if inner.text else []
        lines += [*self.message.split("\n"), *f"Fix: {self.remedy}".split("\n")]
        return "\n".join(map(printable, lines))

    @property
    def on_ranks(self) -> str:
        """What follows the title. That of a finding about ranks names them itself."""
        return f", on {ranks_text(self.ranks)}" if self.ranks and self.kind != "ranks" else ""

    @property
    def _repeats(self) -> str:
        if self.count == 1:
            return ""
        return f" (at least ×{self.count:,})" if self.is_lower_bound else f" (×{self.count:,})"

    def __repr__(self) -> str:
        return printable(f"<Finding {self.severity}, {self.kind} at {self.location}: {self.title}>")


def repeatable(findings: Iterable[Finding]) -> list[Finding]:
    """Those that any machine would find. Guards and diffs read only these."""
    return [x for x in findings if x.kind not in TIMED_KINDS]


def ranked(findings: Iterable[Finding]) -> list[Finding]:
    """Sort by severity, and fold each repeat of a fault on one line into the first."""
    folded: dict[object, Finding] = {}
    for finding in findings:
        fault = finding.kind, finding.cause, finding.subject
        key = fault, finding.severity, finding.location, finding.phase, finding.ranks
        if key in folded:
            first = folded[key]
            is_lower_bound = first.is_lower_bound or finding.is_lower_bound
            folded[key] = replace(
                first, count=first.count + finding.count, is_lower_bound=is_lower_bound
            )
        else:
            folded[key] = finding
    faults = {(x.kind, x.location) for x in folded.values()}
    return sorted(
        folded.values(), key=lambda x: (SEVERITIES.index(x.severity), _is_symptom(x, faults))
    )


def _is_symptom(finding: Finding, faults: Container[tuple[str, Location | None]]) -> bool:
    """True if another finding probably caused it, as a bad index causes the NaN that fills in."""
    if finding.kind == "nonfinite":
        return ("out-of-bounds", finding.location) in faults
    if finding.kind == "precision":  # Numbers that repeat can cancel exactly.
        return ("key-reuse", finding.location) in faults
    return finding.kind in ("runtime-check", "divergence") and finding.step is None
