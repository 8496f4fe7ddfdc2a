"""Logs in bulk the calls that take less time than it would to log them one by one."""

from collections.abc import Callable, Sequence
from typing import Any

from ..capture.call_log import CallLog
from .batches import FIELDS, Batch, Pattern, TinyCall, among, at, results_in
from .entries import RecordedFunction, is_ready
from .scans import are_finite
from .window import RecentRuns

_FEWEST, _MOST = 8, 640
"""Calls in a batch. With more than 700 new objects, Python would collect garbage for each."""
_LEFT_PENDING = 1 / 8
"""The device may not have finished the latest calls, and the checks read their arrays."""
_Sent = dict[RecordedFunction, list[list[Any]]]


class TinyCalls:
    def __init__(
        self,
        log: CallLog,
        window: RecentRuns,
        keep: Callable[[Batch, Sequence[int], int], None],
        on_full: Callable[[], None],
    ) -> None:
        """`keep` adds a batch to the window, given its steps and its first index in the log."""
        self._log, self._window, self._keep, self.on_full = log, window, keep, on_full
        self.pending: list[Any] = []
        """The fields of each call, in one flat list to spare the garbage collector."""
        self.limit = _MOST * FIELDS
        """The length at which to call `on_full`, which is to call `skim`."""
        self._batches = 0
        self._pattern: Pattern | None = None
        self.sent: _Sent = {}
        """The results of the next batch, once an accelerator has been asked for them."""
        self._sent_calls = 0

    def expect(self, weight: int) -> None:
        """Make sure that a full batch of calls of this weight fits in half of the window."""
        self.limit = min(self.limit, max(self._window.weight // (2 * weight), _FEWEST) * FIELDS)

    def pending_calls(self) -> int:
        """Of the user's functions."""
        return sum(type(x) is TinyCall for x in self.pending[::FIELDS])

    def latest_results(self, count: int) -> list[Sequence[Any]]:
        return [*map(results_in, self.pending[-count * FIELDS :][FIELDS - 1 :: FIELDS])]

    def flush(self) -> None:
        """Log all the pending calls, and add them to the window."""
        if not self.pending:
            return
        # Under the log's lock, no other thread's later call can reach the window first.
        with self._window.trimmed_afterwards(), self._log.lock:
            if not self.pending:
                return
            batch, first = self._first(len(self.pending) // FIELDS), self._log.count
            steps = self._take(batch)
            self._log.extend(batch.pattern.kernels, batch.made, batch.given, batch.pattern.sources)
            self._keep(batch, steps, first)

    def skim(self) -> None:
        """Log and read the older calls. If nothing is wrong with them, they skip the window.

        On an accelerator this first asks for their results, and a later call of it reads them.
        """
        with self._log.lock:
            size, sent = self._sent_calls or self._whole_turns(), self.sent
            if not (size and all(is_ready(x[-1]) for each in sent.values() for x in each)):
                return
            batch, before = self._first(size), self._batches
            latest = results_in(self.pending[size * FIELDS - 1])
        # Outside the lock, which a callback that these results wait for may need.
        may_skip = self._window.may_skip(latest)
        if may_skip and not sent and self._send(batch, before):
            return
        rows = _finite_rows(batch, sent) if may_skip else None
        del sent
        if rows is None or not self._window.drain():
            self.flush()
            return
        with self._log.lock:
            if self._batches != before:  # Another thread has logged them meanwhile.
                return
            steps, indices = self._take(batch), range(self._log.count, self._log.count + size)
            pattern, made, given = batch.pattern, batch.made, batch.given
            del batch, latest  # So that the log can tell which results the program still has.
            self._log.extend(pattern.kernels, made, given, pattern.sources)
            for function, places in pattern.by_function.items():
                function.add_finite(among(places, steps), among(places, indices), rows[function])

    def _send(self, batch: Batch, number: int) -> bool:
        """False if no result of the batch lies on an accelerator."""
        remote = (x for x in batch.pattern.by_function if x.is_remote)
        sent = {x: x.scalars.send(batch.wanted_of(x)) for x in remote}
        with self._log.lock:
            if sent and self._batches == number:
                self.sent, self._sent_calls = sent, len(batch)
        return bool(sent)

    def _whole_turns(self) -> int:
        """How many calls to skim. The next batch should start at the same point of its loop."""
        most = int(len(self.pending) // FIELDS * (1 - _LEFT_PENDING))
        sizes = range(most, most // 2, -1)
        return next((n for n in sizes if self.pending[n * FIELDS] is self.pending[0]), most)

    def _first(self, size: int) -> Batch:
        batch = Batch(self.pending, size, self._pattern, self._log.is_new)
        self._pattern = batch.pattern
        return batch

    def _take(self, batch: Batch) -> Sequence[int]:
        steps = batch.count_calls()  # First: a thread that finds none pending takes the next step.
        del self.pending[: len(batch) * FIELDS]
        self._batches += 1
        self.sent, self._sent_calls = {}, 0
        return steps


def _finite_rows(batch: Batch, sent: _Sent) -> dict[RecordedFunction, bytes] | None:
    """The small results of each function. None unless all that the window would read is finite."""
    rows = {}
    for function, places in batch.pattern.by_function.items():
        scalars = function.scalars
        if function in sent:
            data = scalars.receive_if_finite(sent[function], len(places))
        elif scalars.reads_all or are_finite(batch.readable[places[-1]]):
            data = scalars.read_if_finite(batch.wanted_of(function))
        else:
            data = None
        if data is None:
            return None
        rows[function] = data
    return rows if are_finite(at(batch.pattern.unconsumed, batch.made), is_loose=True) else None
