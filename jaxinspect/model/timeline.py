"""Where the wall time of a recording went."""

from bisect import bisect_right
from collections import defaultdict
from collections.abc import Iterable, Iterator
from dataclasses import dataclass, field
from itertools import chain, takewhile
from typing import Literal, NamedTuple, get_args

from .events import Trace
from .location import Location

Kind = Literal["tracing", "compiling", "dispatch", "eager", "waiting", "transfer", "python"]
KINDS: tuple[Kind, ...] = get_args(Kind)
Payer = Literal["program", "jaxinspect", "debugger"]
DeviceState = Literal["busy", "idle", "unknown"]
Window = tuple[float, float]
_WELL_AHEAD = 1.5


@dataclass(eq=False, slots=True)
class Activity:
    """One kind of work at one line, and its time over the whole recording."""

    kind: Kind
    location: Location | None
    seconds: float = 0.0
    spent_by: Payer = "program"
    """Only the program's own time has a location."""
    loops: tuple[Location, ...] = ()
    """For eager operations, the Python loops around them, outermost first."""
    is_queued: bool = False
    """Whether it only waits on a queue: the device's, which is full, or another thread's."""


@dataclass(eq=False, slots=True)
class StepTimes:
    """The turns of the main loop. A step lasts from the return of one call to that of the next."""

    trace: Trace
    count: int
    numbers: list[int]
    """Of the steps that are listed: all of a short run, or the slowest and every nth."""
    starts: list[float]
    seconds: list[float]

    def slowest(self) -> int:
        """Its position in the lists."""
        return max(range(len(self.seconds)), key=self.seconds.__getitem__)

    def typical(self) -> int:
        """The position of the step with the median time."""
        order = sorted(range(len(self.seconds)), key=self.seconds.__getitem__)
        return order[(len(order) - 1) // 2]

    def window(self, position: int) -> Window:
        return self.starts[position], self.starts[position] + self.seconds[position]


class Stretch(NamedTuple):
    start: float
    end: float
    activity: Activity
    overhead: float
    """The seconds of it that went to recording, and not to `activity`."""
    device: DeviceState


@dataclass(eq=False, slots=True)
class HostTime:
    """What the thread that began a recording did. The last four lists describe its stretches."""

    samples: int
    activities: list[Activity]
    """Their seconds add up to the wall time."""
    steps: StepTimes | None = None
    ends: list[float] = field(default_factory=list)
    """Each stretch starts where the one before ends, and the first at 0."""
    doing: list[Activity] = field(default_factory=list)
    overheads: list[float] = field(default_factory=list)
    device: list[DeviceState] = field(default_factory=list)

    @property
    def seconds(self) -> float:
        return sum(x.seconds for x in self.activities)

    def seconds_of(self, payer: Payer) -> float:
        return sum(x.seconds for x in self.activities if x.spent_by == payer)

    def by_kind(self, payer: Payer | None = None) -> dict[Kind, float]:
        totals = dict.fromkeys(KINDS, 0.0)
        for activity in self.activities:
            totals[activity.kind] += activity.seconds if payer in (None, activity.spent_by) else 0
        return totals

    def stretches(self, window: Window = (0.0, float("inf"))) -> Iterator[Stretch]:
        """Those that overlap a window of time, cut to fit it."""
        for n in range(bisect_right(self.ends, window[0]), len(self.ends)):
            whole = self.ends[n - 1] if n else 0.0, self.ends[n]
            start, end = max(whole[0], window[0]), min(whole[1], window[1])
            if start >= window[1]:
                return
            if end > start:
                overhead = self.overheads[n] * (end - start) / (whole[1] - whole[0])
                yield Stretch(start, end, self.doing[n], overhead, self.device[n])

    def paced_step_s(self) -> float | None:
        """The median step with its share of all waits. None unless the host runs well ahead."""
        if (steps := self.steps) is None:
            return None
        median = steps.seconds[steps.typical()]
        quick = (steps.window(n) for n, x in enumerate(steps.seconds) if x <= median)
        parts = [x for window in quick for x in self.stretches(window)]
        if _seconds(x for x in parts if x.device == "busy") <= _seconds(parts) / 2:
            return None
        own = median * (1 - _waited(parts) / _seconds(parts))
        loop = steps.starts[0], steps.window(-1)[1]
        after = takewhile(lambda x: x.device != "idle", self.stretches((loop[1], float("inf"))))
        paced = own + _waited(chain(self.stretches(loop), after)) / steps.count
        return paced if paced > _WELL_AHEAD * median else None

    def within(self, windows: Iterable[Window]) -> list[Activity]:
        """The activities of these windows of time, with their seconds there, the longest first."""
        parts = []
        for window in windows:
            for start, end, x, overhead, _ in self.stretches(window):
                parts.append(Activity(x.kind, x.location, end - start - overhead, x.spent_by))
                parts.append(Activity(overhead_kind(x.kind), None, overhead, "jaxinspect"))
        return merged(parts)


def _seconds(stretches: Iterable[Stretch]) -> float:
    return sum(x.end - x.start for x in stretches)


def _waited(stretches: Iterable[Stretch]) -> float:
    return _seconds(x for x in stretches if x.activity.kind == "waiting")


def merged(activities: Iterable[Activity]) -> list[Activity]:
    """One activity for each kind of work at each line, the longest first."""
    totals = defaultdict[tuple[Kind, Location | None, Payer], float](float)
    for x in activities:
        totals[x.kind, x.location, x.spent_by] += x.seconds
    rows = [Activity(kind, at, x, payer) for (kind, at, payer), x in totals.items() if x > 0]
    return sorted(rows, key=lambda x: -x.seconds)


def overhead_kind(beside: Kind) -> Kind:
    """The kind that recording counts as: that of the work which is being recorded."""
    return beside if beside in ("tracing", "compiling", "eager") else "dispatch"
