"""Turns the events of what ran into the call log, and into runs for the checks to look at."""

import time
import weakref
from collections.abc import Callable, Hashable, Sequence
from typing import Any

import jax
import numpy as np

from ..capture.call_log import CallLog
from ..capture.callback_results import CallbackResults
from ..capture.footprints import footprint, jaxpr_footprint
from ..capture.growth import growth_of
from ..capture.kernels import Kernel, Kernels
from ..capture.scalars import joined
from ..capture.store import Store
from ..compat import arrays, calls, executables, jaxprs, scopes, tape
from ..compat.origins import Origin
from ..compat.scopes import Scope
from ..model import Location, Trace
from ..transform.arguments import Arguments
from .caches import Caches, Callee, Watcher
from .entries import Entry, Function, Operation, frozen, is_deleted
from .functions import CONTROL_FLOW, Functions
from .ledger import Ledger
from .retention import Call, Retention, lightened
from .traces import Traces
from .window import Window

_OPERATION_WEIGHT = 2 * 2**10
_LONGEST_STRETCH = 256
_LOCATED_CALLS = 32
"""Later calls of an executable are taken to come from the same line as this one."""
_MOST_COPIED = 4 * 2**20
"""A run holds a NumPy argument up to this size itself, and takes a larger one from the log."""
_EARLY_GROWTH = 10
"""A curve that has grown this much may be diverging, so the way back to its start is kept."""
_new_call = tuple.__new__


class Journal:
    def __init__(
        self, ledger: Ledger, traces: Traces, caches: Caches, look_up: Callable[..., None]
    ) -> None:
        self._ledger, self._traces = ledger, traces
        self.budget = budget = ledger.limits.kept_bytes
        self.log = CallLog(Store(budget // 2, ledger.limits.disk_bytes if budget else 0))
        self.kernels = Kernels(budget // 16, self.log.save_constant)
        self.functions = Functions(self.log, self.kernels, traces, caches, look_up)
        self.callback_results = CallbackResults(self.log)
        self._retention = Retention(budget * 3 // 16, self.log)
        self.window = Window(self._retention, budget * 3 // 16)
        self.ignored = 0
        """The calls of the user's functions that there was no budget for."""
        self._open = weakref.WeakKeyDictionary[Scope, Entry]()

    def add_call_of(self, trace: Trace, jaxpr: Any, args: Any, results: Any) -> None:
        """Add a run that was not heard, but computed."""
        params = {"jaxpr": jaxpr, "name": trace.name, "donated_invars": (False,) * len(args)}
        kernel = Kernel(
            -1, tape.JIT, len(args), len(results), self.kernels.context(), None, lambda: params
        )
        function = self.functions.add(kernel, trace, kernel, jaxpr)
        call = Call(function, 0, function.series.advance(), trace.location, args, results, None)
        self.window.items.append(call)

    def on_scope_opened(self, scope: Scope, origin: Origin) -> None:
        trace = self._traces.of(scope)
        if not (scope.is_eager and origin.is_users and trace):
            return
        if scope.is_captured or self._entry_of(scope.parent):
            return
        if not self.budget:
            self.ignored += 1
            return
        entry = self._begin(trace, (trace.kind, trace.name, trace.location), trace.location)
        leaves = Arguments(origin.call).leaves if origin.call else {}
        entry.names = {x: leaf for x, leaf in leaves.items() if _is_concrete(leaf)}
        if kernel := self.kernels.get(executables.ARGUMENTS, {}, (len(entry.names), 0)):
            entry.index = self.log.append(kernel, [*entry.names.values()], ())
        entry.names = dict(zip(entry.names, self._frozen([*entry.names.values()]), strict=True))
        entry.counted = set(map(id, entry.names.values()))
        entry.weight += sum(map(footprint, entry.names.values()))
        self._open[scope] = entry
        self.window.open.add(entry)
        self.window.add(entry)

    def on_scope_closed(self, scope: Scope, error: BaseException | None) -> None:
        if (entry := self._open.get(scope)) is None:
            return
        self.window.open.discard(entry)
        if error is None and entry.trace and not entry.function:
            entry.returned = calls.returned_by_closing_scope()
            entry.function = self.functions.of_transformation(
                entry.series, entry.trace, entry.names, entry.returned
            )
        elif error is None and not entry.is_too_large:
            entry.returned += calls.returned_by_closing_scope()
        if entry.is_too_large:
            entry.give_up()

    def on_operated(self, primitive: Any, args: Any, params: Any, results: Any) -> None:
        if not all(map(_is_concrete, (*args, *results))):
            return
        entry = self._entry_of(scopes.current())
        function = self.functions.of_jit(params) if not entry and primitive is tape.JIT else None
        if function:
            function.location = self._ledger.sites.here()
            return self._add_call(function, args, results)
        if not self.budget:
            return
        source = tape.current_source()
        kernel = self.kernels.get(primitive, params, (len(args), len(results)), source)
        is_loop = not entry and kernel and primitive.name in CONTROL_FLOW
        if kernel and is_loop and (function := self.functions.of_loop(kernel, args, results)):
            function.location = self._ledger.sites.here()
            return self._add_call(function, args, results)
        index = None
        if primitive.name == "stage" and not arrays.is_device_array(args[0]):  # `jnp.asarray`
            self.on_transferred(args, results)
        elif kernel:
            index = self._log_operation(kernel, args, results)
        if not (entry := entry or self._stretch()).is_too_large:
            operation = Operation(primitive, self._frozen(args), params, results, source, index)
            self._add_operation(entry, operation, kernel)

    def _add_operation(self, entry: Entry, operation: Operation, kernel: Kernel | None) -> None:
        entry.operations.append(operation)
        weight = _OPERATION_WEIGHT
        for array in (*operation.args, *operation.results):
            if id(array) not in entry.counted:
                entry.counted.add(id(array))
                weight += footprint(array)
        if not (kernel and kernel.is_held):
            weight += sum(jaxpr_footprint(body) for _, body in jaxprs.bodies_of(operation))
        entry.weight += weight
        if entry.weight > self.budget * 3 // 16:
            weight -= entry.weight
            entry.give_up()
        self.window.spend(weight)

    def on_resolved(self, callee: Callee) -> None:
        if callee.params and not calls.is_bare_primitive(callee.jitted):
            callee.watchers.append(self._watcher(callee, callee.params))

    def _watcher(self, callee: Callee, params: dict[str, Any]) -> Watcher:
        leaves_of = calls.flattener(callee.jitted, callee.args, callee.kwargs)
        function, jitted = self.functions.of_jit(params), weakref.ref(callee.jitted)
        # The jaxpr may lead back to the jitted function, which would then never go.
        jaxpr, rest = weakref.ref(params["jaxpr"]), params | {"jaxpr": None}
        donated = [n for n, is_donated in enumerate(params["donated_invars"]) if is_donated]
        unlocated, thread, flatten = _LOCATED_CALLS, scopes.thread, calls.flatten

        def note_call(args: Any, kwargs: Any, result: Any) -> None:
            nonlocal unlocated
            args = leaves_of(args, kwargs) if leaves_of else args
            results = flatten(result)[0]
            if donated and self.budget and self.log.has_lost([args[n] for n in donated]):
                self._expect_donation([args[n] for n in donated])
                if jaxpr() is not None:
                    executables.leave_fast_path(jitted())
            if function is None or thread.scope is not None:
                if not tape.thread.is_inside and (held := jaxpr()) is not None:
                    self.on_operated(tape.JIT, args, rest | {"jaxpr": held}, results)
                return
            if unlocated:
                function.location, unlocated = self._ledger.sites.here(), unlocated - 1
            self._add_call(function, args, results)

        return note_call

    def on_will_donate(self, args: Sequence[Any], flags: Sequence[bool]) -> None:
        donated = [x for x, is_donated in zip(args, flags, strict=False) if is_donated]
        if self.budget:
            self._expect_donation(donated)
            if self.log.save_before_donation(donated):
                executables.stay_in_python()

    def _expect_donation(self, donated: Sequence[Any]) -> None:
        types = {(x.shape, x.dtype) for x in donated if arrays.is_device_array(x)}
        if not types <= self.log.donated_types:
            self.window.read_all()  # No copies were made of the scalars that are about to go.
            self.log.donated_types |= types
            self.functions.expect_donations()

    def on_will_call_compiled(self, compiled: Any, args: Any, kwargs: Any) -> None:
        flags = self.functions.donations_of(compiled)
        if self.budget and any(flags):
            leaves = calls.flatten((args, kwargs))[0]
            donated = [x for x, is_donated in zip(leaves, flags, strict=False) if is_donated]
            self._expect_donation(donated)
            self.log.save_before_donation(donated)

    def on_called_compiled(self, compiled: Any, args: Any, kwargs: Any, result: Any) -> None:
        flat, results = calls.flatten((args, kwargs))[0], calls.flatten(result)[0]
        if function := self.functions.of_compiled(compiled, args, kwargs, flat, results):
            if function.series.count < _LOCATED_CALLS or function.location is None:
                function.location = self._ledger.sites.here()
            self._add_call(function, flat, results)

    def on_transferred(self, sources: Sequence[Any], results: Sequence[Any]) -> None:
        for source, result in zip(sources, results, strict=True):
            if not (self.budget and arrays.is_device_array(result)) or result is source:
                continue
            if not arrays.is_device_array(source):
                self.log.add_transfer(source, result)
            elif not is_deleted(source):
                params = {"sharding": result.sharding if result.committed else None}
                if kernel := self.kernels.get(executables.TRANSFER, params, (1, 1)):
                    self._log_operation(kernel, [source], [result])

    def on_ended(self, _: BaseException | None) -> None:
        self.log.save_waiting(only_if_ready=True)
        self.window.open.clear()
        self.window.read_all(may_wait=False)
        self.functions.clear()
        self.kernels.clear()

    def _add_call(self, function: Function, args: Sequence[Any], results: Sequence[Any]) -> None:
        series, kernel = function.series, function.kernel
        number = series.count
        series.count = number + 1
        if kernel is None:
            series.unread += 1
            return
        inputs = self.log.inputs
        index = self.log.append(kernel, args, results)
        if self.log.inputs != inputs:  # Only then can there be a NumPy array among them.
            args = self._frozen(args)
        if not function.is_plain:
            results = self._prepared(function, kernel, index, results)
        call = _new_call(
            Call, (function, function.weight, number, function.location, args, results, index)
        )
        self.window.add(lightened(call) if function.weight > self._retention.window else call)
        if time.perf_counter() > self.log.due:
            self.log.start_interval(self._before_checkpoint)

    def _prepared(
        self, function: Function, kernel: Kernel, index: int, results: Sequence[Any]
    ) -> Sequence[Any]:
        """Arrange for the small results to be readable later, without waiting for them now."""
        scalars, results = function.scalars, list(results)
        self.callback_results.add_operation(kernel, index)
        positions = [n for n in scalars.to_copy if arrays.is_device_array(results[n])]
        copies = arrays.device_copies([results[n] for n in positions]) if positions else []
        for position, copy in zip(positions, copies, strict=True):
            results[position] = copy
        small = [results[n] for n in scalars.to_read if arrays.is_device_array(results[n])]
        is_remote = small and not arrays.is_on_cpu(small[0])
        for array in small if is_remote else ():
            arrays.start_host_copy(array)
        function.is_plain = not (is_remote or positions or kernel.callbacks)
        return results

    def _log_operation(self, kernel: Kernel, args: Sequence[Any], results: Sequence[Any]) -> int:
        index = self.log.append(kernel, args, results)
        if kernel.callbacks:
            self.callback_results.add_operation(kernel, index)
        if time.perf_counter() > self.log.due:
            self.log.start_interval(self._before_checkpoint)
        return index

    def _before_checkpoint(self) -> None:
        """Find what must stay in reach, before anything is given up for room."""
        self.window.read_all(may_wait=False)
        for series in [*self.functions.series.values()]:
            for function in series.functions[-1:] if series.count > series.watched else ():
                rows = joined([*function.scalars.rows(last_chunks=1)])
                for position in [n for n in function.scalars.inexact if n in rows.values][:8]:
                    curve = rows.values[position]
                    if curve.dtype.kind != "c" and (growth := growth_of(curve, _EARLY_GROWTH)):
                        self.log.protect(int(rows.indices[growth.start]))
            series.watched = series.count

    def _frozen(self, args: Sequence[Any]) -> list[Any]:
        return [
            (self.log.snapshot_of(x) if x.nbytes > _MOST_COPIED else frozen(x))
            if isinstance(x, np.ndarray)
            else x
            for x in args
        ]

    def _begin(self, trace: Trace | None, key: Hashable, location: Location | None) -> Entry:
        series = self.functions.series[key]
        entry = Entry(series, series.advance(), trace, location, [], _OPERATION_WEIGHT)
        entry.x64 = jaxprs.is_x64()
        return entry

    def _stretch(self) -> Entry:
        """The entry for an operation that belongs to no function."""
        last = self.window.items[-1] if self.window.items else None
        if (
            isinstance(last, Entry)
            and not (last.trace or last.is_too_large)
            and len(last.operations) < _LONGEST_STRETCH
            and last.weight <= self._retention.window // 4
        ):
            return last
        self.window.add(entry := self._begin(None, None, None))
        return entry

    def _entry_of(self, scope: Scope | None) -> Entry | None:
        while scope is not None and scope not in self._open:
            scope = scope.parent
        return None if scope is None else self._open[scope]


def _is_concrete(value: Any) -> bool:
    return not isinstance(value, jax.core.Tracer)
