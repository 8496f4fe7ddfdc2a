"""Records the calls that go straight to an executable: on jit's fast path, or ahead of time."""

import sys
import weakref
from collections.abc import Sequence
from itertools import compress
from time import perf_counter
from types import FrameType
from typing import Any

from ..capture.footprints import footprint
from ..capture.kernels import Kernel
from ..hooks import active_traces, calls, executables, tape
from ..hooks.events import handles
from ..hooks.executables import called_compiled, will_call_compiled, will_donate
from ..pysource.frames import Owner, owner_of
from ..pysource.sites import Sites
from ..runtime.arrays import DEVICE_ARRAYS
from .caches import ResolvedCall, Watcher, resolved
from .call_buffer import FULL_BATCH, OPERATION_WEIGHT, CallBuffer, TinyCall, TinyOperation
from .entries import RecordedFunction, is_deleted
from .functions import LEAST_WEIGHT
from .operations import PLAIN_VALUES, Operations

_SINGLE_CALLS = 32
"""So many calls of a function are logged at once, however tiny."""
_CALLER_DEPTH = 3
"""From a watcher, past `Caches.on_fast_path` and the post hook."""


class _Executable:
    """One executable of a jitted function. It holds neither that function nor its jaxpr.

    The jaxpr may lead back to the jitted function, and then neither would ever go.
    """

    def __init__(self, callee: ResolvedCall, params: dict[str, Any], is_logged: bool) -> None:
        jaxpr = params["jaxpr"]
        self._jitted, self._jaxpr = weakref.ref(callee.jitted), weakref.ref(jaxpr)
        self._params = params | {"jaxpr": None}
        self.leaves_of = calls.flattener(callee.jitted, callee.args, callee.kwargs)
        self.donated = params["donated_invars"]
        self.donates = is_logged and any(self.donated)
        self.weight = sum(map(footprint, (*jaxpr.in_avals, *jaxpr.out_avals)))
        self.is_tiny = self.weight <= LEAST_WEIGHT and not self.donates
        self.kernels: dict[Any, Kernel] = {}
        """Where it runs as an operation, by traceback."""

    def params(self) -> dict[str, Any] | None:
        jaxpr = self._jaxpr()
        return None if jaxpr is None else self._params | {"jaxpr": jaxpr}

    def leave_fast_path(self) -> None:
        if self._jaxpr() is not None and (jitted := self._jitted()) is not None:
            executables.leave_fast_path(jitted)


def _is_users(frame: FrameType) -> bool:
    """A library's line may call a function for any of the user's lines."""
    return owner_of(frame.f_code.co_filename) is Owner.USER


class CompiledCalls:
    def __init__(self, call_buffer: CallBuffer, operations: Operations, sites: Sites) -> None:
        self._call_buffer, self._operations, self._sites = call_buffer, operations, sites

    @handles(resolved)
    def on_resolved(self, callee: ResolvedCall) -> None:
        if not callee.entries:
            self._call_buffer.ignored += 1
        elif callee.params and not calls.is_bare_primitive(callee.jitted):
            callee.watchers.append(self._watcher(callee, callee.params))
        elif callee.params is None and callee.entries[0].id >= 0:
            callee.watchers.append(self._watcher_without_jaxpr(callee))

    def _watcher_without_jaxpr(self, callee: ResolvedCall) -> Watcher:
        """For a function whose jaxpr JAX has evicted: read its results, though it cannot replay."""
        leaves_of = calls.flattener(callee.jitted, callee.args, callee.kwargs)
        name, known = callee.entries[0].name, list[RecordedFunction | None]()

        def note_call(args: Any, kwargs: Any, result: Any) -> None:
            args = leaves_of(args, kwargs) if leaves_of else args
            results = calls.flatten(result)[0]
            if not known:
                known.append(self._call_buffer.functions.of_executable(name, args, results))
            if (function := known[0]) and active_traces.current() is None:
                self._call_buffer.expect_donations_like([x for x in args if is_deleted(x)])
                self._call_buffer.add_call(function, self._sites.here(), args, results)

        return note_call

    def _watcher(self, callee: ResolvedCall, params: dict[str, Any]) -> Watcher:
        executable = _Executable(callee, params, self._call_buffer.budget > 0)
        if executable.donates:
            leaves_of = executable.leaves_of
            first = leaves_of(callee.args, callee.kwargs) if leaves_of else callee.args
            self._call_buffer.expect_donations_like([*compress(first, executable.donated)])
        if function := self._call_buffer.functions.of_jit(params):
            return self._function_watcher(executable, function)
        return self._operation_watcher(executable)

    def _function_watcher(self, executable: _Executable, function: RecordedFunction) -> Watcher:
        call_buffer, leaves_of = self._call_buffer, executable.leaves_of
        batch, series, thread = call_buffer.batch, function.series, active_traces.thread
        ticks, callers = series.clock.ticks, dict[int, TinyCall]()

        def note_call(args: Any, kwargs: Any, result: Any) -> None:
            args = leaves_of(args, kwargs) if leaves_of else args
            results = (result,) if type(result) in DEVICE_ARRAYS else calls.flatten(result)[0]
            if thread.active is not None:
                self._add_operation(executable, args, results, tape.current_source())
            elif (
                callers
                and (call := callers.get((frame := sys._getframe(_CALLER_DEPTH)).f_lasti))
                and call.code is frame.f_code
                and function.is_plain
                and PLAIN_VALUES.issuperset(map(type, args))
            ):
                batch.extend((call, series.count, args, results))
                series.count += 1
                ticks.append(perf_counter())
                if len(batch) >= FULL_BATCH:
                    call_buffer.flush()
            else:
                self._check_donation(executable, args)
                at = self._sites.here(frame := sys._getframe(_CALLER_DEPTH))
                call_buffer.add_call(function, at, args, results)
                if executable.donates and call_buffer.log.awaits_state:
                    executable.leave_fast_path()
                is_batched = executable.is_tiny and series.count > _SINGLE_CALLS
                if is_batched and at and function.kernel and _is_users(frame):
                    callers[frame.f_lasti] = TinyCall(function.kernel, function, frame.f_code, at)

        return note_call

    def _operation_watcher(self, executable: _Executable) -> Watcher:
        """For one of JAX's own jits, such as `jnp.tanh`, or a library's."""
        call_buffer, leaves_of = self._call_buffer, executable.leaves_of
        batch, thread, tiny = call_buffer.batch, active_traces.thread, dict[Any, TinyOperation]()

        def note_operation(args: Any, kwargs: Any, result: Any) -> None:
            args = leaves_of(args, kwargs) if leaves_of else args
            results = (result,) if type(result) in DEVICE_ARRAYS else calls.flatten(result)[0]
            source = tape.current_source()
            if (
                (operation := tiny.get(source.traceback))
                and thread.active is None
                and not tape.thread.is_inside
                and PLAIN_VALUES.issuperset(map(type, args))
            ):
                first = operation.kernel.source
                source = first if first.name_stack is source.name_stack else source
                batch.extend((operation, source, args, results))
                if len(batch) >= FULL_BATCH:
                    call_buffer.flush()
                return
            self._add_operation(executable, args, results, source)
            kernel = executable.kernels.get(source.traceback)
            if executable.is_tiny and kernel and kernel.is_plain:
                weight = OPERATION_WEIGHT + executable.weight
                tiny[source.traceback] = TinyOperation(kernel, kernel.held_params(), weight)

        return note_operation

    def _add_operation(self, executable: _Executable, args: Any, results: Any, source: Any) -> None:
        self._check_donation(executable, args)
        if not tape.thread.is_inside and (params := executable.params()):
            self._operations.add(tape.JIT, args, params, results, source, executable.kernels)

    def _check_donation(self, executable: _Executable, args: Sequence[Any]) -> None:
        """Leave the fast path if it has just donated an array that the log had not saved."""
        if executable.donates:
            self._call_buffer.flush()
            if self._call_buffer.log.has_lost([*compress(args, executable.donated)]):
                self._call_buffer.log.due = 0.0  # The next step is in reach only from a checkpoint.
                executable.leave_fast_path()

    @handles(will_donate)
    def on_will_donate(self, args: Sequence[Any], flags: Sequence[bool]) -> None:
        if self._call_buffer.budget and self._call_buffer.prepare_for_donation(
            [*compress(args, flags)]
        ):
            executables.stay_in_python()

    @handles(will_call_compiled)
    def on_will_call_compiled(self, compiled: Any, args: Any, kwargs: Any) -> None:
        flags = self._call_buffer.functions.donations_of(compiled)
        if self._call_buffer.budget and any(flags):
            leaves = calls.flatten((args, kwargs))[0]
            self._call_buffer.prepare_for_donation([*compress(leaves, flags)])

    @handles(called_compiled)
    def on_called_compiled(self, compiled: Any, args: Any, kwargs: Any, result: Any) -> None:
        flat, results = calls.flatten((args, kwargs))[0], calls.flatten(result)[0]
        if function := self._call_buffer.functions.of_compiled(
            compiled, args, kwargs, flat, results
        ):
            self._call_buffer.add_call(function, self._sites.here(), flat, results)
