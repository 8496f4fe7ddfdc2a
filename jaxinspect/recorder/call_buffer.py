"""Adds each call to the call log, and to the recent runs that the checks read."""

import time
from collections.abc import Callable, Sequence
from functools import partial
from itertools import chain, count, repeat
from operator import attrgetter
from typing import Any

import numpy as np

from ..capture.call_log import CallLog
from ..capture.callback_results import CallbackResults
from ..capture.growth import growth_of
from ..capture.kernels import Kernel, Kernels
from ..capture.scalars import joined
from ..capture.snapshots import INLINE_BYTES
from ..capture.store import Store
from ..hooks import executables, tape
from ..hooks.events import handles, recording_ended
from ..hooks.executables import transferred
from ..model import Trace
from ..pysource.sites import Sites
from ..runtime import arrays
from ..runtime.ranks import is_shared
from .caches import Caches
from .entries import RecordedFunction, is_deleted
from .functions import LEAST_WEIGHT, RecordedFunctions
from .log_writer import Limits
from .process import ProcessWatch
from .retention import CallEntry, RecentRuns, RetentionPolicy, lightened
from .traces import Traces

BATCH = 128
_EARLY_GROWTH = 10
"""A curve that has grown this much may be diverging, so the way back to its start is kept."""
_WATCHED_CURVES = 8
_KERNEL_NUMBER, _LOCATION = attrgetter("kernel.number"), attrgetter("location")
_new_call = partial(tuple.__new__, CallEntry)


class CallBuffer:
    """Owns what a replay needs. Of `max_bytes`, the store gets 1/2, runs 3/8 and jaxprs 1/8."""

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
        self.kernels = Kernels(budget // 16, self.log.save_constant)
        self.functions = RecordedFunctions(self.log, self.kernels, traces, caches, look_up)
        self.process = ProcessWatch(self.log, sites)
        self.callback_results = CallbackResults(self.log)
        self.window = RecentRuns(RetentionPolicy(budget * 3 // 16, self.log), budget * 3 // 16)
        self.batch: list[tuple[RecordedFunction, int, Sequence[Any], Sequence[Any]]] = []
        """Tiny calls that `flush` is yet to log, each with its step, arguments and results."""
        self.ignored = 0
        """The runs that are not logged: for want of a budget, or those of `pmap` before JAX 0.8."""
        self.on_checkpoint: Callable[[], None] = lambda: None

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
        self, function: RecordedFunction, args: Sequence[Any], results: Sequence[Any]
    ) -> None:
        self.flush()
        number, kernel = function.series.advance(), function.kernel
        if kernel is None:
            function.series.unread += 1
            return
        inputs = self.log.inputs
        index = self._append(kernel, args, results)
        if self.log.inputs != inputs:  # Only then can there be a NumPy array among them.
            args = self.frozen(args)
        if not function.is_plain:
            results = _readable_later(function, kernel, results)
        call = CallEntry(function, function.weight, number, function.location, args, results, index)
        self.window.add(lightened(call) if function.weight > self.window.weight else call)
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
        """Log the batch of tiny calls. One by one, that would take longer than they do."""
        if not self.batch:
            return
        with self.log.lock:
            if not (batch := self.batch[:]):
                return
            del self.batch[: len(batch)]
            functions, numbers, args, results = zip(*batch, strict=True)
            flat = [*chain.from_iterable(args)], [*chain.from_iterable(results)]
            indices = count(self.log.extend([*map(_KERNEL_NUMBER, functions)], *flat))
        weights, locations = repeat(LEAST_WEIGHT), map(_LOCATION, functions)
        calls = zip(functions, weights, numbers, locations, args, results, indices, strict=False)
        self.window.extend([*map(_new_call, calls)], LEAST_WEIGHT * len(batch))
        self._checkpoint_if_due()

    def frozen(self, args: Sequence[Any]) -> list[Any]:
        """Copy the NumPy arrays, which may be overwritten. Large ones share the log's copy."""
        return [
            (self.log.snapshot_of(x) if x.nbytes > INLINE_BYTES else x.copy())
            if isinstance(x, np.ndarray)
            else x
            for x in args
        ]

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
    function: RecordedFunction, kernel: Kernel, results: Sequence[Any]
) -> list[Any]:
    """Copy the scalars that may be donated, and send the small results to the host."""
    scalars, results = function.scalars, list(results)
    positions = [n for n in scalars.to_copy if arrays.is_device_array(results[n])]
    copies = arrays.device_copies([results[n] for n in positions]) if positions else []
    for position, copy in zip(positions, copies, strict=True):
        results[position] = copy
    small = [results[n] for n in scalars.to_read if arrays.is_device_array(results[n])]
    is_remote = small and not arrays.is_on_cpu(small[0])
    for array in small if is_remote else ():
        arrays.start_host_copy(array)
    function.is_plain = not (
        is_remote or positions or kernel.callbacks or kernel.obstacle or kernel.is_shared
    )
    return results
