"""Takes a tiny call from the post hook, and only queues it.

The call takes a few microseconds, so each line here costs a percent or two of it.
"""

from collections.abc import Sequence
from time import perf_counter
from types import FrameType
from typing import Any

from .._jax import source_info_util
from ..hooks import events, tape
from ..hooks.shortcuts import Shortcut
from ..runtime.arrays import cpu_copy, device_copies
from .batches import CopiedResults, TinyCall, TinyOperation, results_in
from .call_buffer import OPERATION_WEIGHT, CallBuffer
from .entries import RecordedFunction
from .executable import Executable
from .hits import Hit


def call_shortcut(
    call_buffer: CallBuffer,
    hit: Hit,
    executable: Executable,
    function: RecordedFunction,
    callers: dict[int, TinyCall],
) -> Shortcut:
    """For a function of the user's. It takes the calls of `callers`, by their instruction."""
    tiny, pending, watchers = call_buffer.tiny, call_buffer.tiny.pending, hit.watchers
    leaves_of, results_of = executable.leaves_of, executable.results_of
    to_copy = function.scalars.to_copy
    tiny.expect(executable.weight)

    def take_call(args: Any, kwargs: Any, result: Any, caller: FrameType) -> bool:
        call = callers.get(caller.f_lasti)
        if call is None or call.code is not caller.f_code or not function.is_plain:
            return False
        leaves = args if leaves_of is None else leaves_of(args, kwargs)
        results = result if results_of is None else results_of(result)
        if to_copy:
            results = _with_copies(results_in(results), to_copy, function.is_remote)
        pending.extend((call, perf_counter(), leaves, results))
        if len(pending) >= tiny.limit:
            events.guarded(tiny.on_full)
        if watchers:
            for watcher in watchers:
                watcher(args, kwargs, result)
        return True

    return take_call


def _with_copies(results: Sequence[Any], positions: list[int], is_remote: bool) -> CopiedResults:
    copied = CopiedResults(results)
    copied.readable = [*results]
    for n in positions:
        copied.readable[n] = device_copies([results[n]])[0] if is_remote else cpu_copy(results[n])
    return copied


def operation_shortcut(call_buffer: CallBuffer, hit: Hit, executable: Executable) -> Shortcut:
    """For one of JAX's own jits, whose caller is mostly JAX too, and so goes by its traceback."""
    tiny, pending, known = call_buffer.tiny, call_buffer.tiny.pending, dict[Any, TinyOperation]()
    leaves_of, results_of = executable.leaves_of, executable.results_of
    sources = source_info_util._source_info_context
    traceback_here = source_info_util.Traceback.get_traceback
    tiny.expect(weight := OPERATION_WEIGHT + executable.weight)

    def learn(source: Any) -> TinyOperation | None:
        params = executable.params()
        kernel = params and call_buffer.kernels.get(tape.JIT, params, executable.counts, source)
        if kernel and kernel.is_plain:
            known[source.traceback] = TinyOperation(kernel, hit.entries, params, weight)
        return known.get(source.traceback)

    def take_operation(args: Any, kwargs: Any, result: Any, _: FrameType) -> bool:
        if tape.thread.is_inside:
            return False
        context = sources.context  # As `current_source`, which makes an object each time.
        traceback = context.traceback or traceback_here()
        operation = known.get(traceback) or events.guarded(
            learn, context.replace(traceback=traceback)
        )
        if not operation:
            return False
        source = operation.kernel.source
        if source.name_stack is not context.name_stack:
            source = context.replace(traceback=traceback)
        leaves = args if leaves_of is None else leaves_of(args, kwargs)
        pending.extend((operation, source, leaves, results_of(result) if results_of else result))
        if len(pending) >= tiny.limit:
            events.guarded(tiny.on_full)
        for watcher in hit.watchers:
            watcher(args, kwargs, result)
        return True

    return take_operation
