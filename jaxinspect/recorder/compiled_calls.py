"""Records the calls that go straight to an executable: on jit's fast path, or ahead of time."""

import weakref
from collections.abc import Sequence
from itertools import compress
from time import perf_counter
from typing import Any

from ..capture.kernels import Kernel
from ..hooks import active_traces, calls, executables, tape
from ..hooks.events import handles
from ..hooks.executables import called_compiled, will_call_compiled, will_donate
from ..pysource.sites import Sites
from ..runtime.arrays import DEVICE_ARRAYS
from .caches import ResolvedCall, Watcher, resolved
from .call_buffer import BATCH, CallBuffer
from .entries import RecordedFunction, is_deleted
from .functions import LEAST_WEIGHT
from .operations import Operations

_LOCATED_CALLS = 32
"""Later calls of an executable are taken to come from the same line as this one."""
_IMMUTABLE = DEVICE_ARRAYS | {int, float, bool}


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
                function.location = function.location or self._sites.here()
                self._call_buffer.expect_donations_like([x for x in args if is_deleted(x)])
                self._call_buffer.add_call(function, args, results)

        return note_call

    def _watcher(self, callee: ResolvedCall, params: dict[str, Any]) -> Watcher:
        call_buffer, thread, flatten = self._call_buffer, active_traces.thread, calls.flatten
        leaves_of = calls.flattener(callee.jitted, callee.args, callee.kwargs)
        function: Any = call_buffer.functions.of_jit(params)
        # The jaxpr may lead back to the jitted function, and then neither would ever go.
        jitted, jaxpr = weakref.ref(callee.jitted), weakref.ref(params["jaxpr"])
        rest, flags = params | {"jaxpr": None}, params["donated_invars"]
        donates = call_buffer.budget and any(flags)
        if donates:
            first = leaves_of(callee.args, callee.kwargs) if leaves_of else callee.args
            call_buffer.expect_donations_like([*compress(first, flags)])
        batch, unlocated, is_tiny = call_buffer.batch, _LOCATED_CALLS, False
        kernels: dict[Any, Kernel] = {}

        def note_call(args: Any, kwargs: Any, result: Any) -> None:
            nonlocal unlocated, is_tiny
            args = leaves_of(args, kwargs) if leaves_of else args
            results = (result,) if type(result) in DEVICE_ARRAYS else flatten(result)[0]
            is_top_level = function and thread.active is None
            if (
                is_tiny
                and is_top_level
                and function.is_plain
                and _IMMUTABLE.issuperset(map(type, args))
            ):
                series = function.series
                batch.append((function, series.count, args, results))
                series.count += 1
                series.clock.ticks.append(perf_counter())
                if len(batch) >= BATCH:
                    call_buffer.flush()
                return
            if donates:
                self._check_donation([*compress(args, flags)], jaxpr() and jitted())
            if is_top_level:
                if unlocated:
                    function.location, unlocated = self._sites.here(), unlocated - 1
                    is_tiny = not (unlocated or donates) and function.weight == LEAST_WEIGHT
                call_buffer.add_call(function, args, results)
                if call_buffer.log.awaits_state and donates and (alive := jaxpr() and jitted()):
                    executables.leave_fast_path(alive)
            elif not tape.thread.is_inside and (held := jaxpr()) is not None:
                self._operations.add(tape.JIT, args, rest | {"jaxpr": held}, results, kernels)

        return note_call

    def _check_donation(self, donated: Sequence[Any], jitted: Any) -> None:
        """Leave the fast path if it has just donated an array that the log had not saved."""
        self._call_buffer.flush()
        if jitted is not None and self._call_buffer.log.has_lost(donated):
            self._call_buffer.log.due = 0.0  # The next step is in reach only from a checkpoint.
            executables.leave_fast_path(jitted)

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
            if function.series.count < _LOCATED_CALLS or function.location is None:
                function.location = self._sites.here()
            self._call_buffer.add_call(function, flat, results)
