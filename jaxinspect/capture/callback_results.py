"""What callbacks returned, so that a replay can go past them without calling them."""

import bisect
import threading
import weakref
from array import array
from collections import defaultdict
from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import numpy as np

from ..hooks.callbacks import callback_ran
from ..hooks.events import handles
from ..jaxpr import host_callbacks
from ..jaxpr.jaxprs import Equation
from ..runtime.arrays import data_of, is_device_array, wait_for
from .call_log import CallLog
from .kernels import Kernel
from .store import Blob

_CHUNK_BYTES = 2**15
_LOCK_TIMEOUT_S = 5.0


class _CallbackCall(NamedTuple):
    args: list[np.ndarray]
    results: list[np.ndarray]


@dataclass(eq=False)
class _Chunk:
    """Consecutive calls with the same types. The intervals that they ran in keep it alive."""

    types: list[tuple[tuple[int, ...], np.dtype[Any]]]
    argument_count: int
    data: bytearray | Blob | None = field(default_factory=bytearray)
    interval: int = -1

    def call(self, number: int) -> _CallbackCall | None:
        sizes = [dtype.itemsize * int(np.prod(shape)) for shape, dtype in self.types]
        start, stop, data = number * sum(sizes), (number + 1) * sum(sizes), self.data
        if data is None:
            return None
        row = (
            data.read(start, stop)
            if isinstance(data, Blob)
            else np.array(data[start:stop], np.uint8)
        )
        parts = zip(np.split(row, np.cumsum(sizes[:-1], dtype=int)), self.types, strict=True)
        found = [part.copy().view(dtype).reshape(shape) for part, (shape, dtype) in parts]
        return _CallbackCall(found[: self.argument_count], found[self.argument_count :])


@dataclass
class _CallHistory:
    """The calls of one callback, numbered in the order that they ran."""

    chunks: list[weakref.ref[_Chunk]] = field(default_factory=list)
    starts: list[int] = field(default_factory=list)
    """The number of each chunk's first call."""
    open: _Chunk | None = None
    count: int = 0
    callers: "array[int]" = field(default_factory=lambda: array("q"))
    """The index of each operation that holds the callback."""
    bounds: "array[int]" = field(default_factory=lambda: array("q", [0]))
    """The number of the first call of each of those, and then that of the next one's."""

    def call(self, number: int) -> _CallbackCall | None:
        position = bisect.bisect(self.starts, number) - 1
        chunk = self.chunks[position]() if number < self.count else None
        return chunk.call(number - self.starts[position]) if chunk else None


class CallbackResults:
    """A callback may run long after its operation was dispatched, so the two are matched later."""

    def __init__(self, log: CallLog) -> None:
        self._log = log
        self._by_token: dict[int, _CallHistory] = defaultdict(_CallHistory)
        self._lock = threading.Lock()

    def add_operation(self, kernel: Kernel, index: int, results: Sequence[Any]) -> None:
        if None in kernel.callbacks.values() and not self._log.is_shared:
            # In a while loop or a branch, only the end of the run tells how many calls it made.
            wait_for(filter(is_device_array, results))
        for token, count in kernel.callbacks.items():
            known = self._by_token[token]
            known.callers.append(index)
            known.bounds.append(known.count if count is None else known.bounds[-1] + count)

    @handles(callback_ran)
    def on_callback_ran(
        self, primitive: str, params: dict[str, Any], _seconds: float, args: Any, outcome: Any
    ) -> None:
        if not (self._log.store.capacity and isinstance(outcome, list | tuple) and outcome):
            return
        found = [np.asarray(data_of(x)) for x in (*args, *outcome)]
        types = [(x.shape, x.dtype) for x in found]
        known, interval = (
            self._by_token[host_callbacks.token_id(primitive, params)],
            self._log.intervals[-1],
        )
        with self._lock:
            if known.open is None or known.open.types != types:
                self._close(known)
                known.open = _Chunk(types, len(args))
                known.chunks.append(weakref.ref(known.open))
                known.starts.append(known.count)
            chunk = known.open
            if chunk.interval != interval.first_operation:
                chunk.interval = interval.first_operation
                interval.callback_results.append(chunk)
            assert isinstance(chunk.data, bytearray)
            for part in found:
                chunk.data += part.tobytes()
            known.count += 1
            if len(chunk.data) >= _CHUNK_BYTES:
                self._close(known)

    def _close(self, known: _CallHistory) -> None:
        chunk, known.open = known.open, None
        if chunk and isinstance(chunk.data, bytearray):
            data, stored = np.frombuffer(chunk.data, np.uint8), None
            # This is XLA's thread. Whoever holds the log's lock could be waiting for it.
            if self._log.lock.acquire(timeout=_LOCK_TIMEOUT_S):
                try:
                    stored = self._log.put(data)
                finally:
                    self._log.lock.release()
            chunk.data = stored

    def during(self, first: int, last: int) -> "RecordedResults":
        """The results for the operations with indices from `first` to `last`."""
        return RecordedResults(self._by_token, first, last)


class RecordedResults:
    """The results that the callbacks of some operations returned."""

    def __init__(self, by_token: dict[int, _CallHistory], first: int, last: int) -> None:
        self._by_token, self._first, self._last = by_token, first, last
        self._unused: dict[int, list[int]] = {}

    def _numbers(self, token: int) -> range:
        """The calls of one callback that these operations made."""
        known = self._by_token.get(token) or _CallHistory()
        start = bisect.bisect_left(known.callers, self._first)
        stop = bisect.bisect(known.callers, self._last)
        return range(known.bounds[start], known.bounds[stop])

    def __call__(self, eqn: Equation, operands: Sequence[Any]) -> list[Any] | None:
        """The results for these operands. None unless every such call returned the same."""
        name = eqn.primitive.name
        if name not in ("pure_callback", "io_callback"):
            return None
        token = host_callbacks.token_id(name, eqn.params)
        numbers = self._numbers(token)
        calls = [call for number in numbers if (call := self._by_token[token].call(number))]
        if len(numbers) == len(calls) == 1:
            return calls[0].results
        matches = [call.results for call in calls if _are_close(call.args, operands)]
        is_clear = matches and all(_are_close(matches[0], other) for other in matches)
        return matches[0] if is_clear else None

    def take(self, token: int, operands: Sequence[Any]) -> list[Any] | None:
        """The results of the first call with these operands that has not been taken yet."""
        if token not in self._unused:
            self._unused[token] = [*reversed(self._numbers(token))]
        unused = self._unused[token]
        for position in reversed(range(len(unused))):
            call = self._by_token[token].call(unused[position])
            if call and _are_close(call.args, operands):
                del unused[position]
                return call.results
        return None


def _are_close(left: Sequence[Any], right: Sequence[Any]) -> bool:
    """Whether the arrays are equal, up to the rounding by which two compilations differ."""
    return all(
        a.shape == np.shape(b) and np.allclose(a, np.asarray(b), 1e-5, 0, equal_nan=True)
        for a, b in zip(left, map(data_of, right), strict=True)
    )
