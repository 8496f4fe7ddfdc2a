"""What was measured on a device: the stages of a call, and the time of each operation."""

import json
from dataclasses import dataclass, field
from os import PathLike
from pathlib import Path
from typing import Any, cast

from .events import Trace
from .location import Location
from .text import for_stdout, printable

_ROWS_PRINTED = 10


def precise(seconds: float) -> str:
    """A duration to three figures."""
    seconds = float(f"{seconds:.3g}")
    scale, unit = (1, "s") if seconds >= 1 else (1e3, "ms") if seconds >= 1e-3 else (1e6, "µs")
    scaled = seconds * scale
    return f"{scaled:.{(scaled < 100) + (scaled < 10)}f} {unit}"


@dataclass(frozen=True, slots=True)
class Spread:
    """The seconds that repeats of one stage took. Half of them lie between `low` and `high`."""

    median: float
    low: float
    high: float
    count: int

    @for_stdout
    def __str__(self) -> str:
        return f"{precise(self.median)} ± {precise((self.high - self.low) / 2)}"

    def __repr__(self) -> str:
        return f"<Spread {self}>"


@dataclass(eq=False, repr=False)
class Timing:
    """One function on one device, stage by stage, as `Program.time` measures it.

    `run_s` is the median time of a call whose arguments are on the device already. `total_s` adds
    both transfers, and is what `speed_up` compares.
    """

    name: str
    device: str
    trace_s: float
    """Tracing the recorded equations and lowering them. Your Python is not run again."""
    compile_s: float
    first_run_s: float
    transfer_in: Spread
    run: Spread
    transfer_out: Spread
    bytes_in: int = 0
    bytes_out: int = 0
    baseline: str = ""
    """The device that it is compared with. Empty for the first device of a comparison."""
    speed_up: float | None = None
    """The baseline's `total_s` over this one's."""
    difference: float | None = None
    """The largest absolute difference from the baseline's results."""
    notes: list[str] = field(default_factory=list)
    trace: Trace | None = None

    @property
    def run_s(self) -> float:
        """The median time of a call."""
        return self.run.median

    @property
    def total_s(self) -> float:
        """One call from the host's arrays to the host's arrays."""
        return self.transfer_in.median + self.run.median + self.transfer_out.median

    def __repr__(self) -> str:
        return printable(f"<Timing {self.name} on {self.device}: {precise(self.run_s)}>")


@dataclass(frozen=True, slots=True)
class Operation:
    """One instruction of the optimised HLO, such as a fusion, with its time in one run."""

    name: str
    kind: str
    seconds: float
    calls: float
    nodes: tuple[int, ...]
    """The nodes that share its time. Empty if it is unattributed."""
    line: int | None = None
    """Its line in `Profile.hlo`, from 0."""

    def __repr__(self) -> str:
        return printable(f"<Operation {self.name}: {precise(self.seconds)}>")


@dataclass(frozen=True, slots=True)
class Share:
    """The time of a source line or of a box, in one run."""

    name: str
    seconds: float
    backward_s: float
    """How much of it the backward pass takes."""
    shared_s: float
    """How much of it is an estimated part of fusions that also do other work."""
    node: int
    """Its slowest node."""
    location: Location | None

    def __repr__(self) -> str:
        return printable(f"<Share of {self.name}: {precise(self.seconds)}>")


@dataclass(frozen=True, slots=True)
class Span:
    """One event of a profiled run, in seconds from that run's start."""

    name: str
    track: str
    start: float
    seconds: float
    label: str = ""


@dataclass(eq=False, repr=False)
class Profile:
    """Where one run of a compiled program spends its time, as JAX's profiler measured it.

        profile = program.profile()
        slowest = profile.by_line[0]
        print(slowest.location, slowest.seconds)

    It prints as a table of your slowest lines.
    """

    name: str
    device: str
    compile_s: float
    run_s: float
    """The median time of a call, with the profiler off."""
    by_node: dict[int, float]
    unattributed_s: float
    """The time of operations that stem from no node."""
    shared_by_node: dict[int, float] = field(default_factory=dict)
    """How much of `by_node` is an estimated part of a fusion."""
    by_line: list[Share] = field(default_factory=list)
    by_box: list[Share] = field(default_factory=list)
    by_phase: dict[str, float] = field(default_factory=dict)
    operations: list[Operation] = field(default_factory=list)
    flops: float | None = None
    bytes_accessed: float | None = None
    peak_bytes: int | None = None
    hlo: str = ""
    spans: list[Span] = field(default_factory=list)
    notes: list[str] = field(default_factory=list)
    trace: Trace | None = None

    # A `Roofline`. It is saved in a section of its own, so it is no field.
    _roofline = cast(Any, None)

    @property
    def roofline(self) -> Any:
        """A `Roofline`, with each box's rates against the device's limits. None if not measured."""
        return self._roofline

    @property
    def operations_s(self) -> float:
        """It exceeds `run_s` where operations run side by side."""
        return sum(self.by_node.values()) + self.unattributed_s

    def to_trace(self) -> str:
        """One profiled run as JSON in the Trace Event Format, which Perfetto opens."""
        tracks = {name: n for n, name in enumerate(dict.fromkeys(x.track for x in self.spans), 1)}
        names = [("process_name", 0, f"{self.name} on {self.device}")]
        names += [("thread_name", number, name) for name, number in tracks.items()]
        events: list[dict[str, object]] = [
            {"ph": "M", "pid": 1, "tid": track, "name": what, "args": {"name": name}}
            for what, track, name in names
        ]
        events += [
            {"ph": "X", "pid": 1, "tid": tracks[x.track], "name": x.label or x.name}
            | {"ts": x.start * 1e6, "dur": x.seconds * 1e6, "args": {"operation": x.name}}
            for x in self.spans
        ]
        return json.dumps({"displayTimeUnit": "ns", "traceEvents": events})

    def save_trace(self, path: str | PathLike[str]) -> None:
        """Write `to_trace()` to a file."""
        Path(path).write_text(self.to_trace(), encoding="utf-8")

    @for_stdout
    def __str__(self) -> str:
        def row(seconds: float, text: str, is_shared: bool = False) -> str:
            part = seconds / self.operations_s if seconds else 0
            return f"{precise(seconds):>9} {part:4.0%} {'~' if is_shared else ' '} {text}"

        shown, rest = self.by_line[:_ROWS_PRINTED], self.by_line[_ROWS_PRINTED:]
        lines = [
            f"{self.name} on {self.device}: {precise(self.run_s)} a run, "
            f"{precise(self.compile_s)} to compile"
        ]
        for x in shown:
            text = f"{x.name}  {x.location.text}" if x.location else x.name
            lines.append(row(x.seconds, text.strip()[:84], x.shared_s > 0))
        if rest:
            lines.append(row(sum(x.seconds for x in rest), f"{len(rest)} more of your lines"))
        lines.append(row(self.unattributed_s, "unattributed"))
        if any(x.shared_s for x in shown):
            lines.append("~ includes an estimated share of operations fused with other lines")
        return "\n".join(map(printable, lines + self.notes))

    def _repr_pretty_(self, printer: Any, _cycle: bool) -> None:
        printer.text(str(self))

    def __repr__(self) -> str:
        return printable(f"<Profile {self.name} on {self.device}: {precise(self.run_s)}>")
