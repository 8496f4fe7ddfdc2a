"""The records of runs: functions, their calls and operations, and the arrays still held."""

import time
import weakref
from collections import Counter
from collections.abc import Callable, Container, Iterator, Sequence
from dataclasses import dataclass, field
from types import CodeType
from typing import Any, NamedTuple

import jax
import numpy as np

from ..capture.counters import StepCounter
from ..capture.footprints import nbytes as nbytes
from ..capture.kernels import Kernel
from ..capture.scalars import Scalars
from ..capture.snapshots import Snapshot
from ..hooks import tags
from ..jaxpr.jaxprs import equations_of
from ..jaxpr.result_sources import Source, result_sources
from ..model import Location, Trace
from ..runtime import arrays
from ..runtime.arrays import is_inexact as is_inexact
from ..runtime.arrays import is_ref
from ..runtime.settings import RunContext
from .step_clock import StepClock

LOST: weakref.ref[Any] = weakref.ref(set[Any]())
"""One dead reference, to stand for any number of them."""
SMALL_BYTES = 64 * 2**10

ResultKey = str | int
"""A result's path, since its position can differ between executables. Else that position."""
Way = tuple[ResultKey, bool]
"""A result that is not finite, and whether it holds a NaN."""


class RecordedOperation(NamedTuple):
    primitive: Any
    args: Sequence[Any]
    params: dict[str, Any]
    results: Sequence[Any]
    source: Any
    index: int | None = None  # type: ignore[assignment]
    """In the call log."""

    @property
    def is_backward(self) -> bool:
        return tags.marks_of(self.source.name_stack).is_backward


class SharedOperation(RecordedOperation):
    """One that ran on the devices of several processes. No part of it may run on this one alone."""


@dataclass(eq=False, slots=True)
class Series:
    """The runs of one function, over all its executables."""

    count: int = 0
    functions: list["RecordedFunction"] = field(default_factory=list)
    first_bad: tuple[int, bool] | None = None
    """The first run with a result that is neither finite nor `may_be_meant`, and if it had NaN."""
    last_bad: int = -2
    last_good: int = -1
    last_nonfinite: int = -2
    """As `last_bad`, but a result that may be meant counts too."""
    streaks: dict[ResultKey, tuple[int, int]] = field(default_factory=dict)
    """For each result, the first and the last run of the latest streak in which it was bad."""
    first_ways: frozenset[Way] = frozenset()
    """What was not finite in its first run."""
    seen: Counter[Way] = field(default_factory=Counter)
    """How many runs were not finite in each way."""
    evidence: dict[tuple[int, int], Any] = field(default_factory=dict)
    """By step and position, a copy of the first large results that were seen to be bad."""
    relapses: int = 0
    """How many runs were kept because they went bad again after a good one."""
    unread: int = 0
    """How many runs have results, even scalars, that nothing looked at."""
    failed: set[int] = field(default_factory=set)
    """Those of them that raised only after they had returned, as on a GPU."""
    partly_read: int = 0
    """How many have only large results that nothing looked at."""
    watched: int = 0
    """`count` at the last check of its scalar results for divergence."""
    callers: Sequence[tuple[CodeType, int]] = ()
    """The user's frames at a call in the midst of its runs, innermost first."""
    clock: StepClock = field(default_factory=StepClock)

    def advance(self) -> int:
        """The number of the next run."""
        self.clock.ticks.append(time.perf_counter())
        self.count += 1
        return self.count - 1

    def advance_by(self, times: list[float]) -> int:
        """The number of the first of several runs, which returned at these times."""
        self.clock.ticks.fromlist(times)
        self.count += len(times)
        return self.count - len(times)

    def is_bad_from(self, step: int, key: ResultKey) -> bool:
        """Whether a result has been bad in every run from this one on."""
        since = self._bad_since(key)
        return since is not None and since <= step

    def _bad_since(self, key: ResultKey) -> int | None:
        """The run from which on a result has been bad, if it still is."""
        first, last = self.streaks.get(key, (None, -1))
        return first if last == self.last_bad > self.last_good else None

    def last_good_among(self, counts: Callable[[ResultKey], bool]) -> int:
        """As `last_good`, for some of the results only."""
        keys = [*self.streaks]
        if self.last_good > self.last_bad or all(map(counts, keys)):
            return self.last_good
        since = map(self._bad_since, filter(counts, keys))
        return min((x - 1 for x in since if x is not None), default=self.last_bad)

    def is_new(self, ways: frozenset[Way]) -> bool:
        return not ways <= self.seen.keys()


class LargeArrays(NamedTuple):
    """The positions of those that a call may let go of, and its weight without them."""

    args: list[int]
    results: list[int]
    weight: int


@dataclass(eq=False, slots=True)
class RecordedFunction:
    """What the runs of one executable, or of one transformation outside jit, have in common."""

    series: Series
    trace: Trace
    kernel: Kernel | None
    """None outside jit."""
    scalars: Scalars
    weight: int = 0
    """About how many bytes the arguments and results of one run take."""
    sizes: tuple[Sequence[int], Sequence[int]] = (), ()
    """The bytes of each argument, and of each result."""
    result_bytes: int = 0
    location: Location | None = None
    """Of its latest run."""
    wrapped: dict[str, Any] | None = None
    """For a loop or a branch outside jit, the parameters of a `jit` of just that."""
    is_plain: bool = False
    """Whether a call's results can be read later, given a copy of those that may be donated."""
    is_remote: bool = False
    """Whether the results that are read lie on an accelerator, which must send them first."""
    paths: Sequence[str] = ()
    """Outside jit, those of the arguments that the log has for each run."""
    small_integers: Container[int] = ()
    """The positions of the arguments that may be indices, and are cheap to hold for that check."""
    large: dict[int, LargeArrays] = field(default_factory=dict)
    """By the size above which an array counts as large."""
    counters: dict[int, StepCounter] | None = None
    """By position among the results. None until one of its scalars may be donated."""
    _sources: list[Source] | None = None
    _keys: Sequence[str] | None = None

    def key_of(self, position: int) -> ResultKey:
        if self._keys is None:
            jaxpr = self.kernel.jitted_jaxpr() if self.kernel else None
            paths = equations_of(jaxpr).output_names if jaxpr else ()
            self._keys = paths if len({*paths}) == len(paths) else ()
        return self._keys[position] if self._keys else position

    def source_of(self, position: int) -> Source:
        """What a result may come from."""
        if self._sources is None:
            jaxpr = self.kernel.jitted_jaxpr() if self.kernel else None
            self._sources = result_sources(jaxpr) if jaxpr else []
        return self._sources[position] if self._sources else Source.COMPUTED

    def may_be_meant(self, position: int, is_nan: bool) -> bool:
        """Whether a result that is not finite may be a starting value, a mask or a placeholder."""
        source = self.source_of(position)
        if not is_nan:
            return bool(source & (Source.INPUT | Source.WRITTEN_INFINITY))
        # JAX's own functions choose a written NaN for bad inputs, so only a constant one counts.
        is_from_the_start = (self.key_of(position), True) in self.series.first_ways
        return source is Source.WRITTEN_NAN or (Source.INPUT in source and is_from_the_start)

    def add_finite(self, steps: Sequence[int], indices: Sequence[int], data: bytes) -> None:
        """Note calls that `Scalars.read_if_finite` has passed."""
        self.scalars.add(steps, indices, data)
        self.series.last_good = max(self.series.last_good, steps[-1])
        self.series.partly_read += 0 if self.scalars.reads_all else len(steps)


@dataclass(eq=False, slots=True, weakref_slot=True)
class RunEntry:
    """A jitted call, a transformation outside jit, or a stretch of loose operations."""

    series: Series
    number: int
    trace: Trace | None
    location: Location | None
    operations: list[RecordedOperation]
    weight: int
    """About how many bytes it keeps alive."""
    is_call: bool = False
    context: RunContext = field(default_factory=RunContext)
    names: dict[str, Any] = field(default_factory=dict)
    """Outside jit, the arguments by path."""
    returned: list[Any] = field(default_factory=list)
    """Outside jit, what the function itself returned."""
    is_too_large: bool = False
    function: RecordedFunction | None = None
    index: int | None = None
    """In the call log, of the operation that takes its arguments."""
    counted: set[int] = field(default_factory=set)
    """The `id` of each array in its weight."""

    def key_of(self, position: int) -> ResultKey:
        return key_of(self.function, position)

    def give_up(self) -> None:
        """Drop its operations, and hold its large arrays only weakly."""
        self.series.partly_read += not self.is_too_large
        self.is_too_large, self.weight, self.operations = True, 0, []
        self.names, self.returned = dict.fromkeys(self.names), weakened(self.returned, 256)

    def results(self) -> list[Any]:
        """The arrays that the run produced, without the unused intermediates of eager mode."""
        if self.is_call:
            return [strong(x) for x in self.operations[0].results]
        consumed = {id(x) for operation in self.operations for x in operation.args}
        found = [*map(strong, self.returned)]
        for operation in self.operations:
            left = [x for x in operation.results if id(x) not in consumed]
            if left and (self.trace is None or operation.is_backward):
                found += left
        return list({id(x): x for x in found}.values())


def key_of(function: RecordedFunction | None, position: int) -> ResultKey:
    return function.key_of(position) if function else position


def frozen(array: Any) -> Any:
    """A copy of a NumPy array, which the caller may overwrite. Any other array as it is."""
    return array.copy() if isinstance(array, np.ndarray) else array


def weakened(found: Sequence[Any], largest: int = SMALL_BYTES) -> list[Any]:
    """Replace each array of more than `largest` bytes with a weak reference."""
    kinds = jax.Array, np.ndarray
    return [weakref.ref(x) if isinstance(x, kinds) and nbytes(x) > largest else x for x in found]


def strong(array: Any) -> Any | None:
    """Undo `weakened`, or load a snapshot. None if the array is gone."""
    if type(array) is Snapshot:
        return array.load()
    return array() if type(array) is weakref.ref else array


def is_deleted(array: Any) -> bool:
    return hasattr(array, "is_deleted") and array.is_deleted()


def any_failed(results: Sequence[Any]) -> bool:
    """Reading such a result raises, or hangs if there was no memory for it."""
    return any(arrays.has_failed(strong(x)) for x in results)


def is_ready(array: Any) -> bool:
    data = arrays.data_of(array)
    return not hasattr(data, "is_ready") or data.is_deleted() or data.is_ready()


def is_on_host(array: Any) -> bool:
    return not isinstance(array, jax.Array) or arrays.is_on_cpu(array)


def readable(found: Sequence[Any]) -> Iterator[tuple[int, Any]]:
    """The floating-point arrays that still exist, each with its index."""
    for index, array in enumerate(found):
        dtype = getattr(array, "dtype", None)
        if dtype is not None and is_inexact(dtype) and not (is_ref(array) or is_deleted(array)):
            yield index, array
