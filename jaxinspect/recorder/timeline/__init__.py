"""Accounts for the wall time of the thread that began a recording, from samples of its stack."""

import sys
import threading
import time
from collections import Counter
from contextlib import ExitStack
from dataclasses import replace
from types import FunctionType
from typing import Any

import jax

from ...hooks import events, fastpath
from ...hooks.events import Listener, handles, recording_ended, recording_started
from ...model import Location
from ...model.timeline import Activity, DeviceState, HostTime, Kind, StepTimes, overhead_kind
from ...pysource import syntax
from ...pysource.frames import Owner, outward, owner_of
from ...pysource.functions import is_jitted_by_jax
from ...pysource.sampling import Position, Sample, Sampler, awaiting
from ..call_buffer import CallBuffer
from ..log_writer import LogWriter
from .backlog import Backlog, backlog_of
from .conversions import MOSTLY, Conversions
from .readings import Reading, StackReader, Work
from .stretches import Stretches

_MOST_READINGS = 8192
_TIDY_EVERY_S = 0.5
_MOST_UNSEEN_S = 0.25
_HOOKED = (Work.EAGER, Work.DISPATCH, Work.SENDING, Work.TRACING, Work.COMPILING)
_MOST_ASKED = 3
_KINDS: dict[Work, Kind] = {
    Work.TRACING: "tracing",
    Work.COMPILING: "compiling",
    Work.DISPATCH: "dispatch",
    Work.EAGER: "eager",
    Work.BLOCKING: "waiting",
    Work.READING: "transfer",
    Work.SENDING: "transfer",
    Work.INSPECTING: "dispatch",
}
_DEVICE: dict[Backlog, DeviceState] = {
    Backlog.NONE: "idle",
    Backlog.ONE: "busy",
    Backlog.MORE: "busy",
}

_Sample = tuple[Reading, Backlog]


class TimelineRecorder:
    """A sample stands for the time since the one before.

    The hooks are mostly too brief to be sampled: a sample that is due within one falls on the next
    call of JAX, which releases the GIL. So they time themselves, and what of that time no sample
    has seen is taken out of the samples of such calls.
    """

    def __init__(self, writer: LogWriter, call_buffer: CallBuffer, listener: Listener) -> None:
        self._writer, self._call_buffer, self._listener = writer, call_buffer, listener
        self._on_fast_path = listener.on_fast_path
        self._reader = StackReader()
        self._stretches = Stretches[_Sample]()
        self._seconds: dict[_Sample, tuple[float, float]] = {}
        """The time of each distinct sample, and the overhead beside it."""
        self._latest: _Sample = Reading(Work.INSPECTING), Backlog.UNKNOWN
        self._jit_calls: dict[tuple[int, int], Work] = {}
        """The instructions that have been seen to call the C++ dispatcher."""
        self._asked = Counter[tuple[int, int]]()
        """For any other, how often the shortcuts were dropped so that its call would be seen."""
        self._lines: dict[tuple[str, int], Location] = {}
        """One location for each line, though a lambda or a comprehension may share it."""
        self._conversions = Conversions()
        self._count, self._tidied = 0, 0.0
        self._sampler: Sampler | None = None

    @handles(recording_started)
    def on_recording_started(self, undo: ExitStack) -> None:
        self._thread = threading.get_ident()
        self._overhead = events.overhead_clock()
        self._charged = self._overhead()
        self._add(self._writer.now(), self._latest, 0.0)
        self._awaited = awaiting()
        self._outside = [(x.f_code, x.f_lasti) for x in outward(sys._getframe())]
        self._sampler = Sampler(self._take_sample, self._listener.report)
        undo.callback(self._stop)
        self._sampler.start()

    @handles(recording_ended)
    def on_recording_ended(self, _: BaseException | None) -> None:
        self._stop()
        self._call_buffer.flush()
        self._publish(self._writer.log.seconds)

    def _stop(self) -> None:
        if sampler := self._sampler:
            self._sampler = None
            sampler.stop()

    def refresh(self) -> None:
        """Bring the log's timeline up to date, from any thread."""
        if self._sampler:
            events.guarded(self._publish, self._writer.now())

    # On the sampler's thread.

    def _take_sample(self, taken: Sample) -> bool:
        now = max(self._writer.now() - taken.age, self._stretches.end)
        reading = self._reader.read(taken.stack, self._awaited)
        backlog = backlog_of(self._call_buffer)
        if backlog is Backlog.DONATED and _is_blocked(taken):
            backlog = Backlog.MORE
        if reading.call and not reading.is_overhead and reading.call not in self._jit_calls:
            self._listener.on_fast_path = self._note_caller
            self._asked[reading.call] += 1
            if self._asked[reading.call] <= _MOST_ASKED:  # Else it is no call of a jit.
                self._listener.shortcuts.clear()
        sample = reading, backlog
        if len(self._seconds) >= _MOST_READINGS and sample not in self._seconds:
            sample = Reading(reading.work, is_overhead=reading.is_overhead), backlog
        elapsed = now - self._stretches.end
        overhead = self._unseen_overhead(reading, elapsed)
        is_in_hook = reading.is_overhead or reading.work is Work.CHECKPOINTING
        self._charged += elapsed if is_in_hook else overhead
        self._charged = max(self._charged, self._overhead() - _MOST_UNSEEN_S)
        self._add(now, sample, overhead)
        self._latest, self._count = sample, self._count + 1
        if now > self._tidied + _TIDY_EVERY_S or self._stretches.is_full:
            self._tidy()
            self._tidied = now
        self._conversions.add(reading, backlog, taken)
        return self._conversions.hurry()

    def _unseen_overhead(self, reading: Reading, seconds: float) -> float:
        """How many of a sample's seconds went to the hooks instead."""
        if reading.is_overhead or not (reading.work in _HOOKED or reading.call in self._jit_calls):
            return 0.0
        return max(min(self._overhead() - self._charged, seconds), 0)

    def _add(self, end: float, sample: _Sample, overhead: float) -> None:
        seconds, before = end - self._stretches.end, self._seconds.get(sample, (0.0, 0.0))
        if seconds > 0:
            self._seconds[sample] = before[0] + max(seconds - overhead, 0), before[1] + overhead
            self._stretches.add(end, sample, overhead)

    def _tidy(self) -> None:
        for series in [*self._call_buffer.functions.series.values()]:
            series.clock.digest()
        if self._stretches.is_full:
            steps = self._steps()
            self._stretches.thin(steps.window(steps.slowest()) if steps else (0.0, 0.0))

    # On the recorded thread.

    def _note_caller(self, jitted: Any, args: Any, kwargs: Any, result: Any) -> None:
        """Stands in for the handler of one fast-path call, which leaves no frame on the stack.

        If the last sample fell within such a call, this is the call.
        """
        if threading.get_ident() == self._thread:
            self._listener.on_fast_path = self._on_fast_path
            if caller := fastpath.calling_frame():
                work = Work.EAGER if _is_jnp(jitted) else Work.DISPATCH
                self._jit_calls[self._reader.key_of(caller.f_code, caller.f_lasti)] = work
        self._on_fast_path(jitted, args, kwargs, result)

    # On any thread.

    def _publish(self, now: float) -> None:
        seconds, stretches, latest = self._seconds.copy(), self._stretches.copy(), self._latest
        # The time since the last sample goes to that sample.
        before = seconds.get(latest, (0.0, 0.0))
        rest = now - sum(map(sum, seconds.values()))
        own = self._unseen_overhead(latest[0], rest)
        seconds[latest] = max(before[0] + rest - own, 0), before[1] + own
        stretches = [x for x in stretches if x[0] < now and x[1] in seconds] + [(now, latest, own)]

        known: dict[tuple[Any, ...], Activity] = {}

        def add(activity: Activity, amount: float) -> Activity:
            key = (
                activity.kind,
                activity.location,
                activity.spent_by,
                activity.loops,
                activity.is_queued,
            )
            (activity := known.setdefault(key, activity)).seconds += amount
            return activity

        activities = {}
        for sample, (amount, overhead) in seconds.items():
            activities[sample] = add(self._activity(*sample), amount)
            kind = overhead_kind(activities[sample].kind)
            add(Activity(kind, None, spent_by="jaxinspect"), overhead)
        host = HostTime(self._count, [*known.values()], self._steps())
        for end, sample, overhead in stretches:
            activity = activities[sample]
            is_waiting = activity.kind == "waiting"
            host.ends.append(round(end, 6))
            host.doing.append(activity)
            host.overheads.append(round(overhead, 6))
            host.device.append("busy" if is_waiting else _DEVICE.get(sample[1], "unknown"))
        self._writer.log.sections[HostTime] = [host]

    def _activity(self, reading: Reading, backlog: Backlog) -> Activity:
        work = self._jit_calls.get(reading.call, reading.work) if reading.call else reading.work
        if reading.is_overhead:
            return Activity(overhead_kind(_KINDS.get(work, "python")), None, spent_by="jaxinspect")
        if work is Work.CONVERTING:
            work = Work.BLOCKING if self._conversions.is_waiting(reading) else Work.PYTHON
        # A call blocks when the device's queue is full, and a read until its array is ready.
        is_queued = work in (Work.DISPATCH, Work.EAGER) and backlog is Backlog.MORE
        is_queued |= work in (Work.MEETING, Work.CHECKPOINTING)
        if is_queued or (work is Work.READING and not _has_arrived(backlog)):
            work = Work.BLOCKING
        is_queued |= work is Work.RECEIVING
        activity = Activity(_KINDS.get(work, "python"), None, is_queued=is_queued)
        if work in (Work.INSPECTING, Work.PAUSED):
            return replace(activity, spent_by="debugger" if work is Work.PAUSED else "jaxinspect")
        lines = [*map(self._reader.position_of, reading.lines)]
        if at := self._writer.sites.locate(lines):
            activity.location = self._lines.setdefault((at.file, at.line), at)
        if work is Work.EAGER:
            activity.loops = self._loops_around(lines)
        return activity

    def _loops_around(self, lines: list[Position]) -> tuple[Location, ...]:
        """Outermost first, without those that repeat the recording itself."""

        def loops_of(positions: list[Position]) -> list[Location]:
            users = (x for x in positions[::-1] if owner_of(x[0].co_filename) is Owner.USER)
            sites = [self._writer.sites.at(*x) for x in users]
            return [
                replace(x.location, line=y.lineno) for x in sites for y in syntax.loops_around(x)
            ]

        if not (loops := loops_of(lines)):
            return ()
        outside = loops_of(self._outside)
        return tuple(x for x in dict.fromkeys(loops) if x not in outside)

    def _steps(self) -> StepTimes | None:
        """Those of the function that does the most work, of those that are called throughout."""
        every = [*self._call_buffer.functions.series.values()]
        looped = [(x, x.clock.span()) for x in every if x.functions and x.count > 2]
        longest = max((span for _, span in looped), default=0)
        lasting = (x for x, span in looped if span >= longest / 2)
        main = max(lasting, key=lambda x: x.count * x.functions[0].trace.size, default=None)
        if main is None:
            return None
        origin = time.perf_counter() - self._writer.now()
        return main.clock.steps(main.functions[-1].trace, origin)


def _is_blocked(sample: Sample) -> bool:
    """Whether the thread has mostly not been running since the sample before."""
    return sample.on_cpu is not None and sample.on_cpu < (1 - MOSTLY) * sample.elapsed


def _has_arrived(backlog: Backlog) -> bool:
    """Whether a read is only copying. On the CPU there is nothing to copy, so a read is a wait."""
    return backlog is Backlog.NONE and jax.default_backend() != "cpu"


def _is_jnp(jitted: Any) -> bool:
    function = fastpath.parts_of(jitted)[0] if fastpath.is_decorated(jitted) else None
    if type(function) is not FunctionType:
        return False
    return owner_of(function.__code__.co_filename) is Owner.JAX and is_jitted_by_jax(function)
