"""Records the operations that Python dispatches, and groups those outside jit into runs."""

import weakref
from collections.abc import Hashable
from functools import partial
from typing import Any

import jax

from ..capture.footprints import footprint, jaxpr_footprint
from ..capture.kernels import Kernel
from ..graph.arguments import Arguments
from ..hooks import active_traces, calls, executables, tape
from ..hooks.active_traces import ActiveTrace, trace_closed, trace_opened
from ..hooks.events import handles
from ..hooks.origins import Origin
from ..hooks.tape import operated
from ..jaxpr import jaxprs
from ..jaxpr.bodies import bodies_in
from ..model import Trace
from ..model.primitives import LOOPS
from ..pysource.sites import Sites
from ..runtime import arrays
from .call_buffer import CallBuffer
from .entries import RecordedOperation, RunEntry
from .traces import Traces

_OPERATION_WEIGHT = 2 * 2**10
_LONGEST_STRETCH = 256
PLAIN_VALUES = arrays.DEVICE_ARRAYS | {int, float, bool}
"""The types of values that are neither traced nor mutable."""
_new_operation = partial(tuple.__new__, RecordedOperation)


class Operations:
    def __init__(self, call_buffer: CallBuffer, traces: Traces, sites: Sites) -> None:
        self._call_buffer, self._traces, self._sites = call_buffer, traces, sites
        self._window = call_buffer.window
        self._open = weakref.WeakKeyDictionary[ActiveTrace, RunEntry]()

    @handles(trace_opened)
    def on_trace_opened(self, active: ActiveTrace, origin: Origin) -> None:
        call_buffer, trace = self._call_buffer, self._traces.of(active)
        if active.kind == "pmap" and active.parent is None:  # Before JAX 0.8 it is no jit.
            call_buffer.ignored += 1
        if not (active.is_eager and origin.is_users and trace):
            return
        if active.is_captured or self._entry_of(active.parent):
            return
        if not call_buffer.budget:
            call_buffer.ignored += 1
            return
        entry = self._begin(trace, (trace.kind, trace.name, trace.location))
        leaves = Arguments(origin.call).leaves if origin.call else {}
        given = {path: leaf for path, leaf in leaves.items() if _is_concrete(leaf)}
        if kernel := call_buffer.kernels.get(executables.ARGUMENTS, {}, (len(given), 0)):
            entry.index = call_buffer.add_operation(kernel, [*given.values()], ())
        entry.names = dict(zip(given, call_buffer.frozen([*given.values()]), strict=True))
        entry.counted = set(map(id, entry.names.values()))
        entry.weight += sum(map(footprint, entry.names.values()))
        self._open[active] = entry
        self._window.open.add(entry)
        self._window.add(entry)

    @handles(trace_closed)
    def on_trace_closed(self, active: ActiveTrace, error: BaseException | None) -> None:
        """The trace of `grad` closes twice: after its forward pass, and after its backward pass."""
        if (entry := self._open.get(active)) is None:
            return
        self._window.open.discard(entry)
        entry.returned += calls.returned_by_closing_trace() if error is None else []
        if error is None and entry.trace and not entry.function:
            entry.function = self._call_buffer.functions.of_transformation(
                entry.series, entry.trace, entry.names, entry.returned
            )
        if entry.is_too_large:
            entry.give_up()

    @handles(operated)
    def on_operated(self, primitive: Any, args: Any, params: Any, results: Any) -> None:
        self.add(primitive, args, params, results)

    def add(
        self,
        primitive: Any,
        args: Any,
        params: Any,
        results: Any,
        kernels: dict[Any, Kernel] | None = None,
    ) -> None:
        """Record an operation. `kernels` caches, by traceback, those of one of JAX's own jits."""
        call_buffer = self._call_buffer
        is_plain = PLAIN_VALUES.issuperset(map(type, operands := (*args, *results)))
        if not (is_plain or all(map(_is_concrete, operands))):
            return
        entry = self._entry_of(active) if (active := active_traces.thread.active) else None
        may_be_users = primitive is tape.JIT and not entry and not (kernels and active is None)
        function = call_buffer.functions.of_jit(params) if may_be_users else None
        source, kernel = tape.current_source(), None
        if call_buffer.budget and not function:
            kernel = kernels.get(source.traceback) if kernels else None
            kernel = kernel or call_buffer.kernels.get(
                primitive, params, (len(args), len(results)), source
            )
            if kernel and kernels is not None:
                kernels[source.traceback] = kernel
            if kernel and not entry and primitive.name in LOOPS:
                function = call_buffer.functions.of_loop(kernel, args, results)
        if function:
            function.location = self._sites.here()
            call_buffer.add_call(function, args, results)
        elif call_buffer.budget:
            self._add(entry, kernel, primitive, args, params, results, source)

    def _add(self, entry: RunEntry | None, kernel: Kernel | None, *operation: Any) -> None:
        primitive, args, params, results, source = operation
        call_buffer, index = self._call_buffer, None
        if primitive.name == "stage" and not arrays.is_device_array(args[0]):  # `jnp.asarray`
            call_buffer.on_transferred(args, results)
        elif kernel:
            index = call_buffer.add_operation(kernel, args, results)
        entry = entry or self._stretch()
        if entry.is_too_large:
            return
        args = [*args] if PLAIN_VALUES.issuperset(map(type, args)) else call_buffer.frozen(args)
        entry.operations.append(_new_operation((primitive, args, params, results, source, index)))
        weight, counted = _OPERATION_WEIGHT, entry.counted
        for array in (*args, *results):
            if id(array) not in counted:
                counted.add(id(array))
                weight += footprint(array)
        if not (kernel and kernel.is_held):
            weight += sum(jaxpr_footprint(body) for _, body in bodies_in(params))
        entry.weight += weight
        if entry.weight > self._window.budget:
            weight -= entry.weight
            entry.give_up()
        self._window.spend(weight)

    def _begin(self, trace: Trace | None, key: Hashable) -> RunEntry:
        self._call_buffer.flush()
        series = self._call_buffer.functions.series[key]
        location = trace.location if trace else None
        entry = RunEntry(series, series.advance(), trace, location, [], _OPERATION_WEIGHT)
        entry.x64 = jaxprs.is_x64()
        return entry

    def _stretch(self) -> RunEntry:
        """The entry for an operation that belongs to no function."""
        last = self._window.items[-1] if self._window.items else None
        if (
            isinstance(last, RunEntry)
            and not (last.trace or last.is_too_large)
            and len(last.operations) < _LONGEST_STRETCH
            and last.weight <= self._window.weight // 4
        ):
            return last
        self._window.add(entry := self._begin(None, None))
        return entry

    def _entry_of(self, active: ActiveTrace | None) -> RunEntry | None:
        while active is not None and active not in self._open:
            active = active.parent
        return None if active is None else self._open[active]


def _is_concrete(value: Any) -> bool:
    return not isinstance(value, jax.core.Tracer)
