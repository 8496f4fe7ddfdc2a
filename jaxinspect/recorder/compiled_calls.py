"""Records the calls that go straight to an executable: on jit's fast path, or ahead of time."""

import weakref
from collections.abc import Sequence
from itertools import compress
from time import perf_counter
from types import FrameType
from typing import Any

from ..capture.footprints import footprint
from ..capture.kernels import Kernel
from ..hooks import active_traces, calls, events, executables, fastpath, tape
from ..hooks.events import Shortcut, handles
from ..hooks.executables import called_compiled, will_call_compiled, will_donate
from ..pysource.frames import Owner, owner_of
from ..pysource.sites import Sites
from ..runtime.arrays import DEVICE_ARRAYS
from .batches import TinyCall, TinyOperation
from .caches import Hit, ResolvedCall, Watcher, resolved
from .call_buffer import OPERATION_WEIGHT, CallBuffer
from .entries import RecordedFunction, is_deleted
from .functions import LEAST_WEIGHT
from .operations import PLAIN_VALUES, Operations

_SINGLE_CALLS = 32
"""So many calls of a function are logged at once, however tiny."""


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
        self.counts = len(jaxpr.in_avals), len(jaxpr.out_avals)
        self.returns_tree = type(callee.result) not in DEVICE_ARRAYS
        # jit has an entry for each kind of argument, so these will never be NumPy arrays.
        is_plain = PLAIN_VALUES.issuperset(map(type, self.flat(callee.args, callee.kwargs, ())[0]))
        self.is_tiny = self.weight <= LEAST_WEIGHT and is_plain and not self.donates
        self.kernels: dict[Any, Kernel] = {}
        """Where it runs as an operation, by traceback."""

    def flat(self, args: Any, kwargs: Any, result: Any) -> tuple[Sequence[Any], Sequence[Any]]:
        leaves = self.leaves_of(args, kwargs) if self.leaves_of else args
        return leaves, (result,) if type(result) in DEVICE_ARRAYS else calls.flatten(result)[0]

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
        executable = _Executable(callee, params, self._call_buffer.budget > 0)
        if executable.donates:
            leaves_of = executable.leaves_of
            first = leaves_of(callee.args, callee.kwargs) if leaves_of else callee.args
            self._call_buffer.expect_donations_like([*compress(first, executable.donated)])
        if function := self._call_buffer.functions.of_jit(params):
            self._watch_function(callee.hit, executable, function)
        else:
            self._watch_operation(callee.hit, executable)

    def _watch_function(
        self, hit: Hit, executable: _Executable, function: RecordedFunction
    ) -> None:
        call_buffer, callers = self._call_buffer, dict[int, TinyCall]()

        def note_call(args: Any, kwargs: Any, result: Any) -> None:
            args, results = executable.flat(args, kwargs, result)
            if active_traces.thread.active is not None:
                self._add_operation(executable, args, results, tape.current_source())
                return
            self._check_donation(executable, args)
            at = self._sites.here(frame := fastpath.calling_frame())
            call_buffer.add_call(function, at, args, results)
            if executable.donates and call_buffer.log.awaits_state:
                executable.leave_fast_path()
            is_batched = executable.is_tiny and function.series.count > _SINGLE_CALLS
            if is_batched and at and function.kernel and frame and _is_users(frame):
                call = TinyCall(function.kernel, hit.entries, function, frame.f_code, at)
                callers[frame.f_lasti] = call
                hit.shortcut = hit.shortcut or self._call_shortcut(hit, executable, callers)

        hit.log = note_call

    def _call_shortcut(
        self, hit: Hit, executable: _Executable, callers: dict[int, TinyCall]
    ) -> Shortcut:
        tiny, skim = self._call_buffer.tiny, self._call_buffer.skim
        pending, leaves_of, watchers = tiny.pending, executable.leaves_of, hit.watchers
        returns_tree = executable.returns_tree
        tiny.expect(executable.weight)

        def take_call(args: Any, kwargs: Any, result: Any, caller: FrameType) -> bool:
            call = callers.get(caller.f_lasti)
            if call is None or call.code is not caller.f_code or not call.function.is_plain:
                return False
            leaves = args if leaves_of is None else leaves_of(args, kwargs)
            results = calls.flatten(result)[0] if returns_tree else (result,)
            pending.extend((call, perf_counter(), leaves, results))
            if len(pending) >= tiny.limit:
                events.guarded(skim)
            if watchers:
                for watcher in watchers:
                    watcher(args, kwargs, result)
            return True

        return take_call

    def _watch_operation(self, hit: Hit, executable: _Executable) -> None:
        """For one of JAX's own jits, such as `jnp.tanh`, or a library's."""

        def note_operation(args: Any, kwargs: Any, result: Any) -> None:
            flat = executable.flat(args, kwargs, result)
            self._add_operation(executable, *flat, tape.current_source())

        hit.log = note_operation
        if executable.is_tiny and self._call_buffer.budget:
            hit.shortcut = self._operation_shortcut(hit, executable)

    def _operation_shortcut(self, hit: Hit, executable: _Executable) -> Shortcut:
        known: dict[Any, TinyOperation] = {}
        tiny, skim = self._call_buffer.tiny, self._call_buffer.skim
        pending, leaves_of, watchers = tiny.pending, executable.leaves_of, hit.watchers
        tiny.expect(weight := OPERATION_WEIGHT + executable.weight)

        def learn(source: Any) -> TinyOperation | None:
            params = executable.params()
            kernel = params and self._call_buffer.kernels.get(
                tape.JIT, params, executable.counts, source
            )
            if kernel and kernel.is_plain:
                known[source.traceback] = TinyOperation(kernel, hit.entries, params, weight)
            return known.get(source.traceback)

        def take_operation(args: Any, kwargs: Any, result: Any, _: FrameType) -> bool:
            if tape.thread.is_inside:
                return False
            source = tape.current_source()
            operation = known.get(source.traceback) or learn(source)
            if not operation:
                return False
            leaves = leaves_of(args, kwargs) if leaves_of else args
            first = operation.kernel.source
            source = first if first.name_stack is source.name_stack else source
            results = (result,) if type(result) in DEVICE_ARRAYS else calls.flatten(result)[0]
            pending.extend((operation, source, leaves, results))
            if len(pending) >= tiny.limit:
                events.guarded(skim)
            for watcher in watchers:
                watcher(args, kwargs, result)
            return True

        return take_operation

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
