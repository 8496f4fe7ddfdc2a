"""A value that was frozen at trace time changed later, and a cache hit ignored it."""

import gc
import sys
import threading
import weakref
from collections.abc import Iterator, Sequence
from contextlib import ExitStack, suppress
from dataclasses import dataclass, replace
from types import CodeType
from typing import Any

import numpy as np

from ..._jax import shims
from ...hooks import active_traces, calls, executables, fastpath, jit_caches, origins
from ...hooks.active_traces import ActiveTrace, trace_opened, trace_staged
from ...hooks.callbacks import Binding, callback_bound
from ...hooks.events import handles, recording_ended, recording_started
from ...hooks.executables import called_compiled
from ...hooks.jit_caches import looked_up
from ...hooks.origins import Origin
from ...jaxpr import jaxprs
from ...jaxpr.bodies import bodies_of
from ...model import Call, Finding, Location, Trace
from ...pysource.functions import Invocation, code_of, layers_of
from ...pysource.objects import RepeatableLookup
from ...pysource.reach import ReachableValues, ValueAccess, is_user_function
from ...pysource.sites import Sites
from ...pysource.syntax import root_of
from ...recorder.hits import ResolvedCall, resolved
from ...recorder.identity import IdentityMap
from ...recorder.samples import brief
from ...runtime.arrays import numbers_of
from ..check import Check, Evidence
from ..sentences import joined, quoted
from .snapshots import (
    LOOKUP_ERRORS,
    ReadSnapshot,
    are_unchanged,
    digest_of,
    frozen_in,
    has_no_tracers,
    lookups_to_repeat,
    sizes_of,
    snapshot_of,
)

_MOST_COMPARED_BYTES = 2**24
_PASS_AS_ARGUMENT = (
    "Pass it to the function as an argument (for an object, register its class as a pytree or "
    "hash it by value). After a redefinition, apply `jax.jit` to a new function."
)
_ONCE = {
    "draw": ("gave a value", "Pass the value in, or draw with `jax.random` from a key argument."),
    "counter": ("was updated", "Take the state as an argument, and return its new value."),
}
_MOST_SEARCHES = 8
"""Stop watching a cache entry after this many searches have found changes."""
_CONTROL_FLOW = ("scan", "while", "cond")
_ALWAYS_CHANGED: Sequence[RepeatableLookup] = ((lambda: False, True),)
_frozen = IdentityMap[ReadSnapshot]()
"""The values at trace time, by jaxpr. Global, since a later cell may call what one traced."""
_latest = weakref.WeakValueDictionary[str, ReadSnapshot]()
"""Of those, the latest for each function's source."""
_bodies: dict[str, tuple[weakref.ref[Any], ReadSnapshot]] = {}
"""The same for the latest trace of each loop body or branch outside jit."""
_callback_codes = weakref.WeakSet[CodeType]()
"""The code of callbacks, which read their values again on each call."""


@dataclass
class ValueChange:
    """A value that differs from the one that a function was traced with."""

    path: str
    read: Location
    role: str
    """What to call it, such as "global variable"."""
    once: str | None
    """As in `ReadSnapshot`."""
    old: str = ""
    new: str = ""
    arrays: tuple[Any, Any] | None = None
    """The old and the new JAX array, which may still prove equal."""
    is_sure: bool = True
    """As in `ValueAccess`."""

    def is_real(self) -> bool:
        """Compare the arrays, which waits for their device and so is put off until now."""
        if self.arrays and not any(x.is_deleted() for x in self.arrays):
            old, new = (np.asarray(numbers_of(x)) for x in self.arrays)
            if old.tobytes() == new.tobytes():
                return False
            if old.size <= 4:
                self.old, self.new = brief(old), brief(new)
        self.arrays = None
        return True


@dataclass(eq=False, slots=True, weakref_slot=True)
class _EntryMonitor:
    """Watches the Python values behind one cache entry, within one recording."""

    looks: Sequence[RepeatableLookup] = _ALWAYS_CHANGED
    """A quick test that nothing has changed. Empty once there is nothing to watch."""
    searches: int = 0
    active: int | None = None
    """The `id` of the trace within which it was last searched."""


_monitors = weakref.WeakSet[_EntryMonitor]()


class StaleValues(Check):
    kind = "stale-value"

    def __init__(self, evidence: Evidence) -> None:
        super().__init__(evidence)
        self._monitors_by_jaxpr = IdentityMap[_EntryMonitor]()
        self._thread = threading.local()
        self._loops = weakref.WeakKeyDictionary[ActiveTrace, weakref.ref[Any]]()
        self._hits: dict[Any, list[ValueChange]] = {}

    def findings(self) -> Iterator[Finding]:
        reported: set[tuple[str, str]] = set()
        for (name, at), changes in list(self._hits.items()):
            fresh = [x for x in changes if (name, x.path) not in reported and x.is_real()]
            reported.update((name, x.path) for x in fresh)
            if fresh:
                trace = next((x for x in reversed(self.log.traces) if x.name == name), None)
                yield _finding_of(name, at, fresh, trace)

    @handles(recording_started)
    def on_recording_started(self, undo: ExitStack) -> None:
        _disarm_in_full_collections(undo)

    @handles(callback_bound)
    def on_callback_bound(self, binding: Binding) -> None:
        if binding.info.kind != "accelerate" and (code := code_of(binding.info.function)):
            _callback_codes.add(code)

    @handles(trace_opened)
    def on_trace_opened(self, active: ActiveTrace, origin: Origin) -> None:
        if origin.is_users and origin.kind in _CONTROL_FLOW and active.parent is None:
            function = layers_of(origin.function)[-1]
            if is_user_function(function):
                self._loops[active] = weakref.ref(function)

    @handles(trace_staged)
    def on_trace_staged(self, active: ActiveTrace, jaxpr: Any, consts: Any) -> None:
        hoisted = sizes_of(consts)
        self._thread.traced = active.function_id, self.traces.is_users(active), hoisted
        if (reference := self._loops.pop(active, None)) and (function := reference()):
            _bodies[jaxprs.origin_of(jaxpr)] = (
                reference,
                snapshot_of(ReachableValues(Invocation(function), _callback_codes), jaxpr, hoisted),
            )

    @handles(looked_up)
    def on_looked_up(
        self, function: Any, jit_info: Any, args: Any, kwargs: Any, jaxpr: Any
    ) -> None:
        traced, is_users, hoisted = vars(self._thread).pop("traced", (None, False, {}))
        monitor = self._monitors_by_jaxpr.setdefault(jaxprs.open_jaxpr(jaxpr), _EntryMonitor)
        if traced != id(function):
            if not are_unchanged(monitor.looks):
                self._hit(monitor, origins.jit_invocation(function, jit_info, args, kwargs), jaxpr)
        elif is_users:
            call = origins.jit_invocation(function, jit_info, args, kwargs)
            origin = origins.of_jit(call, sys._getframe())
            _frozen[jaxprs.open_jaxpr(jaxpr)] = _latest[jaxprs.origin_of(jaxpr)] = snapshot_of(
                ReachableValues(origin.call or call, _callback_codes), jaxpr, hoisted
            )
        else:
            monitor.looks = ()

    @handles(resolved)
    def on_resolved(self, callee: ResolvedCall) -> None:
        if callee.params is None:
            return
        if calls.is_bare_primitive(callee.jitted):
            for eqn in jaxprs.open_jaxpr(callee.params["jaxpr"]).eqns:
                self._watch_loop(callee, eqn)
            return
        jitted, monitor = weakref.ref(callee.jitted), _EntryMonitor()

        def check(args: Any, kwargs: Any, _: Any) -> None:
            try:  # `are_unchanged`, written out: this runs on every jitted call.
                for look, seen in monitor.looks:
                    if look() is not seen:
                        break
                else:
                    return
            except LOOKUP_ERRORS:
                pass
            # The jaxpr is looked up again, since the user may have cleared the cache.
            found = jit_caches.cached_lookup(jitted(), args, kwargs)
            call = origins.jit_invocation(*fastpath.parts_of(jitted()), args, kwargs)
            self._hit(monitor, call, found and found[0]["jaxpr"])

        check(callee.args, callee.kwargs, None)
        if monitor.looks:
            callee.hit.watchers.append(check)

    @handles(called_compiled)
    def on_called_compiled(self, compiled: Any, args: Any, kwargs: Any, _: Any) -> None:
        monitor = self._monitors_by_jaxpr.setdefault(shims.executable_of(compiled), _EntryMonitor)
        if are_unchanged(monitor.looks):
            return
        source = executables.source_of(compiled)
        # To compile a function under each of several settings is to freeze them on purpose.
        if source is None or _was_traced_again(source.params["jaxpr"]):
            monitor.looks = ()
            return
        given = source.with_statics(args, kwargs)
        call = origins.jit_invocation(source.function, source.jit_info, *given)
        self._hit(monitor, call, source.params["jaxpr"])

    def _watch_loop(self, callee: ResolvedCall, eqn: Any) -> None:
        names = [jaxprs.origin_of(body) for _, body in bodies_of(eqn)]

        def check(*_: Any) -> None:
            for reference, snapshot in filter(None, map(_bodies.get, names)):
                if function := reference():
                    self._compare(
                        function.__name__,
                        snapshot,
                        ReachableValues(Invocation(function), _callback_codes),
                    )

        if any(name in _bodies for name in names):
            callee.hit.watchers.append(check)

    @handles(recording_ended)
    def on_recording_ended(self, _: BaseException | None) -> None:
        self._monitors_by_jaxpr.clear()

    def _hit(self, monitor: _EntryMonitor, call: Invocation, jaxpr: Any) -> None:
        is_staging = active_traces.is_staging()
        if is_staging and monitor.active == id(active_traces.current()):
            return
        origin = origins.of_jit(call, sys._getframe())
        if not (origin.is_users and origin.kind == "jit" and jaxpr is not None):
            monitor.looks = monitor.looks if origin.is_users else ()
            return
        reach, key = ReachableValues(origin.call or call, _callback_codes), jaxprs.open_jaxpr(jaxpr)
        if (snapshot := _frozen.get(key)) is None:
            snapshot = _frozen[key] = snapshot_of(reach, jaxpr, {})
            snapshot.digests.update(frozen_in(jaxpr, reach, self.sites))
        monitor.searches += self._compare(origin.name, snapshot, reach)
        if monitor.searches >= _MOST_SEARCHES:
            monitor.looks = ()
        elif is_staging or jaxprs.is_checking_leaks() or not has_no_tracers(reach):
            monitor.active = id(active_traces.current())
        else:
            monitor.looks = lookups_to_repeat(reach, snapshot)
            _monitors.add(monitor)

    def _compare(self, name: str, snapshot: ReadSnapshot, reach: ReachableValues) -> bool:
        changes = [*_changes_since(snapshot, reach, self.sites)]
        if changes and len(self._hits) < 1000:
            known = self._hits.setdefault((name, self.sites.here()), [])
            known += changes[:_MOST_SEARCHES] if len(known) < 64 else []
        return bool(changes)


def _was_traced_again(jaxpr: Any) -> bool:
    """Whether a later trace of the same code froze other values."""
    own, latest = _frozen.get(jaxprs.open_jaxpr(jaxpr)), _latest.get(jaxprs.origin_of(jaxpr))
    return latest is not None and (own is None or own.digests != latest.digests)


def _changes_since(
    snapshot: ReadSnapshot, reach: ReachableValues, sites: Sites
) -> Iterator[ValueChange]:
    for name, access in reach.reads.items():
        old = snapshot.digests.get(name)
        new = old and digest_of(access.place.value)
        once = snapshot.once.get(name)
        if not (once or (old and new and old.differs_from(new))):
            continue
        read = replace(sites.at(access.code, 0).location, line=access.node.lineno)
        change = ValueChange(access.place.path, read, _role(access), once, is_sure=access.is_sure)
        if old and new and old.text != new.text:
            change.old, change.new = old.text, new.text
        if old and old == new and old.array and (before := old.array()) is not None:
            change.arrays = (
                (before, access.place.value) if before.nbytes <= _MOST_COMPARED_BYTES else None
            )
        yield change


def _role(access: ValueAccess) -> str:
    path, code, root = access.place.path, access.code, root_of(access.node)
    if isinstance(access.place.value, np.ndarray):
        return "NumPy array"
    if callable(access.place.value):
        return "function"
    if path != root:
        return "entry" if path.endswith("]") else "attribute" if "." in path else "value"
    return "closed-over variable" if root in code.co_freevars else "global variable"


def _finding_of(
    name: str, at: Location | None, changes: Sequence[ValueChange], trace: Trace | None
) -> Finding:
    ran = _lines_of(trace) if not all(x.is_sure for x in changes) else set()
    sure = [x for x in changes if x.is_sure or (x.read.file, x.read.line) in ran]
    changes = sure or changes
    first = changes[0]
    others = [path for path in dict.fromkeys(x.path for x in changes) if path != first.path]
    if first.once:
        what = (
            f"`{first.path}` {_ONCE[first.once][0]} only once, when `{name}` was traced, and that "
            f"value was frozen as a constant at {first.read}."
        )
        outcome = "This call did not trace it again, and so got the same stale value."
    else:
        values = f" from {first.old} to {first.new}" if first.old and first.new else ""
        what = f"The {first.role} `{first.path}` changed{values} after `{name}` was traced."
        outcome = (
            "This call did not trace it again, and so still computed with the stale value that was "
            f"frozen as a constant at {first.read}."
        )
    if not sure:
        outcome = (
            f"It is read at {first.read}, in a branch that left no operation of its own. If that "
            "branch was taken, this call computed with the stale value."
        )
    message = joined(what, outcome, f"The same goes for {quoted(others)}." if others else "")
    title = f"`{name}` {'uses' if sure else 'may use'} a stale `{first.path}`"
    remedy = _ONCE[first.once][1] if first.once else _PASS_AS_ARGUMENT
    related = {"read": first.read}
    finding = Finding(
        "stale-value", "error", at, title, message, remedy, trace=trace, related=related
    )
    finding.cause = "evaluated-once" if first.once else "changed"
    finding.subject = f"{name}:{first.path}"
    return finding if sure else replace(finding, severity="note")


def _lines_of(trace: Trace | None) -> set[tuple[str, int]]:
    """Return the lines that made an operation of the trace, or called a function that did."""
    lines = set()
    for node in trace.graph.nodes if trace and trace.graph else ():
        call: Call | None = node.call
        while call:
            if call.location:
                lines.add((call.location.file, call.location.line))
            call = call.parent
    return lines


def _disarm_in_full_collections(undo: ExitStack) -> None:
    """A quick test holds the values that it watches, which would keep a dropped model alive."""

    def disarm(phase: str, info: dict[str, int]) -> None:
        if phase == "start" and info["generation"] == 2:
            for monitor in [*_monitors]:
                monitor.looks = monitor.looks and _ALWAYS_CHANGED

    def remove() -> None:
        with suppress(ValueError):  # The program may have cleared the list.
            gc.callbacks.remove(disarm)

    gc.callbacks.append(disarm)
    undo.callback(remove)
