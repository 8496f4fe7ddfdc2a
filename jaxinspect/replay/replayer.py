"""Runs logged operations again, on the executables that the program itself used."""

import time
import traceback
from collections import Counter
from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack
from functools import partial
from typing import Any

import jax
import numpy as np

from ..capture.call_log import CallLog
from ..capture.callback_results import CallbackResults, RecordedResults
from ..capture.intervals import Page, Saved
from ..capture.kernels import Kernel
from ..capture.snapshots import Snapshot, snapshot_of
from ..hooks import executables
from ..hooks.replaying import replaying
from ..jaxpr import host_callbacks, interpreter, side_effects
from ..jaxpr.bodies import map_bodies
from ..jaxpr.jaxprs import Equation, Jaxpr, evaluate, open_jaxpr
from ..model.progress import Progress
from ..pysource.sites import at_user
from ..runtime import arrays
from ..runtime.allocation import MAKE_ROOM, is_out_of_memory
from ..runtime.devices import plain_avals
from ..runtime.settings import JaxContext
from .plans import (
    LoggedOperation,
    LogReader,
    OutOfReachError,
    Plan,
    params_to_replay,
    pure_jaxpr_of,
)

_BOOKMARK_AFTER_S = 0.25
_BOOKMARK_CALLS = 3
"""A NaN's cause is mostly within so many calls before the one that shows it."""
_IN_FLIGHT = 4

Wanted = tuple[int, Sequence[int]]
"""An operation's index, and values that exist just before or just after it."""


class Replayer:
    """One replay. `check` is given each operation that it runs, with the results."""

    def __init__(
        self,
        log: CallLog,
        reader: LogReader,
        callback_results: CallbackResults,
        progress: Progress,
        check: Callable[[LoggedOperation, Sequence[Any]], None],
    ) -> None:
        self._log, self._reader, self._callback_results = log, reader, callback_results
        self._progress, self._check = progress, check
        self._programs: dict[Kernel, Callable[[Sequence[Any]], list[Any]]] = {}
        self._recorded: RecordedResults | None = None
        self._is_unanswered = False
        self._context: JaxContext | None = None
        self._in_context = ExitStack()

    def values(
        self, wanted: Sequence[Wanted], doing: str = "Replaying", plan: Plan | None = None
    ) -> Iterator[list[Any]]:
        """The arrays of each group, in order. The next group's replay may donate them."""
        held: dict[int, Any] = {}
        try:
            yield from self._values(wanted, doing, plan or self._reader.plan(wanted), held)
        except (RuntimeError, ValueError) as error:
            if not is_out_of_memory(error):
                raise
            # A notebook keeps the last exception, whose frames would keep the device full.
            held.clear()
            traceback.clear_frames(error.__traceback__)
            raise MemoryError(f"{at_user()}The device ran out of memory. {MAKE_ROOM}") from None

    def _values(
        self, wanted: Sequence[Wanted], doing: str, plan: Plan, held: dict[int, Any]
    ) -> Iterator[list[Any]]:
        uses = Counter(x for operation in plan.operations for x in operation.arguments)
        uses.update(x for _, group in wanted for x in group)
        operations, done, began = plan.operations, 0, time.perf_counter()
        mark = -1 if self._log.is_shared else _bookmark_position(operations)
        for index, group in wanted:
            with self._in_context:
                self._in_context.callback(setattr, self, "_context", None)
                while done < len(operations) and _is_due(operations[done], index, group):
                    self._progress(doing, done / len(operations))
                    if done == mark and time.perf_counter() - began > _BOOKMARK_AFTER_S:
                        self._leave_bookmark(held)
                    self._step(operations[done], plan, held, uses)
                    done += 1
                with replaying():
                    found = self._take(group, plan, held, uses)
                if not self._log.is_shared:  # A GPU reports a lack of memory only now.
                    jax.block_until_ready(found)
            yield found
            del found

    def _take(
        self, values: Sequence[int], plan: Plan, held: dict[int, Any], uses: Counter[int]
    ) -> list[Any]:
        found = []
        for value in values:
            if value not in held:
                held[value] = self._load(value, plan.starts[value])
            uses[value] -= 1
            found.append(held[value] if uses[value] else held.pop(value))
        return found

    def _load(self, value: int, start: Saved | Page) -> Any:
        saved = self._reader.read(start)[1][value] if isinstance(start, Page) else start
        return saved.load() if isinstance(saved, Snapshot) else saved

    def _step(
        self, operation: LoggedOperation, plan: Plan, held: dict[int, Any], uses: Counter[int]
    ) -> None:
        kernel = operation.kernel
        if kernel.context is not self._context:
            self._in_context.close()
            self._in_context.callback(setattr, self, "_context", None)
            self._in_context.enter_context(kernel.context.restored())
            self._in_context.enter_context(replaying(kernel.context.of_runs))
            self._context = kernel.context
        results = self._run(operation, self._take(operation.arguments, plan, held, uses))
        self._check(operation, arrays.wait_if_on_several_cpus(results))
        held.update((n, x) for n, x in zip(operation.results, results, strict=True) if uses[n])
        if not operation.index % _IN_FLIGHT:  # Or progress would run ahead, and memory with it.
            jax.block_until_ready(results[:1])

    def _run(self, operation: LoggedOperation, args: Sequence[Any]) -> list[Any]:
        kernel = operation.kernel
        if kernel not in self._programs:
            self._programs[kernel] = self._program(kernel)
        if not kernel.callbacks:
            return self._programs[kernel](args)
        self._recorded = self._callback_results.during(operation.index, operation.index)
        results: list[Any] = jax.block_until_ready(self._programs[kernel](args))
        if self._is_unanswered:
            raise OutOfReachError("it depends on a callback whose result was not recorded")
        return results

    def _program(self, kernel: Kernel) -> Callable[[Sequence[Any]], list[Any]]:
        if kernel.compiled is not None:
            return partial(executables.call_flat, kernel.compiled)
        params = params_to_replay(kernel)
        if kernel.primitive is executables.TRANSFER:
            return partial(_transfer, params["sharding"])
        if kernel.primitive is executables.MUTATION:
            return _without_mutation(pure_jaxpr_of(kernel))
        if kernel.has_callbacks:
            params = map_bodies(
                params, partial(side_effects.with_recorded_callbacks, stand_in=self._stand_in)
            )
        return partial(interpreter.bind, kernel.primitive, params=params)

    def _stand_in(self, eqn: Equation) -> side_effects.RecordedCallback:
        token = host_callbacks.token_id(eqn.primitive.name, eqn.params)
        types = eqn.params["result_avals"]

        def answer(operands: Sequence[Any]) -> Sequence[Any]:
            results = self._recorded and self._recorded.take(token, operands)
            if results and not _have_types(results, types):  # The run failed here, so would this.
                results = None
            self._is_unanswered |= results is None
            return results or [np.zeros(x.shape, x.dtype) for x in types]

        return side_effects.RecordedCallback(answer)

    def _leave_bookmark(self, held: dict[int, Any]) -> None:
        self._log.bookmark = {}
        made = {n: x for n, x in held.items() if n >= 0 and arrays.is_device_array(x)}
        saved = {n: snapshot_of(x, self._log.store.put) for n, x in made.items()}
        self._log.bookmark = {n: x for n, x in saved.items() if x}


def _without_mutation(jaxpr: Jaxpr) -> Callable[[Sequence[Any]], list[Any]]:
    if cause := next(filter(None, map(side_effects.obstacle_of, open_jaxpr(jaxpr).eqns)), None):
        raise OutOfReachError(f"it uses {side_effects.REFERENCE}, and {cause}")
    return jax.jit(partial(evaluate, side_effects.strip_effects(jaxpr)))


def _have_types(results: Sequence[Any], types: Sequence[Any]) -> bool:
    given, declared = (
        [(x.shape, jax.dtypes.canonicalize_dtype(x.dtype)) for x in each]
        for each in (results, plain_avals(types))
    )
    return given == declared


def _transfer(sharding: Any, args: Sequence[Any]) -> list[Any]:
    return [jax.device_put(args[0], sharding, may_alias=False)]


def _is_due(operation: LoggedOperation, index: int, group: Sequence[int]) -> bool:
    return operation.index < index or (
        operation.index == index and any(x in operation.results for x in group)
    )


def _bookmark_position(operations: Sequence[LoggedOperation]) -> int:
    """A few jitted calls before the end. Only operations outside jit have a source."""
    calls = [n for n, x in enumerate(operations) if x.kernel.source is None]
    return calls[-_BOOKMARK_CALLS] if len(calls) > 2 * _BOOKMARK_CALLS else -1
