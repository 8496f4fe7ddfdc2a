"""Keeps the arguments and results of what ran, in order, so that it can be replayed."""

import threading
import weakref
from collections import defaultdict
from collections.abc import Hashable, Sequence
from dataclasses import dataclass
from typing import Any

import jax
import numpy as np

from ..compat import calls, jaxprs, scopes, tape
from ..compat.origins import Origin
from ..compat.scopes import Scope
from ..model import Location, Trace
from ..transform.arguments import Arguments
from .answers import Answers
from .caches import Caches, Callee, Watcher
from .entries import Entry, Operation, Series, frozen, nbytes, weakened
from .ledger import Ledger
from .shelf import Shelf, is_ready
from .traces import Traces

_CALL_WEIGHT = 32 * 2**10
_OPERATION_WEIGHT = 2 * 2**10
"""The least that each counts for, which bounds their number too."""
_LONGEST_STRETCH = 256
_LOCATED_CALLS = 32
"""Later calls of an executable are taken to come from the same line as this one."""


@dataclass(slots=True)
class _Executable:
    """What all the calls of one executable have in common."""

    series: Series
    trace: Trace
    params: dict[str, Any]
    weight: int
    x64: bool


_Call = tuple[_Executable, int, Location | None, Sequence[Any], Any]


class Journal:
    def __init__(self, ledger: Ledger, traces: Traces, caches: Caches) -> None:
        self._ledger, self._traces, self._caches = ledger, traces, caches
        self.budget = ledger.limits.kept_bytes
        self._shelf = Shelf(self.budget)
        self.answers = Answers(self.budget // 16)
        self._recent: list[Entry | _Call] = []
        """A call on the fast path is a bare tuple until someone looks at it."""
        self._room = self._shelf.window
        self._series: dict[Hashable, Series] = defaultdict(Series)
        self._open = weakref.WeakKeyDictionary[Scope, Entry]()
        self._trimming = threading.Lock()

    def entries(self) -> list[Entry]:
        with self._trimming:
            count = len(self._recent)
            self._recent[:count] = recent = [*map(_as_entry, self._recent[:count])]
            return [x for x in self._shelf.kept + recent if x.operations or x.is_too_large]

    def add_call_of(self, trace: Trace, jaxpr: Any, args: Any, results: Any) -> None:
        """Add a run that was not heard, but computed."""
        params = {"jaxpr": jaxpr, "name": trace.name, "donated_invars": (False,) * len(args)}
        executable = self._executable(trace, params)
        self._recent.append((executable, 0, trace.location, args, results))

    def on_scope_opened(self, scope: Scope, origin: Origin) -> None:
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

    def _watcher(self, callee: Callee, params: dict[str, Any]) -> Watcher:
        leaves_of = calls.flattener(callee.jitted, callee.args, callee.kwargs)
        first = leaves_of(callee.args, callee.kwargs) if leaves_of else callee.args
        has_numpy = any(type(leaf) is np.ndarray for leaf in first)
        trace = self._caches.trace_of(params["jaxpr"])
        executable = trace and self._executable(trace, params)
        thread, flatten = scopes.thread, calls.flatten
        location: Location | None = None
        unlocated = _LOCATED_CALLS

        def note_call(args: Any, kwargs: Any, result: Any) -> None:
            nonlocal location, unlocated
            if leaves_of:
                args = leaves_of(args, kwargs)
            if not executable or thread.scope is not None:
                if not tape.thread.is_inside:
                    self.on_operated(tape.JIT, args, params, flatten(result)[0])
                return
            if unlocated:
                location, unlocated = self._ledger.sites.here(), unlocated - 1
            if has_numpy or not executable.weight:
                self._add_call(executable, location, args, flatten(result)[0])
                return
            series = executable.series  # `_add_call`, written out: this runs on every jitted call.
            self._recent.append((executable, series.count, location, args, flatten(result)[0]))
            series.count += 1
            self._room -= executable.weight
            if self._room < 0:
                self._trim()

        return note_call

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
        entry = _as_entry((executable, executable.series.count, location, args, results))
        entry.weight = entry.weight or _CALL_WEIGHT + sum(map(nbytes, (*args, *results)))
        entry.weight += extra
        executable.series.count += 1
        self._recent.append(entry)
        self._spend(entry.weight)

    def _begin(self, trace: Trace | None, key: Hashable, location: Location | None) -> Entry:
        series = self._series[key]
        entry = Entry(
            series, series.count, trace, location, [], _OPERATION_WEIGHT, x64=jaxprs.is_x64()
        )
        series.count += 1
        self._recent.append(entry)
        self._spend(entry.weight)
        return entry

    def _stretch(self) -> Entry:
        """The entry for an operation that belongs to no function."""
        last = self._recent[-1] if self._recent else None
        if not isinstance(last, Entry) or last.trace or last.is_too_large:
            return self._begin(None, None, None)
        is_full = len(last.operations) >= _LONGEST_STRETCH or last.weight > self._shelf.window // 4
        return self._begin(None, None, None) if is_full else last

    def _entry_of(self, scope: Scope | None) -> Entry | None:
        while scope is not None and scope not in self._open:
            scope = scope.parent
        return None if scope is None else self._open[scope]

    def _spend(self, weight: int) -> None:
        self._room -= weight
        if self._room < 0:
            self._trim()

    def _trim(self) -> None:
        """Hand the older half to the shelf, once it has run. Until then JAX holds it anyway."""
        if not self._trimming.acquire(blocking=False):
            return
        try:
            recent, window = self._recent, self._shelf.window
            half = len(recent) // 2
            last = _as_entry(recent[half - 1]).operations[-1:] if half else ()
            if all(is_ready(x) for operation in last for x in operation.results[:1]):
                self._shelve(half)
            while (weight := sum(map(_weight_of, recent))) > self.budget // 2:
                self._shelve((len(recent) + 1) // 2)
            self._room = max(window - weight, window // 8)
        finally:
            self._trimming.release()

    def _shelve(self, count: int) -> None:
        older = [*map(_as_entry, self._recent[:count])]
        del self._recent[:count]
        self._shelf.take(older)


def _as_entry(item: Entry | _Call) -> Entry:
    if isinstance(item, Entry):
        return item
    of, number, location, args, results = item
    operation = Operation(tape.JIT, args, of.params, results, None)
    return Entry(of.series, number, of.trace, location, [operation], of.weight, True, of.x64)


def _weight_of(item: Entry | _Call) -> int:
    return item.weight if isinstance(item, Entry) else item[0].weight


def _is_concrete(value: Any) -> bool:
    return not isinstance(value, jax.core.Tracer)
