"""Records the calls that go straight to an executable: on jit's fast path, or ahead of time."""

from collections.abc import Sequence
from itertools import compress
from types import FrameType
from typing import Any

from ..hooks import active_traces, calls, executables, fastpath, tape
from ..hooks.events import handles
from ..hooks.executables import called_compiled, will_call_compiled, will_donate
from ..hooks.shortcuts import QueuedSite, Watcher
from ..pysource.frames import Owner, owner_of
from ..pysource.sites import Sites
from .batches import TinyCall
from .call_buffer import CallBuffer
from .entries import RecordedFunction, is_deleted
from .executable import Executable
from .hits import Hit, ResolvedCall, resolved
from .operations import Operations
from .shortcuts import call_shortcut, operation_shortcut

_SINGLE_CALLS = 32
"""So many calls of a function are logged at once, however tiny."""


def _is_users(frame: FrameType) -> bool:
    """A library's line may call a function for any of the user's lines."""
    return owner_of(frame.f_code.co_filename) is Owner.USER


class CompiledCalls:
    def __init__(self, call_buffer: CallBuffer, operations: Operations, sites: Sites) -> None:
        self._call_buffer, self._operations, self._sites = call_buffer, operations, sites

    @handles(resolved)
    def on_resolved(self, callee: ResolvedCall) -> None:
        if not callee.hit.entries:
            self._call_buffer.ignored += 1
        elif callee.params and not calls.is_bare_primitive(callee.jitted):
            self._watch(callee, callee.params)
        elif callee.params is None and callee.hit.entries[0].id >= 0:
            callee.hit.log = self._watcher_without_jaxpr(callee)

    def _watcher_without_jaxpr(self, callee: ResolvedCall) -> Watcher:
        """For a function whose jaxpr JAX has evicted: read its results, though it cannot replay."""
        leaves_of = calls.flattener(callee.jitted, callee.args, callee.kwargs)
        name, known = callee.hit.entries[0].name, list[RecordedFunction | None]()

        def note_call(args: Any, kwargs: Any, result: Any) -> None:
            args = leaves_of(args, kwargs) if leaves_of else args
            results = calls.flatten(result)[0]
            if not known:
                known.append(self._call_buffer.functions.of_executable(name, args, results))
            if (function := known[0]) and active_traces.current() is None:
                self._call_buffer.expect_donations_like([x for x in args if is_deleted(x)])
                self._call_buffer.add_call(function, self._sites.here(), args, results)

        return note_call

    def _watch(self, callee: ResolvedCall, params: dict[str, Any]) -> None:
        executable = Executable(callee, params, self._call_buffer.budget > 0)
        if executable.donates:
            first, _ = executable.flat(callee.args, callee.kwargs, callee.result)
            self._call_buffer.expect_donations_like([*compress(first, executable.donated)])
        if function := self._call_buffer.functions.of_jit(params):
            self._watch_function(callee.hit, executable, function)
        else:
            self._watch_operation(callee.hit, executable)

    def _watch_function(self, hit: Hit, executable: Executable, function: RecordedFunction) -> None:
        call_buffer, callers = self._call_buffer, dict[int, TinyCall]()

        def note_call(args: Any, kwargs: Any, result: Any) -> None:
            args, results = executable.flat(args, kwargs, result)
            if function.scalars.to_copy:
                hit.sites.clear()
            if active_traces.thread.active is not None:
                self._add_operation(executable, args, results, tape.current_source())
                return
            at, lost = self._sites.here(frame := fastpath.calling_frame()), call_buffer.log.lost
            call_buffer.add_call(function, at, args, results)
            if executable.donates and (call_buffer.log.lost > lost or call_buffer.log.awaits_state):
                executable.leave_fast_path()
            is_batched = executable.is_tiny and function.series.count > _SINGLE_CALLS
            if is_batched and at and function.kernel and frame and _is_users(frame):
                call = TinyCall(function.kernel, hit.entries, function, frame.f_code, at)
                callers[frame.f_lasti] = call
                hit.shortcut = hit.shortcut or call_shortcut(
                    call_buffer, hit, executable, function, callers
                )
                if function.is_plain and not (executable.has_trees or function.scalars.to_copy):
                    hit.sites[frame.f_lasti] = QueuedSite(
                        call.code, executable.jitted, call_buffer.tiny, call, hit.watchers
                    )

        hit.log = note_call

    def _watch_operation(self, hit: Hit, executable: Executable) -> None:
        """For one of JAX's own jits, such as `jnp.tanh`, or a library's."""

        def note_operation(args: Any, kwargs: Any, result: Any) -> None:
            flat = executable.flat(args, kwargs, result)
            self._add_operation(executable, *flat, tape.current_source())

        hit.log = note_operation
        if executable.is_tiny and self._call_buffer.budget:
            hit.shortcut = operation_shortcut(self._call_buffer, hit, executable)

    def _add_operation(self, executable: Executable, args: Any, results: Any, source: Any) -> None:
        lost = self._call_buffer.log.lost
        if not tape.thread.is_inside and (params := executable.params()):
            self._operations.add(tape.JIT, args, params, results, source, executable.kernels)
        if executable.donates and self._call_buffer.log.lost > lost:
            executable.leave_fast_path()  # So that such an array is saved first next time.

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
        function = self._call_buffer.functions.of_compiled(compiled, args, kwargs, flat, results)
        if not (function and function.kernel and function.kernel.compiled):
            self._call_buffer.log.forget_contents()  # It may have written to a mutable array.
        if function:
            self._call_buffer.add_call(function, self._sites.here(), flat, results)
