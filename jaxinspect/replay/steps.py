"""The runs of a recording by step: those that it kept, and any other by a replay."""

import bisect
import weakref
from collections.abc import Callable, Container, Iterator, Sequence
from contextlib import suppress
from dataclasses import replace
from typing import Any

import numpy as np

from .._jax import shims
from ..capture.kernels import Kernel, with_original_constants
from ..capture.scalars import ScalarRows, joined, over_devices
from ..hooks import executables, tape
from ..hooks.replaying import replaying
from ..model.progress import Progress
from ..recorder.call_buffer import CallBuffer
from ..recorder.entries import (
    SMALL_BYTES,
    RecordedFunction,
    RecordedOperation,
    RunEntry,
    Series,
    SharedOperation,
    any_failed,
    is_deleted,
    is_on_host,
    strong,
)
from ..recorder.held_calls import CallEntry, is_finished
from ..runtime import arrays
from ..runtime.arrays import host_view
from ..runtime.ranks import is_shared, poll
from .differences import Difference, is_reordering
from .plans import (
    GoneError,
    LoggedOperation,
    LogReader,
    OutOfReachError,
    params_to_replay,
    pure_jaxpr_of,
)
from .replayer import Replayer, Wanted

MOST_TURNS = 8
"""How many models may take turns in one function."""
_GRACE_S = 0.5
"""How long the last call may take to finish, where it may be waiting for another rank."""


class Steps:
    """A view of the recorded runs so far. It caches a lot, so make a new one for each query."""

    def __init__(self, call_buffer: CallBuffer, differences: dict[Series, Difference]) -> None:
        """`differences` gets, for each function, the first and worst kind of `Difference`."""
        call_buffer.flush()
        items = call_buffer.window.everything
        if is_job := call_buffer.log.is_shared:
            poll(lambda: all(map(is_finished, items()[-1:])), _GRACE_S)
        call_buffer.log.save_waiting()
        call_buffer.window.read_all()
        self._call_buffer, self._differences = call_buffer, differences
        self.log = LogReader(call_buffer.log, call_buffer.kernels.all)
        self._rows: dict[RecordedFunction, ScalarRows] = {}
        self._indices: dict[Series, tuple[np.ndarray, np.ndarray]] = {}
        self._params: dict[RecordedFunction, dict[str, Any] | None] = {}
        self._originals: dict[int, Any] = {}
        self._by_kernel: dict[Kernel | None, list[RecordedFunction]] = {}
        for series in [*call_buffer.functions.series.values()]:
            for function in series.functions:
                self._by_kernel.setdefault(function.kernel, []).append(function)
        finished = [x for x in items() if not is_job or is_finished(x)]
        self.unfinished = len(items()) - len(finished) if is_job else 0
        """How many runs may still be waiting for another rank."""
        found = map(self._entry, finished)
        self.kept = [x for x in found if x and (x.operations or x.is_too_large)]
        """The first runs, those around each new NaN, and the latest, in order."""
        self._kept_by_step = {(x.series, x.number): x for x in reversed(self.kept)}

    def _entry(self, item: CallEntry | RunEntry) -> RunEntry | None:
        if isinstance(item, RunEntry):
            held = (x for y in item.operations for x in (*y.args, *y.results))
            if self._call_buffer.log.is_shared and any(map(is_shared, held)):
                names, returned = dict.fromkeys(item.names), [*map(_replica, item.returned)]
                return replace(
                    item, operations=[], is_too_large=True, names=names, returned=returned
                )
            return with_arrays(_without_failures(item), self._as_it_was)
        function = item.function
        if (params := self._params_of(function)) is None:
            return None
        assert function.kernel
        kind: type[RecordedOperation]
        if any_failed(item.results):
            return None
        if function.kernel.is_shared:  # Whatever computed with its arrays would start a collective.
            kind, args, results = (
                SharedOperation,
                [None] * len(item.args),
                [*map(_replica, item.results)],
            )
        else:
            kind, args, results = (
                RecordedOperation,
                [*map(self._as_it_was, item.args)],
                [*map(_unless_half_donated, item.results)],
            )
        for (step, position), copy in function.series.evidence.items():
            if step == item.number and _is_lost(results[position]):
                results[position] = copy
        call = kind(tape.JIT, args, params, results, None, item.index)
        entry = RunEntry(
            function.series, item.number, function.trace, item.location, [call], 0, True
        )
        entry.function, entry.index = function, item.index
        entry.context = function.kernel.context.of_runs
        return entry

    def _params_of(self, function: RecordedFunction) -> dict[str, Any] | None:
        if function not in self._params:
            kernel = function.kernel
            params = function.wrapped or (kernel.held_params() if kernel else None)
            if (
                params
                and kernel
                and (jaxpr := with_original_constants(params["jaxpr"], kernel))
                is not params["jaxpr"]
            ):
                params = params | {"jaxpr": jaxpr}
            self._params[function] = params
        return self._params[function]

    def _as_it_was(self, held: Any) -> Any:
        """The array, or its snapshot if it shares a NumPy buffer that was overwritten since."""
        array: Any = held() if type(held) is weakref.ref else held
        if not arrays.is_device_array(array):
            return held
        if arrays.has_deleted_shard(array):
            return _unless_half_donated(held)
        if id(array) not in self._originals:
            copy = self._call_buffer.log.snapshot_of(array)
            is_changed = (
                copy and arrays.is_on_cpu(array) and not copy.matches(array, is_thorough=False)
            )
            self._originals[id(array)] = array, copy.load() if copy and is_changed else None
        original = self._originals[id(array)][1]
        return held if original is None else original

    def rows(self, function: RecordedFunction) -> ScalarRows:
        """Without the calls that failed, as if each had raised at once."""
        if function not in self._rows:
            self._rows[function] = joined([*function.scalars.rows()]).without(
                function.series.failed
            )
        return self._rows[function]

    def at(self, series: Series, step: int) -> RunEntry:
        """The run at a step. Unless it was kept, it has no arrays but its scalar results."""
        if kept := self._kept_by_step.get((series, step)):
            return kept
        for function in series.functions:
            if len(row := np.flatnonzero(self.rows(function).steps == step)):
                return self._from_row(function, int(row[0]))
        raise OutOfReachError("it was not recorded, or it raised an error")

    def calls_near(self, series: Series, start: int, direction: int) -> Iterator[RunEntry]:
        """The calls from `start` on, as far as the next turn of the same model may lie."""
        with suppress(OutOfReachError):
            for number in range(start, start + direction * MOST_TURNS, direction):
                yield self.at(series, number)

    def _from_row(self, function: RecordedFunction, row: int) -> RunEntry:
        rows, kernel = self.rows(function), function.kernel
        step, index = int(rows.steps[row]), int(rows.indices[row])
        if kernel is None:
            names = dict.fromkeys(function.paths)
            entry = RunEntry(function.series, step, function.trace, function.trace.location, [], 0)
            return replace(entry, names=names, function=function, index=index)
        read = rows.values.keys() - function.scalars.per_device if rows.is_read[row] else ()
        results = [
            rows.values[n][row, ...] if n in read else None for n in range(kernel.result_count)
        ]
        call = CallEntry(
            function, 0, step, function.location, [None] * kernel.argument_count, results, index
        )
        if (found := self._entry(call)) is None:
            raise GoneError
        return found

    def replay(
        self, wanted: Sequence[Wanted], progress: Progress, doing: str
    ) -> Iterator[list[Any]]:
        """The arrays of each group, in order. The next group's replay may donate them."""
        return self.replayer(progress).values(wanted, doing)

    def replayer(self, progress: Progress) -> Replayer:
        log, answers = self._call_buffer.log, self._call_buffer.callback_results
        return Replayer(log, self.log, answers, progress, self._check)

    def call_at(self, operation: LoggedOperation) -> RunEntry | None:
        """None unless it is a call of one of the user's functions."""
        function, row = self._call_of(operation)
        return self._from_row(function, row) if function else None

    def _check(self, operation: LoggedOperation, results: Sequence[Any]) -> None:
        function, row = self._call_of(operation)
        known = self._differences.get(function.series) if function else None
        if function is None or (known and not known.is_reordering):
            return
        rows = self.rows(function)
        for position, column in rows.values.items() if rows.is_read[row] else ():
            again, before = host_view(results[position]), column[row]
            if again is None:
                continue
            again = over_devices(again[None])[0]
            if again == before or (again != again and before != before):
                continue
            is_slight = not is_on_host(results[position]) and is_reordering(again, before)
            if not (known and is_slight):
                graph = function.trace.graph
                names = graph.body.output_names if graph else ()
                name = names[position] if position < len(names) else f"result {position}"
                text = f"`{name}` = {again} where the run gave {before}"
                known = Difference(self._from_row(function, row), text, is_slight)
                self._differences[function.series] = known
                if not is_slight:
                    return

    def _call_of(self, operation: LoggedOperation) -> tuple[RecordedFunction | None, int]:
        for function in self._by_kernel.get(operation.kernel, ()):
            indices = self.rows(function).indices
            row = int(indices.searchsorted(operation.index))
            if row < len(indices) and indices[row] == operation.index:
                return function, row
        return None, 0

    def missing(self, entry: RunEntry) -> dict[tuple[int, int], Wanted]:
        """The lost inputs of a run, by operation and position. -1 stands for its arguments."""
        found: dict[tuple[int, int], Wanted] = {}
        made: set[int] = set()
        groups: list[tuple[int | None, Sequence[Any], Sequence[Any]]]
        groups = [(entry.index, [*entry.names.values()], ())] if entry.names else []
        groups += [(x.index, x.args, x.results) for x in entry.operations]
        for number, (index, args, results) in enumerate(groups, -bool(entry.names)):
            lost = [n for n, x in enumerate(args) if _is_lost(x) and id(x) not in made]
            if entry.is_call:  # A mutable array no longer holds what it did.
                lost = sorted({*lost, *_references_of(entry.operations[0])})
            if lost and index is not None:
                logged = self.log.as_pure(index) if entry.is_call else self.log.operation(index)
                found |= {(number, n): (logged.index, [logged.arguments[n]]) for n in lost}
            made.update(id(x) for x in (*args, *results) if x is not None and not entry.is_call)
        return found

    def restored(
        self, entry: RunEntry, progress: Progress, positions: Container[int] | None = None
    ) -> RunEntry:
        """The same run with its inputs, or those in some positions. It raises `OutOfReachError`."""
        missing = {
            place: x
            for place, x in self.missing(entry).items()
            if positions is None or place[1] in positions
        }
        if not missing:
            return entry
        doing = f"Replaying up to step {entry.number:,}"
        found = [array for [array] in self.replay([*missing.values()], progress, doing)]
        return filled(entry, dict(zip(missing, found, strict=True)))

    def with_results(self, entry: RunEntry, progress: Progress) -> RunEntry:
        """The same call with all its results. It raises `OutOfReachError`."""
        [call] = entry.operations
        if call.index is None:
            raise OutOfReachError("it was not recorded")
        logged = self.log.operation(call.index)
        if logged.kernel.obstacle and logged.kernel.primitive is not executables.MUTATION:
            raise OutOfReachError(f"it uses {logged.kernel.obstacle}")
        doing = f"Replaying up to step {entry.number:,}"
        [results] = self.replay([(call.index, logged.results)], progress, doing)
        return replace(entry, operations=[call._replace(results=results)])

    def is_in_reach(self, series: Series, step: int) -> bool:
        try:
            if missing := self.missing(self.at(series, step)):
                for kernel in {x.kernel for x in self.log.plan(missing.values()).operations}:
                    params_to_replay(kernel)
        except OutOfReachError:
            return False
        return True

    def in_reach(self, series: Series) -> list[range]:
        """The steps that can be replayed, found by bisection within each interval of the log."""
        steps = {
            x.number for x in self.kept if x.series is series and self.is_in_reach(series, x.number)
        }
        ranges = [range(step, step + 1) for step in steps]
        for first, stop in self.stretches(series):
            if self.is_in_reach(series, stop - 1):
                lost = bisect.bisect(
                    range(first, stop), False, key=lambda x: self.is_in_reach(series, x)
                )
                ranges.append(range(first + lost, stop))
            else:
                count = bisect.bisect(
                    range(first, stop), False, key=lambda x: not self.is_in_reach(series, x)
                )
                ranges.append(range(first, first + count))
        return _joined_ranges(ranges)

    def stretches(self, series: Series) -> list[tuple[int, int]]:
        """The first step after each checkpoint, with the first after the next."""
        starts = [x.first_operation for x in self._call_buffer.log.intervals]
        steps, indices = self.indices(series)
        firsts = sorted({int(steps[n]) for n in indices.searchsorted(starts) if n < len(steps)})
        return [*zip(firsts, [*firsts[1:], series.count], strict=False)]

    def indices(self, series: Series) -> tuple[np.ndarray, np.ndarray]:
        """Its logged steps, and the index of each in the log."""
        if series not in self._indices:
            self._indices[series] = self._merged_indices(series)
        return self._indices[series]

    def _merged_indices(self, series: Series) -> tuple[np.ndarray, np.ndarray]:
        rows = [*map(self.rows, series.functions)]
        steps, indices = (np.concatenate([np.zeros(0, int), *(x[n] for x in rows)]) for n in (0, 1))
        order = np.argsort(steps)
        return steps[order], indices[order]

    def taken_from(
        self, earlier: RunEntry, later: RunEntry, positions: Container[int] | None = None
    ) -> list[int]:
        """The positions of the arguments of `later` that derive from results of `earlier`."""
        if earlier.index is not None and later.index is not None:
            with suppress(OutOfReachError):
                fed = self.log.fed_by(later.index, earlier.index, positions)
                return [n for n, is_fed in enumerate(fed) if is_fed]
        return []

    def value_of(self, entry: RunEntry, inputs: Sequence[Any], array: Any) -> int | None:
        """The log's number for one of a run's inputs."""
        for operation in entry.operations:
            for position, arg in enumerate(inputs if entry.is_call else operation.args):
                if arg is array and operation.index is not None:
                    return self.log.operation(operation.index).arguments[position]
        return None

    def maker_of(self, value: int, progress: Progress) -> tuple[RunEntry, int, int] | None:
        """The run, and the positions of the operation and the result. None for an input."""
        maker = self.log.maker_of(value)
        if maker is None:
            return None
        if maker.kernel.primitive is executables.TRANSFER:
            return self.maker_of(maker.arguments[0], progress)
        position = maker.results.index(value)
        if maker.kernel.primitive is executables.MUTATION:
            return self._pure_call(maker), 0, position
        for entry in self.kept:
            for number, operation in enumerate(entry.operations):
                if operation.index == maker.index:
                    return entry, number, position
        return self.call_at(maker) or self._loose(maker, progress), 0, position

    def on_contents(self, entry: RunEntry) -> RunEntry:
        """A call that uses mutable arrays, as one that takes their contents. Any other as it is.

        It has no arrays until it is restored, and its nodes are not those of its trace's graph.
        """
        kernel = entry.function.kernel if entry.is_call and entry.function else None
        if kernel and kernel.obstacle and entry.index is not None:
            with suppress(OutOfReachError):
                logged = self.log.as_pure(entry.index)
                if logged.kernel.primitive is executables.MUTATION:
                    return self._pure_call(logged)
        return entry

    def _pure_call(self, mutation: LoggedOperation) -> RunEntry:
        kernel, index, call = mutation.kernel, mutation.index, None
        if index + 1 < self._call_buffer.log.count and self.log.as_pure(index + 1) == mutation:
            call = self.call_at(self.log.operation(index + 1))
        args, results = [None] * kernel.argument_count, [None] * kernel.result_count
        params = {"jaxpr": pure_jaxpr_of(kernel)}
        operation = RecordedOperation(executables.MUTATION, args, params, results, None, index)
        call = call or RunEntry(Series(1), 0, None, None, [], 0, True, kernel.context.of_runs)
        return replace(call, operations=[operation])

    def _loose(self, logged: LoggedOperation, progress: Progress) -> RunEntry:
        kernel = logged.kernel
        if kernel.donated or (params := kernel.held_params()) is None:
            raise OutOfReachError("it comes from an operation of a library that was not kept")
        wanted = [(logged.index, [*logged.arguments, *logged.results])]
        [found] = self.replay(wanted, progress, "Replaying an operation outside jit")
        args, results = found[: kernel.argument_count], found[kernel.argument_count :]
        operation = RecordedOperation(
            kernel.primitive, args, params, results, kernel.source, logged.index
        )
        return RunEntry(Series(1), 0, None, None, [operation], 0, context=kernel.context.of_runs)

    def first_of_streak(
        self, entry: RunEntry, position: int, test: Callable[[Any], bool], progress: Progress
    ) -> RunEntry:
        """The first of the consecutive calls up to `entry` whose result passes `test`."""
        assert entry.function
        rows = self.rows(entry.function)
        stop = int(rows.steps.searchsorted(entry.number))

        def outcomes(chosen: Sequence[int]) -> Iterator[bool]:
            logged = (self.log.as_pure(int(rows.indices[row])) for row in chosen)
            wanted = [(x.index, [x.results[position]]) for x in logged]
            return (test(x) for [x] in self.replay(wanted, progress, "Searching earlier steps"))

        def passes(row: int) -> bool:
            try:
                return next(outcomes([row]))
            except OutOfReachError:
                return False

        starts = rows.indices.searchsorted(
            [x.first_operation for x in self._call_buffer.log.intervals]
        )
        firsts = sorted({int(row) for row in starts if row < stop})
        clean = bisect.bisect(firsts, False, key=passes)
        if not clean:
            return self.at(entry.series, int(rows.steps[firsts[0]])) if firsts else entry
        between = range(firsts[clean - 1], firsts[clean] if clean < len(firsts) else stop)
        streak = between.stop
        for row, has_passed in zip(between, outcomes(between), strict=True):
            streak = min(streak, row) if has_passed else between.stop
        return self.at(entry.series, int(rows.steps[streak]))


def _without_failures(entry: RunEntry) -> RunEntry:
    """The run as it would be if each operation that failed had raised at once."""
    sound = [x for x in entry.operations if not any_failed(x.results)]
    if len(sound) == len(entry.operations):
        return entry
    names = {path: None if any_failed([x]) else x for path, x in entry.names.items()}
    returned = [None if any_failed([x]) else x for x in entry.returned]
    return replace(entry, operations=sound, names=names, returned=returned)


def _replica(held: Any) -> Any:
    """A small result on the host, if this process has all of it. Else None."""
    array: Any = strong(held)
    if not arrays.is_device_array(array):
        return array
    is_whole = not (array.is_deleted() or arrays.is_key(array)) and array.is_fully_replicated
    return host_view(array) if is_whole and array.nbytes <= SMALL_BYTES else None


def _unless_half_donated(held: Any) -> Any:
    """Reading an array that has lost only some of its shards raises, though it looks whole."""
    array: Any = held() if type(held) is weakref.ref else held
    is_half = arrays.is_device_array(array) and arrays.has_deleted_shard(array)
    return None if is_half and not array.is_deleted() else held


def _is_lost(held: Any) -> bool:
    array = held() if type(held) is weakref.ref else held
    return array is None or is_deleted(array)


def _references_of(call: RecordedOperation) -> list[int]:
    """The positions of the mutable arrays that a call uses."""
    jaxpr = call.params["jaxpr"]
    types = jaxpr.in_avals if jaxpr.effects else ()
    return [n for n, x in enumerate(types) if arrays.is_ref_type(x)]


def filled(entry: RunEntry, found: dict[tuple[int, int], Any]) -> RunEntry:
    """The run with arrays in the places that `Steps.missing` names."""
    if entry.is_call:
        [call] = entry.operations
        args = [found.get((0, n), x) for n, x in enumerate(call.args)]
        for n in (n for n in _references_of(call) if (0, n) in found):
            with replaying(entry.context):
                args[n] = shims.new_ref(args[n])
        return replace(entry, operations=[call._replace(args=args)])
    names = {path: found.get((-1, n), x) for n, (path, x) in enumerate(entry.names.items())}
    lost = [[*entry.names.values()] if n < 0 else entry.operations[n].args for n, _ in found]
    by_id = {id(group[n]): x for group, ((_, n), x) in zip(lost, found.items(), strict=True)}
    return replace(with_arrays(entry, lambda x: by_id.get(id(x), x)), names=names)


def with_arrays(entry: RunEntry, change: Callable[[Any], Any]) -> RunEntry:
    """Apply `change` to each array of a run. Returns the same run if none changes."""
    held = [*entry.names.values(), *(x for op in entry.operations for x in (*op.args, *op.results))]
    if all(change(x) is x for x in held):
        return entry
    return replace(
        entry,
        operations=[
            x._replace(args=[*map(change, x.args)], results=[*map(change, x.results)])
            for x in entry.operations
        ],
        names={path: change(x) for path, x in entry.names.items()},
        returned=[*map(change, entry.returned)],
    )


def _joined_ranges(ranges: list[range]) -> list[range]:
    whole: list[range] = []
    for part in sorted(filter(None, ranges), key=lambda x: x.start):
        if whole and part.start <= whole[-1].stop:
            whole[-1] = range(whole[-1].start, max(part.stop, whole[-1].stop))
        else:
            whole.append(part)
    return whole
