"""Records the operations that Python dispatches, and groups those outside jit into runs."""

import weakref
from typing import Any

import jax

from ..capture.footprints import footprint, jaxpr_footprint, nbytes
from ..capture.kernels import Kernel
from ..capture.snapshots import INLINE_BYTES
from ..graph.arguments import Arguments
from ..hooks import active_traces, calls, executables, tape
from ..hooks.active_traces import ActiveTrace, trace_closed, trace_opened
from ..hooks.events import handles
from ..hooks.origins import Origin
from ..hooks.tape import operated
from ..jaxpr.bodies import bodies_in
from ..jaxpr.side_effects import REFERENCE
from ..model.primitives import LOOPS
from ..pysource.sites import Sites
from ..runtime import arrays
from .call_buffer import OPERATION_WEIGHT, CallBuffer, new_operation
from .entries import RunEntry
from .traces import Traces

PLAIN_VALUES = arrays.DEVICE_ARRAYS | {int, float, bool}
"""The types of values that are neither traced nor mutable."""
_TRANSFERS = "stage", "device_put"
"""`jnp.asarray` binds one of these."""


class Operations:
    def __init__(self, call_buffer: CallBuffer, traces: Traces, sites: Sites) -> None:
        self._call_buffer, self._traces, self._sites = call_buffer, traces, sites
        self._window = call_buffer.window
        self._open = weakref.WeakKeyDictionary[ActiveTrace, RunEntry]()
        self._newest_kernel = -1

    @handles(trace_opened)
    def on_trace_opened(self, active: ActiveTrace, origin: Origin) -> None:
        call_buffer, trace = self._call_buffer, self._traces.of(active)
        if active.kind == "pmap" and active.owns_jaxpr and not active.parent:  # Before JAX 0.8.
            call_buffer.ignored += 1
        if not (active.is_eager and origin.is_users and trace):
            return
        if active.is_captured or self._entry_of(active.parent):
            return
        if not call_buffer.budget:
            call_buffer.ignored += 1
            return
        call_buffer.flush()
        entry = call_buffer.begin_run(trace, (trace.kind, trace.name, trace.location))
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
        self.add(primitive, args, params, results, tape.current_source())

    def add(
        self,
        primitive: Any,
        args: Any,
        params: Any,
        results: Any,
        source: Any,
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
        kernel = None
        if call_buffer.budget and not function:
            kernel = kernels.get(source.traceback) if kernels else None
            kernel = kernel or call_buffer.kernels.get(
                primitive, params, (len(args), len(results)), source
            )
            if kernel and kernels is not None:
                kernels[source.traceback] = kernel
            if kernel and not is_plain and any(map(arrays.is_ref, args)):
                kernel.obstacle = kernel.obstacle or REFERENCE
                if not (entry or primitive.name in LOOPS):
                    results = ()  # A search finds them in the log, where `Mutations` put them.
            if kernel and not entry and primitive.name in LOOPS:
                function = call_buffer.functions.of_loop(kernel, args, results)
        if function:
            call_buffer.add_call(function, self._sites.here(), args, results)
        elif call_buffer.budget:
            self._add(entry, kernel, primitive, args, params, results, source)

    def _add(self, entry: RunEntry | None, kernel: Kernel | None, *operation: Any) -> None:
        primitive, args, params, results, source = operation
        call_buffer, index = self._call_buffer, None
        if primitive.name in _TRANSFERS and not any(map(arrays.is_device_array, args)):
            call_buffer.on_transferred(args, results)
            args = [  # The log's one copy of a large array is filed under the result.
                call_buffer.log.snapshot_of(result) if nbytes(x) > INLINE_BYTES else x
                for x, result in zip(args, results, strict=True)
            ]
        elif kernel:
            index = call_buffer.add_operation(kernel, args, results)
        else:  # A callback is not logged, but the checks read its arguments.
            for large in (x for x in args if nbytes(x) > INLINE_BYTES):
                if not arrays.is_device_array(large):
                    call_buffer.log.save_constant(large)
        call_buffer.flush()
        entry = entry or call_buffer.stretch()
        if entry.is_too_large:
            return
        if kernel and kernel.number > self._newest_kernel:
            self._newest_kernel = kernel.number
            self._window.mark_novel(entry)
        args = [*args] if PLAIN_VALUES.issuperset(map(type, args)) else call_buffer.frozen(args)
        if any(x is None for x in args):  # There was no room for a copy.
            call_buffer.give_up(entry)
            return
        entry.operations.append(new_operation((primitive, args, params, results, source, index)))
        weight, counted = OPERATION_WEIGHT, entry.counted
        for array in (*args, *results):
            if id(array) not in counted:
                counted.add(id(array))
                weight += footprint(array)
        if not (kernel and kernel.is_held):
            weight += sum(jaxpr_footprint(body) for _, body in bodies_in(params))
        call_buffer.add_weight(entry, weight)

    def _entry_of(self, active: ActiveTrace | None) -> RunEntry | None:
        while active is not None and active not in self._open:
            active = active.parent
        return None if active is None else self._open[active]


def _is_concrete(value: Any) -> bool:
    return not isinstance(value, jax.core.Tracer)
