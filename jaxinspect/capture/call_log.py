"""Every operation that ran, with enough of its arguments to reach it again by a replay.

An argument that an earlier operation made is logged as that result's number. Any other is saved.
The log is cut into intervals, and a value that is used in a later interval than it was made in is
saved too. Those values are that interval's checkpoint, so a replay never has to start earlier.
"""

import math
import operator
import threading
import time
import weakref
from collections import Counter, defaultdict, deque
from collections.abc import Callable, Iterable, Sequence
from contextlib import suppress
from itertools import compress, count, repeat
from typing import Any

import numpy as np

from ..hooks.replaying import replaying
from ..pysource.references import places_referred_to
from ..runtime import arrays
from ..runtime.arrays import DEVICE_ARRAYS
from ..runtime.ranks import is_shared
from .footprints import nbytes
from .intervals import MOST_CHECKPOINTS, Interval, Intervals, Page, Saved
from .kernels import Kernel
from .numbers import Numbers, numbers
from .schedule import COPIED_BYTES_PER_S, SHORTEST_INTERVAL_S, interval_s
from .snapshots import INLINE_BYTES, Snapshot, numpy_snapshot, snapshot_of
from .store import Blob, Store

_PAGE_WEIGHT = 2**20
_OPERATION_WEIGHT = 32
_MOST_SENT_AHEAD = 32 * 2**20
"""Of an array on an accelerator. JAX keeps what it has sent for as long as the array lives."""
_MANY_ARGUMENTS = 64
_RECENT_STATES = 5
"""So many calls later, the rest of the recording has let go of the state that a call gave."""
_SCALARS = (int, float, bool, complex)


_Known = tuple[weakref.ref[Any], int, Interval | None, Snapshot | None]
"""An array, its number, the interval that has it, and its copy if it came from outside."""


class CallLog:
    def __init__(self, store: Store) -> None:
        self.store = store
        self.count = 0
        """Operations are indexed from 0."""
        self.intervals = Intervals()
        self.bookmark: dict[int, Saved] = {}
        """Values that the last long replay passed near its end, where the next is likely to go."""
        self.donated_types: set[Any] = set()
        self.unsaved = 0
        """How many arrays there was no room for."""
        self.lost = 0
        """How many were donated that the log can neither load nor recompute."""
        self.due = time.perf_counter() + SHORTEST_INTERVAL_S
        """When the next checkpoint is. 0 if it cannot wait."""
        self._began: float | None = time.perf_counter()
        """When the log began, until the first checkpoint has been due."""
        self._scheduled_s = 0.0
        """The intervals so far. A pause of the program does not count, as no replay repeats it."""
        self.is_shared = False
        """Whether an array may wait for another rank. The log then never waits for an array."""
        self.shared_count = 0
        self.awaits_state = False
        """Whether a checkpoint lacks arrays that the next call would donate."""
        self.lock = threading.RLock()
        self._interval, self._page = self.intervals[0], self.intervals[0].pages[0].open
        self.inputs = 0
        """The number of the latest value from outside."""
        self._weight = self._values = 0
        self._known: dict[int, _Known] = {}
        self._most_known = 4096
        self._states = defaultdict[Kernel, deque[list[int]]](deque)
        """The `id` of each result, for the latest calls of a kernel that has many."""
        self._passed: dict[Kernel, tuple[list[Callable[[], Any]], Numbers | None]] = {}
        """The last arguments of a kernel that has many, and their numbers in this interval."""
        self._host_arrays: dict[int, tuple[weakref.ref[Any], Snapshot]] = {}
        self._contents: dict[int, tuple[weakref.ref[Any], int, Interval]] = {}
        """For each mutable array, the number of what it holds, and the interval that wrote it."""
        self._waiting: list[tuple[Any, dict[int, Saved], int]] = []
        self._had_nan = False
        self._runs_in_closed_pages = Counter[int]()
        self._room = store.capacity // 6
        self._most_copied = min(_MOST_SENT_AHEAD, store.capacity // 4)
        self._most_weight = min(_PAGE_WEIGHT, store.capacity // 16)

    def append(self, kernel: Kernel, args: Sequence[Any], results: Sequence[Any]) -> int:
        """Log an operation that has been dispatched, and return its index."""
        with self.lock:
            kernels, arguments = numbers([kernel.number]), self._arguments_of(kernel, args)
            first = self._add(kernels, arguments, kernel.result_count)
            if not kernel.obstacle:  # Else its results count as coming from outside.
                if len(results) < _MANY_ARGUMENTS:
                    self._remember(results, count(first))
                else:
                    self._remember_state(kernel, results, first)
            self._turn_full_page()
            return self.count - 1

    def extend(
        self, kernels: Numbers, made: list[Any], given: list[Any], sources: np.ndarray
    ) -> None:
        """Log many tiny calls at once. `sources` are their arguments' places in `made + given`."""
        with self.lock:
            table = np.arange(self._values, self._values + len(made) + len(given), dtype=np.int64)
            table[len(made) :] = self._numbers_of(given)
            first = self._add(kernels, numbers(table[sources]), len(made))
            # Most results of a loop are dead by now, and so are worth no entry.
            alive = places_referred_to(made)
            self._remember([made[n] for n in alive], (first + n for n in alive))
            self._turn_full_page()

    def numbers_before_mutation(self, operands: Sequence[Any]) -> list[int]:
        """The numbers of a call's operands. A mutable array stands for what it holds now."""
        found = {n: self._take_contents(x) for n, x in enumerate(operands) if arrays.is_ref(x)}
        with self.lock:
            return [found[n] if n in found else self._number_of(x) for n, x in enumerate(operands)]

    def _take_contents(self, reference: Any) -> int:
        """Forget it until `add_mutation`, since a call that raises may have written to it."""
        known, number, interval = self._contents.pop(id(reference), (type(None), 0, None))
        if (is_known := known() is reference) and interval is self._interval:
            return number
        copy = None
        with suppress(RuntimeError), replaying():  # If it is deleted, the program's call says so.
            copy = reference[...]
        arrays.wait_for([copy])  # Outside the lock, which a callback may need.
        with self.lock:
            snapshot = self._snapshot(copy)
            if not is_known:
                return self._add_input(None, snapshot)
            if snapshot:
                self._interval.checkpoint[number] = snapshot
            return number

    def add_mutation(
        self, kernel: Kernel, arguments: list[int], results: Sequence[Any], references: list[Any]
    ) -> None:
        """Log a call that gives `results`, and then the new contents of these mutable arrays."""
        with self.lock:
            first = self._add(numbers([kernel.number]), numbers(arguments), kernel.result_count)
            if not kernel.callbacks:  # Else it has no replay, so its results come from outside.
                self._remember(results, count(first))
            for number, reference in enumerate(references, first + len(results)):
                self._contents[id(reference)] = weakref.ref(reference), number, self._interval
            self._turn_full_page()

    def forget_contents(self) -> None:
        """Have each mutable array saved again when it is next used."""
        self._contents.clear()

    def is_new(self, value: Any) -> bool:
        """Whether it is a JAX array that no logged operation has made or taken."""
        return arrays.is_device_array(value) and self._entry_of(value) is None

    def _arguments_of(self, kernel: Kernel, args: Sequence[Any]) -> Numbers:
        """A model that is passed again and again is compared with itself, not looked up."""
        if len(args) < _MANY_ARGUMENTS:
            return numbers(self._numbers_of(args))
        refs, found = self._passed.pop(kernel, ([], None))
        if found is None or not refs:
            earlier, found, middle = found, numbers(self._numbers_of(args)), len(args) // 2
            if earlier and earlier[middle] == found[middle]:
                refs = [*map(_reference_to, args)]
        else:
            is_other = map(operator.is_not, args, map(operator.call, refs))
            changed = [*compress(range(len(args)), is_other)]
            for n in changed:
                refs[n], found[n] = _reference_to(args[n]), self._number_of(args[n])
            refs = refs if 2 * len(changed) < len(args) else []
        self._passed[kernel] = refs, found
        return found

    def _add(self, kernels: Numbers, arguments: Numbers, result_count: int) -> int:
        """Returns the number of the first result."""
        assert self._page
        self._page.kernels += kernels
        self._page.arguments += arguments
        self.count += len(kernels)
        self._values += result_count
        self._weight += _OPERATION_WEIGHT * len(kernels) + 32 * len(arguments)
        return self._values - result_count

    def _remember(self, results: Sequence[Any], numbered: Iterable[int]) -> None:
        if not DEVICE_ARRAYS.issuperset(map(type, results)):
            is_array = [*map(arrays.is_device_array, results)]
            results, numbered = [*compress(results, is_array)], compress(numbered, is_array)
        entries = zip(map(weakref.ref, results), numbered, repeat(self._interval), repeat(None))
        self._known.update(zip(map(id, results), entries, strict=False))

    def _remember_state(self, kernel: Kernel, results: Sequence[Any], first: int) -> None:
        """As `_remember`, but an earlier call's dead entry goes for each that comes.

        Python collects garbage when 700 objects more are made than freed, and in full soon after.
        """
        known, interval, earlier = self._known, self._interval, self._states[kernel]
        earlier.append(keys := [*map(id, results)])
        older = earlier.popleft() if len(earlier) > _RECENT_STATES else keys
        for number, array, key, old in zip(count(first), results, keys, older):
            if (entry := known.get(old)) and entry[0]() is None:
                del known[old]
            if type(array) in DEVICE_ARRAYS:
                known[key] = weakref.ref(array), number, interval, None

    def _numbers_of(self, args: Sequence[Any]) -> list[int]:
        """`_number_of` for each, written out for those that this interval has, as most are."""
        known, interval = self._known.get, self._interval
        return [
            entry[1]
            if (entry := known(id(x))) and entry[2] is interval and entry[0]() is x
            else self._number_of(x)
            for x in args
        ]

    def _number_of(self, arg: Any) -> int:
        entry = self._entry_of(arg)
        return entry[1] if entry and entry[2] is self._interval else self._save(arg)

    def _turn_full_page(self) -> None:
        if self._weight > self._most_weight:
            self._turn_page()

    def add_transfer(self, source: Any, result: Any) -> None:
        """Save a host array as it goes to a device. Later its buffer may have been filled again."""
        with self.lock:
            self._add_input(result, self._snapshot(result, source))

    def save_before_donation(self, donated: Iterable[Any]) -> bool:
        """Save those that the log cannot make again. True if there were any."""
        waiting = {id(array) for array, *_ in self._waiting}
        fresh = [
            x
            for x in donated
            if arrays.is_device_array(x) and (id(x) in waiting or not self._entry_of(x))
        ]
        fresh = [x for x in fresh if not x.is_deleted()]
        if self.is_shared or any(map(is_shared, fresh)):
            self.is_shared = True
            self._save_without_waiting(fresh)
            self.awaits_state = False
            return bool(fresh)
        arrays.wait_for(fresh)  # Outside the lock, which a callback of theirs may need.
        with self.lock:
            self.save_waiting()
            for array in fresh:
                if not self._entry_of(array):
                    self._add_input(array, self._snapshot(array))
        return bool(fresh)

    def _save_without_waiting(self, donatable: list[Any]) -> None:
        """Save those that are ready. The others are copied on the device, if they are small."""
        with self.lock:
            for array in donatable:
                self._number_of(array)
            self.save_waiting()
            late = {id(x) for x in donatable} & {id(x) for x, *_ in self._waiting}
            shards = (y for x in donatable if id(x) in late for y in arrays.own_shards(x))
            self.awaits_state = sum(map(nbytes, shards)) > self._most_copied
            if not self.awaits_state:
                self._waiting = [
                    (arrays.copy_by_shards(array) if id(array) in late else array, into, number)
                    for array, into, number in self._waiting
                ]

    def save_constant(self, array: Any) -> Snapshot | None:
        """A copy of an array that a jaxpr captures. Jaxprs that share it share the copy."""
        if not arrays.is_device_array(array):
            with self.lock:
                return self._host_snapshot(array)
        arrays.wait_for([array])
        with self.lock:
            if (snapshot := self.snapshot_of(array)) is None:
                snapshot = self._snapshot(array)
                if not self._entry_of(array):
                    self._add_input(array, snapshot)
            return snapshot

    def snapshot_of(self, array: Any) -> Snapshot | None:
        """What an array from outside held when first passed. For a NumPy array, when last."""
        if isinstance(array, np.ndarray):
            ref, snapshot = self._host_arrays.get(id(array), (None, None))
            return snapshot if ref and ref() is array else None
        entry = self._entry_of(array)
        return entry[3] if entry else None

    def _entry_of(self, array: Any) -> _Known | None:
        entry = self._known.get(id(array))
        return entry if entry and entry[0]() is array else None

    def _save(self, arg: Any) -> int:
        """The number of an argument that this interval does not have yet."""
        assert self._page
        if type(arg) in _SCALARS:
            return self._add_input(None, arg)
        if type(arg) not in DEVICE_ARRAYS:
            return self._add_input(None, self._host_snapshot(arg))
        entry = self._entry_of(arg)
        if entry is None:
            if arg.is_deleted():  # The next step is in reach only from a checkpoint.
                self.lost, self.due = self.lost + 1, 0.0
            number = self._add_input(arg, None)
            self._save_later(arg, self._page.inputs, number)
            return number
        _, number, _, snapshot = entry
        self._known[id(arg)] = entry[0], number, self._interval, snapshot
        if snapshot:
            self._interval.checkpoint[number] = snapshot
        else:
            self._save_later(arg, self._interval.checkpoint, number)
        return number

    def _add_input(self, array: Any, saved: Saved | None) -> int:
        assert self._page
        self.inputs -= 1
        snapshot = saved if isinstance(saved, Snapshot) else None
        if saved is not None:
            self._page.inputs[self.inputs] = saved
            self._weight += 64 + (snapshot.nbytes if snapshot and snapshot.is_inline else 0)
        if array is not None:
            self._known[id(array)] = weakref.ref(array), self.inputs, self._interval, snapshot
        return self.inputs

    def _host_snapshot(self, array: Any) -> Snapshot | None:
        """Snapshot a NumPy array. A large one that is passed again unchanged is stored once."""
        if (is_plain := type(array) is np.ndarray) and array.nbytes <= INLINE_BYTES:
            return numpy_snapshot(array, self.put)
        earlier = self.snapshot_of(array)
        if earlier and earlier.is_like(array) and earlier.matches(array):
            return earlier
        self._host_arrays.pop(id(array), None)  # There may be no room for what it holds now.
        snapshot = numpy_snapshot(array, self.put) if is_plain else self._snapshot(array)
        if snapshot and not snapshot.is_inline and isinstance(array, np.ndarray):
            number, table = id(array), self._host_arrays
            table[number] = weakref.ref(array, lambda _: table.pop(number, None)), snapshot
        return snapshot

    def _save_later(self, array: Any, into: dict[int, Saved], number: int) -> None:
        """Save an array once it is ready: now if possible, as it may share a NumPy buffer."""
        if array.is_deleted():
            return
        if arrays.is_on_cpu(array) and arrays.data_of(array).is_ready():
            self._save_now(array, into, number)
            return
        self._waiting.append((array, into, number))
        self._weight += nbytes(array)  # So the page soon turns, and lets go of it.
        if nbytes(array) <= _MOST_SENT_AHEAD and not arrays.is_on_cpu(array):
            arrays.send_to_host([array])

    def save_waiting(self, *, only_if_ready: bool = False) -> None:
        only_if_ready |= self.is_shared
        arrays.wait_for([] if only_if_ready else [array for array, *_ in self._waiting])
        with self.lock:
            waiting, self._waiting = self._waiting, []
            for array, into, number in waiting:
                if array.is_deleted():
                    continue
                if only_if_ready and not arrays.data_of(array).is_ready():
                    self._waiting.append((array, into, number))
                else:
                    self._save_now(array, into, number)

    def _save_now(self, array: Any, into: dict[int, Saved], number: int) -> None:
        was_sent = nbytes(array) <= _MOST_SENT_AHEAD and not arrays.is_on_cpu(array)
        source = arrays.host_view(arrays.data_of(array)) if was_sent else None
        if (snapshot := self._snapshot(array, source)) is None:
            return
        into[number] = snapshot
        self._weight += snapshot.nbytes
        if number < 0 and (entry := self._entry_of(array)):
            self._known[id(array)] = *entry[:3], snapshot

    def _snapshot(
        self, array: Any, source: Any = None, inspect: Callable[[Any], None] | None = None
    ) -> Snapshot | None:
        if arrays.is_ref(array) or not hasattr(array, "dtype"):
            return None
        try:
            return snapshot_of(array, self.put, source, inspect)
        except RuntimeError:  # Its computation failed. The program will get this error too.
            return None

    def put(self, data: np.ndarray) -> Blob | None:
        """Store bytes, at the cost of older checkpoints and intervals if need be."""
        blob = self.store.put(data, self._make_room)
        self.unsaved += blob is None
        self._room -= data.nbytes
        if self._room < 0:
            self.due = 0.0
        return blob

    def _turn_page(self) -> None:
        self.save_waiting(only_if_ready=True)
        page = self._interval.pages[-1]
        assert page.open
        # What is still being computed goes with the checkpoint, since the page cannot change.
        self._waiting = [
            (array, self._interval.checkpoint if into is page.open.inputs else into, number)
            for array, into, number in self._waiting
        ]
        self._runs_in_closed_pages.update(_counts_of(page.open.kernels))
        page.close(self.put)
        self._interval.pages.append(Page(self.count, self._values))
        self._page, self._weight = self._interval.pages[-1].open, 0
        if len(self._known) > self._most_known:
            self._forget_dead()

    def runs_by_kernel(self) -> Counter[int]:
        """How often each has run, by its number."""
        with self.lock:
            assert self._page
            return self._runs_in_closed_pages + Counter(_counts_of(self._page.kernels))

    def _forget_dead(self) -> None:
        for key in [key for key, entry in self._known.items() if entry[0]() is None]:
            del self._known[key]
        self._contents = {key: x for key, x in [*self._contents.items()] if x[0]() is not None}
        self._most_known = max(4096, 2 * len(self._known))

    def donatable(self) -> list[Any]:
        """The results that a later call may donate, after which they cannot be saved."""
        if not self.donated_types:
            return []
        with self.lock:
            alive = (entry[0]() for entry in self._known.values() if entry[1] >= 0)
            found = [x for x in alive if x is not None and arrays.is_device_array(x)]
        return [x for x in found if (x.shape, x.dtype) in self.donated_types and not x.is_deleted()]

    def start_interval(self, before: Callable[[], None]) -> None:
        """Save what may be donated. Anything else is saved if and when it is used.

        `before` is called once those arrays are ready, and before anything is dropped for room.
        """
        state = self.donatable()
        if self._postpone_first(state):
            return
        self.due = time.perf_counter() + SHORTEST_INTERVAL_S
        arrays.wait_for([] if self.is_shared else state)
        before()
        with self.lock:
            began = time.perf_counter()
            self._turn_page()
            self._interval = Interval(self.count, self._values, [self._interval.pages.pop()])
            self._interval.first_shared = self.shared_count
            self.intervals.append(self._interval)
            self._forget_dead()
            self._passed.clear()
            self._states.clear()
            while len(self.intervals) > MOST_CHECKPOINTS and self.intervals.merge():
                pass
            if 2 * sum(map(nbytes, state)) <= self.store.capacity:
                (self._save_without_waiting if self.is_shared else self._save_state)(state)
            # Only whole intervals can be dropped, so none may fill the store with its inputs.
            earlier = self.intervals[-2].checkpoint_bytes
            self._room = max(self.store.capacity // 6, 4 * earlier) + earlier
            # The rest costs about as much as it did in the last interval.
            later = earlier - sum(map(nbytes, state))
            cost = time.perf_counter() - began + max(later, 0) / COPIED_BYTES_PER_S
            self._schedule(began, max(SHORTEST_INTERVAL_S, interval_s(cost, self._scheduled_s)))
            if self.is_shared:  # The recorder then counts calls, as all ranks do.
                self.due = math.inf

    def _postpone_first(self, state: list[Any]) -> bool:
        """Hold the first checkpoint to its share of the run too, now that its size is known."""
        began, self._began = self._began, None
        if began is None or not self.due:
            return False
        self._schedule(began, interval_s(sum(map(nbytes, state)) / COPIED_BYTES_PER_S, 0))
        return self.due > time.perf_counter()

    def _schedule(self, began: float, seconds: float) -> None:
        self.due = began + seconds
        self._scheduled_s += seconds

    def _save_state(self, state: list[Any]) -> None:
        has_nan = False

        def inspect(block: np.ndarray) -> None:
            nonlocal has_nan
            has_nan = has_nan or _has_nan(block)

        for array in state:
            entry = None if array.is_deleted() else self._entry_of(array)
            if entry and (snapshot := self._snapshot(array, inspect=inspect)):
                self._interval.checkpoint[entry[1]] = snapshot
                self._known[id(array)] = entry[0], entry[1], self._interval, None
        if has_nan and not self._had_nan:
            self.protect(self.count - 1)
        self._had_nan = has_nan

    def protect(self, index: int) -> None:
        with self.lock:
            self.intervals.protect(index)

    def _make_room(self) -> bool:
        if self.bookmark:
            self.bookmark = {}
            return True
        in_checkpoints = sum(x.checkpoint_bytes for x in self.intervals)
        is_merged = 2 * in_checkpoints > self.store.capacity and self.intervals.merge()
        return is_merged or self.intervals.drop_oldest()


def _reference_to(arg: Any) -> Callable[[], Any]:
    """Anything but a JAX array may change, and so never counts as passed again."""
    return weakref.ref(arg) if type(arg) in DEVICE_ARRAYS else type(None)


def _has_nan(block: np.ndarray) -> bool:
    if not (block.size and arrays.is_inexact(block.dtype)):
        return False
    with np.errstate(all="ignore"):
        # The maximum of the plain floats is NaN if any is, and takes no memory to find.
        return bool(np.isnan(block.max() if block.dtype.char in "fd" else block).any())


def _counts_of(found: Numbers) -> dict[int, int]:
    distinct, counts = np.unique(np.array(found), return_counts=True)
    return dict(zip(distinct.tolist(), counts.tolist(), strict=True))
