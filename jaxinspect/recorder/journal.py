"""Keeps the arguments and results of what ran, in order, so that it can be replayed."""

import operator
import threading
import weakref
from collections import defaultdict
from collections.abc import Hashable, Iterable, Sequence
from dataclasses import dataclass
from typing import Any

import jax
import numpy as np

from ..compat import calls, fastpath, hub, jaxprs, scopes, tape
from ..compat.origins import Origin
from ..compat.scopes import Scope
from ..model import CacheEntry, Location, Trace
from ..transform.arguments import Arguments
from .answers import Answers
from .caches import Caches, Callee, Watcher
from .entries import Entry, Operation, Series, frozen, is_ready, nbytes, weakened
from .ledger import Ledger
from .shelf import Shelf
from .traces import Traces

_CALL_WEIGHT = 32 * 2**10
_OPERATION_WEIGHT = 2 * 2**10
"""The least that each counts for, which bounds their number too."""
_LONGEST_STRETCH = 256
_LONGEST_WINDOW = 160
"""More results than this would no longer fit the processor's cache."""
_LOCATED_CALLS = 32
"""Later calls of an executable are taken to come from the same line as this one."""


@dataclass(eq=False, slots=True)
class _Executable:
    """What all the calls of one executable have in common."""

    series: Series
    trace: Trace
    params: dict[str, Any]
    weight: int
    x64: bool


_Item = tuple[Entry] | tuple[_Executable, int, Location | None, Sequence[Any], Any]
"""A call on the fast path stays a bare tuple until someone looks at it."""
_FIRST, _WEIGHT = operator.itemgetter(0), operator.attrgetter("weight")


class Journal:
    def __init__(self, ledger: Ledger, traces: Traces, caches: Caches) -> None:
        self._ledger, self._traces, self._caches = ledger, traces, caches
        self.budget = ledger.limits.kept_bytes
        self._shelf = Shelf(self.budget)
        self.answers = Answers(self.budget // 16)
        self._recent: list[_Item] = []
        self._room, self._longest = self._shelf.window, _LONGEST_WINDOW
        self._series: dict[Hashable, Series] = defaultdict(Series)
        self._open = weakref.WeakKeyDictionary[Scope, Entry]()
        self._trimming = threading.Lock()

    def entries(self) -> list[Entry]:
        with self._trimming:
            count = len(self._recent)
            recent = [*map(_as_entry, self._recent[:count])]
            self._recent[:count] = [(entry,) for entry in recent]
            return [x for x in self._shelf.kept + recent if x.operations or x.is_too_large]

    def add_call_of(self, trace: Trace, jaxpr: Any, args: Any, results: Any) -> None:
        """Add a run that was not heard, but computed."""
        params = {"jaxpr": jaxpr, "name": trace.name, "donated_invars": (False,) * len(args)}
        executable = self._executable(trace, params)
        self._recent.append((executable, 0, trace.location, args, results))

    def on_scope_opened(self, scope: Scope, origin: Origin) -> None:
        hub.lanes.clear()  # A lane does not ask whether it is inside a scope.
        trace = self._traces.of(scope)
        if not (self.budget and scope.is_eager and origin.is_users and trace):
            return
        if scope.is_captured or self._entry_of(scope.parent):
            return
        entry = self._begin(trace, (trace.kind, trace.name, trace.location), trace.location)
        leaves = Arguments(origin.call).leaves if origin.call else {}
        entry.names = {x: leaf for x, leaf in leaves.items() if _is_concrete(leaf)}
        self._open[scope] = entry

    def on_scope_closed(self, scope: Scope, error: BaseException | None) -> None:
        if (entry := self._open.get(scope)) and error is None and not entry.is_too_large:
            entry.returned += calls.returned_by_closing_scope()

    def on_operated(self, primitive: Any, args: Any, params: Any, results: Any) -> None:
        if not self.budget or not all(map(_is_concrete, (*args, *results))):
            return
        entry = self._entry_of(scopes.current())
        trace = not entry and primitive is tape.JIT and self._caches.trace_of(params["jaxpr"])
        if trace:
            executable = self._executable(trace, params)
            constants = sum(map(nbytes, params["jaxpr"].consts))  # They live while it is kept.
            self._add_call(executable, self._ledger.sites.here(), args, results, constants)
            return
        entry = entry or self._stretch()
        if entry.is_too_large:
            return
        args = [*map(frozen, args)]
        entry.operations.append(Operation(primitive, args, params, results, tape.current_source()))
        # Of the arguments, the first operation's stand for all: the others are mostly results.
        held = results if len(entry.operations) > 1 else (*args, *results)
        weight = _OPERATION_WEIGHT + sum(map(nbytes, held))
        entry.weight += weight
        if entry.weight > self.budget // 2:
            weight -= entry.weight
            entry.is_too_large, entry.weight = True, 0
            entry.operations, entry.names, entry.returned = [], {}, []
        self._spend(weight)

    def on_resolved(self, callee: Callee) -> None:
        if self.budget and callee.params and not calls.is_bare_primitive(callee.jitted):
            callee.watchers.append(self._watcher(callee, callee.params))

    def on_compiled(self, _: Any) -> None:
        hub.lanes.clear()  # A function with a lane may have a second executable now.

    def _watcher(self, callee: Callee, params: dict[str, Any]) -> Watcher:
        leaves_of = calls.flattener(callee.jitted, callee.args, callee.kwargs)
        first = leaves_of(callee.args, callee.kwargs) if leaves_of else callee.args
        trace = self._caches.trace_of(params["jaxpr"])
        executable = trace and self._executable(trace, params)
        is_plain = executable and executable.weight and np.ndarray not in map(type, first)
        is_tiny = executable and is_plain and not leaves_of and executable.weight == _CALL_WEIGHT
        jitted, entries, watchers = weakref.ref(callee.jitted), callee.entries, callee.watchers
        location: Location | None = None
        unlocated = _LOCATED_CALLS

        def note_call(args: Any, kwargs: Any, result: Any) -> None:
            nonlocal location, unlocated, is_tiny
            args = leaves_of(args, kwargs) if leaves_of else args
            results = calls.flatten(result)[0]
            if not executable or scopes.current():
                if not tape.thread.is_inside:
                    self.on_operated(tape.JIT, args, params, results)
                return
            if unlocated:
                location, unlocated = self._ledger.sites.here(), unlocated - 1
            elif is_tiny := (
                is_tiny and fastpath.has_one_entry(jitted()) and _is_immutable(result, results)
            ):
                others = [watcher for watcher in watchers if watcher is not note_call]
                hub.open_lane(jitted(), self._lane(executable, location, entries, others))
            if is_plain:
                self._add((executable, executable.series.advance(), location, args, results))
            else:
                self._add_call(executable, location, args, results)

        return note_call

    def _lane(
        self,
        executable: _Executable,
        location: Location | None,
        entries: Sequence[CacheEntry],
        watchers: list[Watcher],
    ) -> Watcher:
        """All that a hit needs in one function, for calls so short that more would show."""
        (traced, compiled), series, recent = entries, executable.series, self._recent

        def lane(args: Any, kwargs: Any, result: Any) -> None:
            traced.hits += 1
            compiled.hits += 1
            recent.append((executable, series.count, location, args, result))
            series.count += 1
            for watcher in watchers:
                watcher(args, kwargs, result)
            if len(recent) > self._longest:
                self._trim()

        return lane

    def _executable(self, trace: Trace, params: dict[str, Any]) -> _Executable:
        """One that is too large to keep has no weight."""
        jaxpr = params["jaxpr"]
        weight = max(sum(map(nbytes, (*jaxpr.in_avals, *jaxpr.out_avals))), _CALL_WEIGHT)
        series = self._series[trace.name, jaxprs.origin_of(jaxpr)]
        fits = weight <= self.budget // 4
        return _Executable(series, trace, params, weight * fits, jaxprs.is_x64())

    def _add_call(
        self,
        executable: _Executable,
        location: Location | None,
        args: Any,
        results: Any,
        extra: int = 0,
    ) -> None:
        if executable.weight:
            args = [*map(frozen, args)]
        else:
            args, results = weakened(args), weakened(results)
        entry = _as_entry((executable, executable.series.advance(), location, args, results))
        entry.weight = extra + (entry.weight or _CALL_WEIGHT + sum(map(nbytes, (*args, *results))))
        self._add((entry,))

    def _begin(self, trace: Trace | None, key: Hashable, location: Location | None) -> Entry:
        series = self._series[key]
        entry = Entry(series, series.advance(), trace, location, [], _OPERATION_WEIGHT)
        entry.x64 = jaxprs.is_x64()
        self._add((entry,))
        return entry

    def _stretch(self) -> Entry:
        """The entry for an operation that belongs to no function."""
        last = self._recent[-1][0] if self._recent else None
        if not isinstance(last, Entry) or last.trace or last.is_too_large:
            return self._begin(None, None, None)
        is_full = len(last.operations) >= _LONGEST_STRETCH or last.weight > self._shelf.window // 4
        return self._begin(None, None, None) if is_full else last

    def _entry_of(self, scope: Scope | None) -> Entry | None:
        while scope is not None and scope not in self._open:
            scope = scope.parent
        return None if scope is None else self._open[scope]

    def _add(self, item: _Item) -> None:
        self._recent.append(item)
        self._spend(item[0].weight)

    def _spend(self, weight: int) -> None:
        self._room -= weight
        if self._room < 0 or len(self._recent) > self._longest:
            self._trim()

    def _trim(self) -> None:
        if not self._trimming.acquire(blocking=False):
            return
        try:
            if self._room < 0 or not self._drop_routine():
                self._shelve_older()
        finally:
            self._trimming.release()

    def _drop_routine(self) -> bool:
        """Drop the older part if the shelf plainly would, in a third of the time of asking it."""
        older, shelf = self._recent[: -_LONGEST_WINDOW // 8], self._shelf
        for item in _lasts(older):
            if len(item) == 1 or item[0].weight != _CALL_WEIGHT:
                return False
            if not shelf.is_routine(item[1], calls.flatten(item[4])[0]):
                return False
        if not shelf.pass_over(len(older)):
            return False
        del self._recent[: len(older)]
        self._room = min(self._room + len(older) * _CALL_WEIGHT, shelf.window)
        self._longest = _LONGEST_WINDOW
        return True

    def _shelve_older(self) -> None:
        """Hand the older part to the shelf, once it has run. Until then JAX holds it anyway."""
        recent, window = self._recent, self._shelf.window
        self._shelve(len(recent) * 2 // 3, only_if_ready=True)
        while (weight := sum(map(_WEIGHT, map(_FIRST, recent)))) > self.budget // 2:
            self._shelve((len(recent) + 1) // 2, only_if_ready=False)
        self._room = max(window - weight, window // 8)
        self._longest = max(_LONGEST_WINDOW, len(recent) + _LONGEST_WINDOW // 8)

    def _shelve(self, count: int, only_if_ready: bool) -> None:
        older = self._recent[:count]
        lasts = [*map(_as_entry, _lasts(older))]
        pending = (
            x for entry in lasts[-1:] for op in entry.operations[-1:] for x in op.results[:1]
        )
        if not only_if_ready or all(map(is_ready, pending)):
            del self._recent[:count]
            self._shelf.take(lasts, count, lambda: [*map(_as_entry, older)])


def _lasts(items: list[_Item]) -> Iterable[_Item]:
    """The last call of each executable, and all that are no bare calls."""
    return {item[0]: item for item in items}.values()


def _as_entry(item: _Item) -> Entry:
    if len(item) == 1:
        return item[0]
    of, number, location, args, results = item
    results = results if type(results) is list else calls.flatten(results)[0]
    operation = Operation(tape.JIT, args, of.params, results, None)
    return Entry(of.series, number, of.trace, location, [operation], of.weight, True, of.x64)


def _is_immutable(result: Any, leaves: list[Any]) -> bool:
    parts = result if type(result) is tuple else (result,)
    return len(parts) == len(leaves) and all(map(operator.is_, parts, leaves))


def _is_concrete(value: Any) -> bool:
    return not isinstance(value, jax.core.Tracer)
