"""Where this process stands: its calls that other ranks share, and the line that it is on."""

import ast
import itertools
import threading
import time
from collections.abc import Sequence
from dataclasses import replace
from types import FrameType
from typing import Any

from ..capture.call_log import CallLog
from ..capture.kernels import Kernel
from ..graph.tensors import tensor_of_value
from ..hooks import executables, fastpath
from ..model import Location
from ..model.launch import launched
from ..model.processes import Process, SharedCall, State
from ..pysource.frames import Owner, frames_of, locals_of, outward, owner_of, raised_at
from ..pysource.objects import resolve, variable_in
from ..pysource.sampling import current_frames
from ..pysource.sites import Sites
from ..pysource.syntax import expression_at
from ..runtime import ranks

_CHECKPOINT_EVERY = 256
"""Ranks must start a replay from one step, so they count calls, and do not ask their clocks."""
_SURELY_COUNTED_S = 1.0
"""Sooner than this after a call was counted, the one that is running may still be the same."""
_recordings = itertools.count()


class ProcessWatch:
    def __init__(self, log: CallLog, sites: Sites) -> None:
        self._log, self._sites = log, sites
        self.shared: dict[Kernel, SharedCall] = {}
        self._jitted_calls = 0
        self._thread, self._began = threading.get_ident(), time.time()
        self._earlier_recordings = next(_recordings)
        self._last_seen = -1, self._began
        """A number of calls, and when a look first saw it."""
        self._unfinished: SharedCall | None = None
        """One that was seen running since. It still counts if it has raised, as after a timeout."""
        self._raised: tuple[Location | None, str] = None, ""

    def add_shared_call(self, kernel: Kernel, args: Sequence[Any], results: Sequence[Any]) -> None:
        """Note an operation on the devices of several processes, before it is logged."""
        if kernel not in self.shared:
            name = (kernel.held_params() or {}).get("name", kernel.primitive.name)
            source = kernel.source and self._sites.locate(frames_of(kernel.source.traceback))
            self.shared[kernel] = _shared_call(name, source or self._sites.here(), args, results)
            kernel.is_shared = self._log.is_shared = True
        self.shared[kernel].count += 1
        self._log.shared_count += 1
        if kernel.source is None:
            self._jitted_calls += 1
            if not self._jitted_calls % _CHECKPOINT_EVERY:
                self._log.due = 0.0

    def add_error(self, error: BaseException) -> None:
        """Note the exception that ended the recording."""
        self._raised = self._sites.locate(raised_at(error)), type(error).__name__

    def idle_s(self) -> float:
        """For at least how long no call has been made. The more often it is asked, the better."""
        now, calls = time.time(), self._log.count
        if calls != self._last_seen[0]:
            self._last_seen, self._unfinished = (calls, now), None
        return now - self._last_seen[1]

    def status(self, state: State) -> Process:
        """It may be called from any thread, while the program runs."""
        idle_s, now, calls = self.idle_s(), time.time(), self._last_seen[0]
        process = Process(*ranks.rank_and_size(), state, self._began, now, calls)
        process.launched, process.earlier_recordings = launched(), self._earlier_recordings
        process.idle_s, process.coordinator = idle_s, ranks.coordinator()
        process.shared_calls = [replace(x) for x in [*self.shared.values()]]
        if process.has_ended:
            process.location, process.inside = self._raised
        elif frame := current_frames().get(self._thread):
            process.location = self._sites.here(frame)
            process.inside, unfinished = self._inside(frame, process)
            if unfinished and idle_s > _SURELY_COUNTED_S:
                self._unfinished = unfinished
        process.shared_calls += filter(None, [self._unfinished])
        return process

    def _inside(self, frame: FrameType, process: Process) -> tuple[str, SharedCall | None]:
        """The function that a thread is in, and its call if other ranks share it.

        On the CPU, a call with a collective returns only once all ranks have made it.
        """
        if running := next(filter(None, map(executables.running_in, outward(frame))), None):
            name, args, shardings = running
            call = _shared_call(name, process.location, args, ())
            call.ranks, call.count = call.ranks or _ranks_in(shardings), 1
            return name, call if call.ranks else None
        if name := self._jitted_callee(frame):
            known = next((x for x in process.shared_calls if x.name == name), None)
            return name, known and SharedCall(name, process.location, (), known.ranks, 1)
        callees = (x for x in outward(frame) if x.f_back and _is_users(x.f_back))
        return "" if _is_users(frame) else next(callees, frame).f_code.co_name, None

    def _jitted_callee(self, frame: FrameType) -> str:
        """JAX's C++ dispatcher has no frame, so this reads what the innermost one is calling."""
        call = expression_at(self._sites.at(frame.f_code, frame.f_lasti))
        if not isinstance(call, ast.Call):
            return ""
        names = frame.f_globals | locals_of(frame)
        callees = resolve(call.func, lambda name: [*filter(None, [variable_in(names, name)])])
        jitted = (x.value for x in callees if fastpath.is_decorated(x.value))
        return next((getattr(x, "__name__", "") for x in jitted), "")


def _is_users(frame: FrameType) -> bool:
    return owner_of(frame.f_code.co_filename) is Owner.USER


def _ranks_in(shardings: Sequence[Any]) -> tuple[int, ...]:
    shared = (x for x in shardings if not getattr(x, "is_fully_addressable", True))
    return tuple(sorted({device.process_index for x in shared for device in x.device_set}))


def _shared_call(
    name: str, location: Location | None, args: Sequence[Any], results: Sequence[Any]
) -> SharedCall:
    types = tuple(filter(None, map(tensor_of_value, args)))
    return SharedCall(name, location, types, ranks.ranks_of((*results, *args)))
