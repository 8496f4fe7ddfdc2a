"""`Recording.timeline`, and its text."""

from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property
from os import PathLike
from pathlib import Path
from typing import Any

from ..model import Location
from ..model.text import for_stdout, printable
from ..model.timeline import Activity, HostTime, Kind, StepTimes, merged
from ..model.timings import precise
from . import units
from .perfetto import trace_events
from .rows import Rows
from .tables import largest_part, table

_MOST_LINES = 10
_SAMPLING_ERROR = 0.05
_TYPICAL_SPREAD = 1.5
"""Steps that take up to this many times the median make up the typical one."""


@dataclass(frozen=True, slots=True)
class LineTime:
    """The time that one line spent on one kind of work."""

    location: Location
    seconds: float
    kind: Kind

    def __repr__(self) -> str:
        return f"<{self.kind} at {self.location}: {units.duration(self.seconds)}>"


class _Breakdown:
    def __init__(self, parts: Sequence[Activity], seconds: float) -> None:
        self._parts = parts
        self.seconds = seconds
        """The wall time."""

    @property
    def by_kind(self) -> dict[Kind, float]:
        """The seconds of each kind of work. They add up to the wall time."""
        return HostTime(0, list(self._parts)).by_kind()

    @property
    def by_line(self) -> list[LineTime]:
        """A row for each kind of work on each of your lines, the slowest first."""
        rows = [LineTime(x.location, x.seconds, x.kind) for x in self._parts if x.location]
        return Rows(rows, lambda shown: _lines_text(shown, self.seconds))

    @property
    def overhead_s(self) -> float:
        """What recording took. It is in `by_kind`, and on none of your lines."""
        return sum(x.seconds for x in self._parts if x.spent_by == "jaxinspect")

    @property
    def paused_s(self) -> float:
        """The time in a debugger. It counts as "python", and is on none of your lines."""
        return sum(x.seconds for x in self._parts if x.spent_by == "debugger")

    @property
    def unattributed_s(self) -> float:
        """The program's time during which none of your code was on the stack."""
        return sum(x.seconds for x in self._parts if x.spent_by == "program" and not x.location)

    def _tables(self) -> list[str]:
        kinds = sorted(self.by_kind.items(), key=lambda item: -item[1])
        rows = [(kind, *_amount(x, self.seconds)) for kind, x in kinds if x > 0]
        rest = {
            "in jaxinspect": self.overhead_s,
            "in a debugger": self.paused_s,
            "outside your code": self.unattributed_s,
        }
        others = ", ".join(f"{units.duration(x)} {where}" for where, x in rest.items() if x > 0)
        lines = _lines_text(self.by_line[:_MOST_LINES], self.seconds)
        lines += f"\nOn no line: {others}." if others else ""
        return [table(("kind", "time", "share"), rows, "No time passed."), lines]

    def _repr_pretty_(self, printer: Any, _cycle: bool) -> None:
        printer.text(str(self))


class Step(_Breakdown):
    """One turn of the main loop: from the return of one call of `name` to that of the next."""

    def __init__(self, name: str, number: int, seconds: float, parts: Sequence[Activity]) -> None:
        super().__init__(parts, seconds)
        self.name = name
        self.number = number
        """The call that ends it, from 0, as `Recording.program` takes it."""

    @for_stdout
    def __str__(self) -> str:
        return "\n\n".join([repr(self)[1:-1], *self._tables()])

    def __repr__(self) -> str:
        return printable(f"<Step {self.number:,} of {self.name}: {precise(self.seconds)}>")


class Timeline(_Breakdown):
    """A recording's wall time, split by kind of work and by your line. It prints as two tables.

        print(recording.timeline)
        recording.timeline.by_line[0].location

    It is that of the thread which began the recording, estimated from samples of its stack.
    """

    def __init__(self, host: HostTime) -> None:
        super().__init__(merged(host.activities), host.seconds)
        self._host = host
        self.samples = host.samples
        """How many samples it rests on."""

    @property
    def device_busy_s(self) -> float | None:
        """For how long a device had unfinished work. None if no result was there to ask."""
        if all(x == "unknown" for x in self._host.device):
            return None
        return sum(x.end - x.start for x in self._host.stretches() if x.device == "busy")

    @cached_property
    def typical_step(self) -> Step | None:
        """The step with the median time, split as such steps are on average. None with no loop."""
        if (steps := self._host.steps) is None:
            return None
        longest = _TYPICAL_SPREAD * steps.seconds[steps.typical()]
        alike = [n for n, seconds in enumerate(steps.seconds) if seconds <= longest]
        return self._step(steps, steps.typical(), alike)

    @cached_property
    def slowest_step(self) -> Step | None:
        """The slowest step after the first call. None with no loop."""
        if (steps := self._host.steps) is None:
            return None
        return self._step(steps, steps.slowest(), [steps.slowest()])

    def _step(self, steps: StepTimes, position: int, measured: list[int]) -> Step:
        parts, seconds = self._host.within(map(steps.window, measured)), steps.seconds[position]
        total = sum(x.seconds for x in parts)
        for part in parts:
            part.seconds *= seconds / total
        return Step(steps.trace.name, steps.numbers[position], seconds, parts)

    def to_trace(self) -> str:
        """Its lanes as JSON in the Trace Event Format, which Perfetto opens."""
        return trace_events(self._host)

    def save_trace(self, path: str | PathLike[str]) -> None:
        """Write `to_trace()` to a file."""
        Path(path).write_text(self.to_trace(), encoding="utf-8")

    @for_stdout
    def __str__(self) -> str:
        heading = f"{units.duration(self.seconds)}, from {units.count(self.samples, 'sample')}."
        if (busy := self.device_busy_s) is not None:
            heading += f" The device was busy for {self._busy_share(busy)} of it."
        if (typical := self.typical_step) and (slowest := self.slowest_step):
            heading += printable(
                f" A step of {typical.name} takes {precise(typical.seconds)}, and the "
                f"slowest, step {slowest.number:,}, took {precise(slowest.seconds)}."
            )
            heading += f" {ahead}" if (ahead := running_ahead_text(self._host)) else ""
        return "\n\n".join([heading, *self._tables()])

    def _busy_share(self, busy: float) -> str:
        """A device works on a call while it is being sent, when no result can be asked yet."""
        unsure = sum(
            x.end - x.start - x.overhead
            for x in self._host.stretches()
            if x.device != "busy" and x.activity.spent_by == "program"
            if x.activity.kind in ("dispatch", "eager")
        )
        least, most = (units.percent(x, self.seconds) for x in (busy, busy + unsure))
        is_range = least != most and unsure > min(busy, _SAMPLING_ERROR * self.seconds)
        return f"{least[:-1]} to {most}" if is_range else least

    def __repr__(self) -> str:
        return f"<Timeline: {largest_part(self._host) or units.duration(self.seconds)}>"


def paced_step_s(timeline: Timeline) -> float | None:
    """The time of a typical step, with its share of later waits if the host runs ahead."""
    typical = timeline.typical_step
    return timeline._host.paced_step_s() or (typical.seconds if typical else None)


def running_ahead_text(host: HostTime) -> str:
    if (seconds := host.paced_step_s()) is None:
        return ""
    return f"The host runs ahead. With its share of the waits, a step takes {precise(seconds)}."


def _amount(seconds: float, whole: float) -> tuple[str, str]:
    return units.duration(seconds), units.percent(seconds, whole)


def _lines_text(lines: Sequence[LineTime], whole: float) -> str:
    rows = [
        (str(x.location), x.kind, *_amount(x.seconds, whole), units.shorten(x.location.text, 60))
        for x in lines
    ]
    return table(("line", "kind", "time", "share", ""), rows, "No sample fell on your code.")
