"""Adds each call to the call log, and to the recent runs that the checks read."""

import time
from collections.abc import Callable, Hashable, Sequence
from functools import partial
from itertools import compress, count, groupby, repeat
from operator import attrgetter
from typing import Any

import numpy as np

from ..capture.call_log import CallLog
from ..capture.callback_results import CallbackResults
from ..capture.counters import StepCounter
from ..capture.growth import growth_of
from ..capture.kernels import Kernel, Kernels
from ..capture.scalars import joined
from ..capture.snapshots import INLINE_BYTES
from ..capture.store import Store
from ..hooks import executables, tape
from ..hooks.events import handles, recording_ended
from ..hooks.executables import transferred
from ..jaxpr.counters import counters_of
from ..model import Location, Trace
from ..pysource.frames import user_positions
from ..pysource.sites import Sites
from ..runtime import arrays
from ..runtime.ranks import is_shared
from .batches import Batch, TinyOperation, at
from .caches import Caches
from .entries import RecordedFunction, RecordedOperation, RunEntry, is_deleted
from .functions import LEAST_WEIGHT, RecordedFunctions
from .held_calls import CallEntry
from .log_writer import Limits
from .process import ProcessWatch
from .retention import RetentionPolicy
from .tiny_calls import TinyCalls
from .traces import Traces
from .uncalled import Uncalled
from .window import RecentRuns

_EARLY_GROWTH = 10
"""A curve that has grown this much may be diverging, so the way back to its start is kept."""
_WATCHED_CURVES = 8
OPERATION_WEIGHT = 2 * 2**10
_LONGEST_STRETCH = 128
_LOCATION, _IS_REMOTE = attrgetter("location"), attrgetter("is_remote")
_FUNCTION, _PARAMS, _WEIGHT = attrgetter("function"), attrgetter("params"), attrgetter("weight")
_new_call = partial(tuple.__new__, CallEntry)
new_operation = partial(tuple.__new__, RecordedOperation)


class CallBuffer:
    """Owns what a replay needs.

    Of `max_bytes`, the store gets 1/2, runs 3/8, and jaxprs 1/8 and what the store lends them.
    """

    def __init__(
        self,
        limits: Limits,
        traces: Traces,
        caches: Caches,
        look_up: Callable[..., None],
        sites: Sites,
    ) -> None:
        self.budget = budget = limits.kept_bytes
        self.log = CallLog(Store(budget // 2, limits.disk_bytes if budget else 0))
        self.kernels = Kernels(budget // 16, self.log.save_constant, self.log.store)
        uncalled = Uncalled(self.kernels, self.log.store, budget // 16)
        self.kernels.recall_loan = uncalled.repay
        self.functions = RecordedFunctions(
            self.log, self.kernels, uncalled, traces, caches, look_up
        )
        self.process = ProcessWatch(self.log, sites)
        self.callback_results = CallbackResults(self.log)
        self.window = RecentRuns(RetentionPolicy(budget * 3 // 16, self.log), budget * 3 // 16)
        self.tiny = TinyCalls(self.log, self.window, self._add_batch, self._skim)
        self.ignored = 0
        """The runs that are not logged: for want of a budget, or those of `pmap` before JAX 0.8."""
        self.on_checkpoint: Callable[[], None] = lambda: None
        self.on_new_donations: Callable[[], None] = lambda: None
        """Called once more types of scalars must be copied."""

    def add_call_of(self, trace: Trace, jaxpr: Any, args: Any, results: Any) -> None:
        """Add a call that jaxinspect evaluated itself, outside any recording."""
        params = {"jaxpr": jaxpr, "name": trace.name, "donated_invars": (False,) * len(args)}
        kernel = Kernel(-1, tape.JIT, len(args), len(results), self.kernels.context(), None)
        kernel.held_params = lambda: params
        function = self.functions.add(kernel, trace, kernel, jaxpr)
        call = CallEntry(
            function, 0, function.series.advance(), trace.location, args, results, None
        )
        self.window.items.append(call)

    def add_call(
        self,
        function: RecordedFunction,
        location: Location | None,
        args: Sequence[Any],
        results: Sequence[Any],
    ) -> None:
        self.flush()
        function.location = location
        number, kernel = function.series.advance(), function.kernel
        if kernel is None:
            function.series.unread += 1
            return
        if not number & (number - 1):  # Reading the whole stack at every call would cost too much.
            function.series.callers = user_positions()
        inputs = self.log.inputs
        index = self._append(kernel, args, results)
        if self.log.inputs != inputs:  # Only then can there be a NumPy array among them.
            args = self.frozen(args)
        if function.scalars.to_copy or function.is_remote or not function.is_plain:
            results = _readable_later(function, kernel, args, results)
        self.window.add_call(
            _new_call((function, function.weight, number, location, args, results, index))
        )
        self._checkpoint_if_due()

    def add_operation(self, kernel: Kernel, args: Sequence[Any], results: Sequence[Any]) -> int:
        """Log an operation that is not a call of the user's function, and return its index."""
        self.flush()
        index = self._append(kernel, args, results)
        self._checkpoint_if_due()
        return index

    def _append(self, kernel: Kernel, args: Sequence[Any], results: Sequence[Any]) -> int:
        if (results or args) and is_shared((results or args)[0]):
            self.process.add_shared_call(kernel, args, results)
        index = self.log.append(kernel, args, results)
        if kernel.callbacks:
            self.callback_results.add_operation(kernel, index, results)
        return index

    def flush(self) -> None:
        """Log the tiny calls that are pending."""
        if self.tiny.pending:
            self.tiny.flush()
            self._checkpoint_if_due()

    def _skim(self) -> None:
        self.tiny.skim()
        self._checkpoint_if_due()

    def _add_batch(self, batch: Batch, steps: Sequence[int], first: int) -> None:
        for function in filter(_IS_REMOTE, batch.pattern.by_function):
            arrays.send_to_host(batch.wanted_of(function))
        start, callees = 0, batch.pattern.callees
        for kind, group in groupby(map(type, callees)):
            part = slice(start, start := start + len([*group]))
            rest = batch.args[part], batch.readable[part], count(first + part.start)
            if kind is TinyOperation:
                self._add_tiny_operations(callees[part], batch.details[part], *rest)
            else:
                self._add_tiny_calls(callees[part], steps[part], *rest)

    def _add_tiny_calls(
        self, callees: Any, numbers: Any, args: Any, results: Any, indices: Any
    ) -> None:
        fields = map(_FUNCTION, callees), repeat(LEAST_WEIGHT), numbers, map(_LOCATION, callees)
        calls = [*map(_new_call, zip(*fields, args, results, indices, strict=False))]
        self.window.extend(calls, LEAST_WEIGHT * len(calls))

    def _add_tiny_operations(
        self, callees: Any, sources: Any, args: Any, results: Any, indices: Any
    ) -> None:
        fields = repeat(tape.JIT), args, map(_PARAMS, callees), results, sources, indices
        entry = self.stretch(len(callees))
        entry.operations += map(new_operation, zip(*fields, strict=False))
        self.add_weight(entry, sum(map(_WEIGHT, callees)))
        # Thousands of them in the window would make Python's full collections frequent.
        self.window.spend(self.window.weight * len(callees) // _LONGEST_STRETCH)

    def begin_run(self, trace: Trace | None, key: Hashable) -> RunEntry:
        """An entry for operations outside jit. `key` says which others it is a repetition of."""
        series, location = self.functions.series[key], trace.location if trace else None
        entry = RunEntry(series, series.advance(), trace, location, [], OPERATION_WEIGHT)
        entry.context = self.kernels.context().of_runs
        return entry

    def stretch(self, length: int = 1) -> RunEntry:
        """The entry for the next operations that belong to no function."""
        last = self.window.items[-1] if self.window.items else None
        if (
            isinstance(last, RunEntry)
            and not (last.trace or last.is_too_large)
            and len(last.operations) + length <= _LONGEST_STRETCH
            and last.weight <= self.window.weight // 4
        ):
            return last
        self.window.add(entry := self.begin_run(None, None))
        return entry

    def add_weight(self, entry: RunEntry, weight: int) -> None:
        if entry.weight + weight > self.window.budget:
            self.give_up(entry)
        else:
            entry.weight += weight
            self.window.spend(weight)

    def give_up(self, entry: RunEntry) -> None:
        weight = entry.weight
        entry.give_up()
        self.window.spend(-weight)

    def frozen(self, args: Sequence[Any]) -> list[Any]:
        """Copy the NumPy arrays, which may be overwritten. Large ones share the log's copy."""
        frozen = [*args]
        for n in compress(count(), map(isinstance, args, repeat(np.ndarray))):
            array = args[n]
            frozen[n] = self.log.snapshot_of(array) if array.nbytes > INLINE_BYTES else array.copy()
        return frozen

    def prepare_for_donation(self, donated: Sequence[Any]) -> bool:
        """Save the arrays that the log could not make again. True if there were any."""
        self.expect_donations_like(donated)
        return self.log.save_before_donation(donated)

    def expect_donations_like(self, donated: Sequence[Any]) -> None:
        self.flush()
        types = {(x.shape, x.dtype) for x in donated if arrays.is_device_array(x)}
        if not types <= self.log.donated_types:
            self.window.read_all()  # No copies were made of the scalars that are about to go.
            self.log.donated_types |= types
            self.functions.expect_donations()
            self.on_new_donations()

    @handles(transferred)
    def on_transferred(self, sources: Sequence[Any], results: Sequence[Any]) -> None:
        for source, result in zip(sources, results, strict=True):
            if not (self.budget and arrays.is_device_array(result)) or result is source:
                continue
            if not arrays.is_device_array(source):
                self.log.add_transfer(source, result)
            elif not is_deleted(source):
                params = {"sharding": result.sharding if result.committed else None}
                if kernel := self.kernels.get(executables.TRANSFER, params, (1, 1)):
                    self.add_operation(kernel, [source], [result])

    @handles(recording_ended)
    def on_recording_ended(self, _: BaseException | None) -> None:
        self.flush()
        self.log.save_waiting(only_if_ready=True)
        self.window.open.clear()
        self.window.read_all(may_wait=False)
        self.functions.clear()
        self.kernels.clear()

    def _checkpoint_if_due(self) -> None:
        if time.perf_counter() > self.log.due:
            self.log.start_interval(self._protect_beginnings)
            self.on_checkpoint()

    def _protect_beginnings(self) -> None:
        """Protect the steps where a NaN or a divergence began, before intervals are evicted."""
        self.window.read_all(may_wait=False)
        for series in [*self.functions.series.values()]:
            for function in series.functions[-1:] if series.count > series.watched else ():
                rows = joined([*function.scalars.rows(last_chunks=1)])
                curves = [rows.values[n] for n in function.scalars.inexact if n in rows.values]
                for curve in curves[:_WATCHED_CURVES]:
                    if curve.dtype.kind != "c" and (growth := growth_of(curve, _EARLY_GROWTH)):
                        self.log.protect(int(rows.indices[growth.start]))
            series.watched = series.count


def _readable_later(
    function: RecordedFunction, kernel: Kernel, args: Sequence[Any], results: Sequence[Any]
) -> list[Any]:
    """Copy the scalars that may be donated, and send the small results to the host."""
    scalars, results = function.scalars, list(results)
    small = [n for n in scalars.to_read if type(results[n]) in arrays.DEVICE_ARRAYS]
    function.is_remote = bool(small) and not arrays.is_on_cpu(results[small[0]])
    if function.counters is None and scalars.to_copy:
        function.counters = _counters_of(kernel)
    positions = []
    for n in scalars.to_copy:
        if type(results[n]) not in arrays.DEVICE_ARRAYS:
            continue
        if function.counters and n in function.counters and not kernel.is_shared:
            results[n] = function.counters[n].readable(args, results[n])
        else:
            positions.append(n)
    copies = arrays.device_copies([results[n] for n in positions]) if positions else []
    for position, copy in zip(positions, copies, strict=True):
        results[position] = copy
    if function.is_remote:
        arrays.send_to_host(at(small, results))
    function.is_plain = not (kernel.callbacks or kernel.obstacle or kernel.is_shared)
    return results


def _counters_of(kernel: Kernel) -> dict[int, StepCounter]:
    jaxpr = kernel.jitted_jaxpr()
    formulas = counters_of(jaxpr) if jaxpr else {}
    return {position: StepCounter(formula) for position, formula in formulas.items()}
