"""What callbacks returned, so that a replay can go past them without calling them."""

import bisect
import weakref
from array import array
from collections import defaultdict
from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Any

import numpy as np

from ..compat import hosts
from ..compat.jaxprs import Equation
from .call_log import CallLog
from .kernels import Kernel
from .store import Blob, bytes_of

_PATIENCE_S = 5.0
_LOOKAHEAD = 64
"""How many runs of a kernel the host may be ahead of its callbacks."""


@dataclass(eq=False)
class _Call:
    types: tuple[tuple[tuple[int, ...], np.dtype[Any]], ...]
    argument_count: int
    data: Blob

    def load(self) -> tuple[list[Any], list[Any]]:
        data, found = self.data.read(), []
        for shape, dtype in self.types:
            size = dtype.itemsize * int(np.prod(shape))
            found.append(data[:size].copy().view(dtype).reshape(shape))
            data = data[size:]
        return found[: self.argument_count], found[self.argument_count :]


@dataclass
class _Calls:
    """Those of one callback, in the order that they ran."""

    calls: list[weakref.ref[_Call] | None] = field(default_factory=list)
    times: "array[int]" = field(default_factory=lambda: array("q"))
    """How many operations had been logged when each ran."""
    callers: "array[int]" = field(default_factory=lambda: array("q"))
    """The index of each operation that holds it."""
    firsts: "array[int]" = field(default_factory=lambda: array("q"))
    """For each of those, its first call, or -1 once the number of calls in a run has varied."""
    expected: int = 0


class CallbackResults:
    """A callback may run long after its operation was dispatched, so the two are matched later."""

    def __init__(self, log: CallLog) -> None:
        self._log = log
        self._by_token: dict[int, _Calls] = defaultdict(_Calls)

    def add_operation(self, kernel: Kernel, index: int) -> None:
        for token, count in kernel.callbacks.items():
            known = self._by_token[token]
            known.callers.append(index)
            known.firsts.append(-1 if count is None else known.expected)
            known.expected = -1 if count is None or known.expected < 0 else known.expected + count

    def on_callback_ran(
        self, primitive: str, params: dict[str, Any], _seconds: float, args: Any, outcome: Any
    ) -> None:
        if not (self._log.store.capacity and isinstance(outcome, list | tuple) and outcome):
            return
        call = None
        if all(map(_is_plain, (*args, *outcome))):
            found = [*map(np.asarray, (*args, *outcome))]
            if data := self._put(np.concatenate([*map(bytes_of, found)])):
                call = _Call(tuple((x.shape, x.dtype) for x in found), len(args), data)
                self._log.intervals[-1].callback_results.append(call)
        known = self._by_token[id(hosts.token_of(primitive, params))]
        known.calls.append(weakref.ref(call) if call else None)
        known.times.append(self._log.count)

    def _put(self, data: np.ndarray) -> Blob | None:
        # This is XLA's thread. Whoever holds the lock could be waiting for it.
        if not self._log.lock.acquire(timeout=_PATIENCE_S):
            return None
        try:
            return self._log.put(data)
        finally:
            self._log.lock.release()

    def during(self, first: int, last: int) -> "Answers":
        """For the operations with these indices, and those between."""
        return Answers(self._by_token, first, last)


class Answers:
    """The results that the callbacks of some operations returned."""

    def __init__(self, by_token: dict[int, _Calls], first: int, last: int) -> None:
        self._by_token, self._first, self._last = by_token, first, last
        self._unused: dict[int, list[_Call | None]] = {}

    def _candidates(self, token: int) -> tuple[list[_Call | None], bool]:
        """The calls that may be theirs, and whether it is certain that these and no others are."""
        known = self._by_token.get(token) or _Calls()
        start = bisect.bisect_left(known.callers, self._first)
        stop = bisect.bisect(known.callers, self._last)
        if start == stop:
            return [], True
        end = known.firsts[stop] if stop < len(known.firsts) else known.expected
        if is_certain := end >= 0:
            chosen = known.calls[known.firsts[start] : end]
        else:
            latest = known.callers[stop + _LOOKAHEAD : stop + _LOOKAHEAD + 1] or [2**62]
            times = known.times
            chosen = known.calls[
                bisect.bisect_left(times, self._first) : bisect.bisect(times, latest[0])
            ]
        return [ref() if ref else None for ref in chosen], is_certain

    def __call__(self, eqn: Equation, operands: Sequence[Any]) -> list[Any] | None:
        """In any order. None unless every call with these operands gave the same."""
        name = eqn.primitive.name
        if name not in ("pure_callback", "io_callback") or not all(map(_is_plain, operands)):
            return None
        calls, is_certain = self._candidates(id(hosts.token_of(name, eqn.params)))
        loaded = [call.load() for call in calls if call]
        if is_certain and len(calls) == len(loaded) == 1:
            return loaded[0][1]
        matches = [results for args, results in loaded if _are_close(args, operands)]
        is_clear = matches and all(_are_close(matches[0], other) for other in matches)
        return matches[0] if is_clear else None

    def take(self, token: int, operands: Sequence[Any]) -> list[Any] | None:
        """In order: the results of the first call with these operands that was not taken yet."""
        if token not in self._unused:
            self._unused[token] = self._candidates(token)[0]
        unused = self._unused[token]
        for position, call in enumerate(unused):
            args, results = call.load() if call else (None, None)
            if args is not None and _are_close(args, operands):
                del unused[position]
                return results
        return None


def _is_plain(value: Any) -> bool:
    return isinstance(getattr(value, "dtype", None), np.dtype)


def _are_close(left: Sequence[Any], right: Sequence[Any]) -> bool:
    """Up to the rounding in which two compiled programs may differ."""
    return all(
        a.shape == b.shape and np.allclose(a, np.asarray(b), 1e-5, 0, equal_nan=True)
        for a, b in zip(left, right, strict=True)
    )
