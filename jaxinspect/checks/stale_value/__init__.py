"""A value that was frozen at trace time changed later, and a cache hit ignored it."""

import gc
import sys
import threading
import weakref
from collections.abc import Callable, Iterator
from contextlib import ExitStack
from dataclasses import dataclass
from types import CodeType
from typing import Any, ClassVar

from ...hooks import calls, dispatch, fastpath, origins, scopes
from ...hooks.callbacks import Binding
from ...hooks.origins import Origin
from ...hooks.scopes import Scope
from ...jaxpr import jaxprs
from ...model import Finding
from ...pysource.functions import Invocation, code_of, layers_of
from ...recorder.caches import Callee
from ...recorder.identity import IdentityMap
from ..check import Check, Evidence
from ..python.callees import is_users
from ..python.reach import Reach
from .changes import Change, changes_since, finding_of
from .literals import frozen_in
from .snapshots import Snapshot, is_settled, snapshot_of, tripwire

_MOST_SEARCHES = 8
"""How often one cache entry is searched for changes that turn out to be some."""
_CONTROL_FLOW = ("scan", "while", "cond")
_frozen = IdentityMap[Snapshot]()
"""By jaxpr. Shared by all recordings, since one cell may trace what a later one calls."""
_bodies: dict[str, tuple[weakref.ref[Any], Snapshot]] = {}
"""The latest trace of each function that a loop or a cond was given outside jit."""
_hosts = weakref.WeakSet[CodeType]()
"""The functions of callbacks, which read their values anew on each call."""


@dataclass(eq=False, slots=True, weakref_slot=True)
class _Watch:
    """One cache entry, within one recording."""

    is_intact: Callable[[], bool] | None = lambda: False
    """None once there is nothing to look for."""
    searches: int = 0
    scope: int | None = None
    """The `id` of the trace within which it was last searched."""


_armed = weakref.WeakSet[_Watch]()


def _disarm_in_full_collections(undo: ExitStack) -> None:
    """A quick test holds the values that it watches, which would keep a dropped model alive."""

    def disarm(phase: str, info: dict[str, int]) -> None:
        if phase == "start" and info["generation"] == 2:
            for watch in [*_armed]:
                watch.is_intact = watch.is_intact and (lambda: False)

    gc.callbacks.append(disarm)
    undo.callback(gc.callbacks.remove, disarm)


class StaleValues(Check):
    kind = "stale-value"
    hooks: ClassVar = {"dropped models": _disarm_in_full_collections}

    def __init__(self, evidence: Evidence) -> None:
        super().__init__(evidence)
        self._watches = IdentityMap[_Watch]()
        self._thread = threading.local()
        self._loops = weakref.WeakKeyDictionary[Scope, weakref.ref[Any]]()
        self._hits: dict[Any, list[Change]] = {}

    def findings(self) -> Iterator[Finding]:
        reported: set[tuple[str, str]] = set()
        for (name, at), changes in list(self._hits.items()):
            fresh = [x for x in changes if (name, x.path) not in reported and x.is_real()]
            reported.update((name, x.path) for x in fresh)
            if fresh:
                trace = next((x for x in reversed(self.log.traces) if x.name == name), None)
                yield finding_of(name, at, fresh, trace)

    def on_callback_bound(self, binding: Binding) -> None:
        if binding.host.kind != "accelerate" and (code := code_of(binding.host.function)):
            _hosts.add(code)

    def on_scope_opened(self, scope: Scope, origin: Origin) -> None:
        if origin.is_users and origin.kind in _CONTROL_FLOW and scope.parent is None:
            function = layers_of(origin.function)[-1]
            if is_users(function):
                self._loops[scope] = weakref.ref(function)

    def on_scope_staged(self, scope: Scope, jaxpr: Any, _: Any) -> None:
        self._thread.traced = scope.function_id, self.traces.is_users(scope)
        if (reference := self._loops.pop(scope, None)) and (function := reference()):
            _bodies[jaxprs.origin_of(jaxpr)] = (
                reference,
                snapshot_of(Reach(Invocation(function), _hosts)),
            )

    def on_looked_up(
        self, function: Any, jit_info: Any, args: Any, kwargs: Any, jaxpr: Any
    ) -> None:
        traced, is_theirs = vars(self._thread).pop("traced", (None, False))
        watch = self._watches.setdefault(jaxprs.open_jaxpr(jaxpr), _Watch)
        if traced != id(function):
            if watch.is_intact and not watch.is_intact():
                self._hit(watch, origins.jit_invocation(function, jit_info, args, kwargs), jaxpr)
        elif is_theirs:
            call = origins.jit_invocation(function, jit_info, args, kwargs)
            origin = origins.of_jit(call, sys._getframe())
            _frozen[jaxprs.open_jaxpr(jaxpr)] = snapshot_of(Reach(origin.call or call, _hosts))
        else:
            watch.is_intact = None

    def on_resolved(self, callee: Callee) -> None:
        if callee.params is None:
            return
        if calls.is_bare_primitive(callee.jitted):
            for eqn in jaxprs.open_jaxpr(callee.params["jaxpr"]).eqns:
                self._watch_loop(callee, eqn)
            return
        jitted, watch = weakref.ref(callee.jitted), _Watch()

        def check(args: Any, kwargs: Any, _: Any) -> None:
            if watch.is_intact and not watch.is_intact():
                # The jaxpr is looked up again, since the user may have cleared the cache.
                found = dispatch.cached_lookup(jitted(), args, kwargs)
                call = origins.jit_invocation(*fastpath.parts_of(jitted()), args, kwargs)
                self._hit(watch, call, found and found[0]["jaxpr"])

        check(callee.args, callee.kwargs, None)
        if watch.is_intact:
            callee.watchers.append(check)

    def _watch_loop(self, callee: Callee, eqn: Any) -> None:
        names = [jaxprs.origin_of(body) for _, body in jaxprs.bodies_of(eqn)]

        def check(*_: Any) -> None:
            for reference, snapshot in filter(None, map(_bodies.get, names)):
                if function := reference():
                    self._compare(function.__name__, snapshot, Reach(Invocation(function), _hosts))

        if any(name in _bodies for name in names):
            callee.watchers.append(check)

    def on_ended(self, _: BaseException | None) -> None:
        self._watches.clear()

    def _hit(self, watch: _Watch, call: Invocation, jaxpr: Any) -> None:
        is_staging = scopes.is_staging()
        if is_staging and watch.scope == id(scopes.current()):
            return
        origin = origins.of_jit(call, sys._getframe())
        if not (origin.is_users and origin.kind == "jit" and jaxpr is not None):
            watch.is_intact = watch.is_intact if origin.is_users else None
            return
        reach, key = Reach(origin.call or call, _hosts), jaxprs.open_jaxpr(jaxpr)
        if (snapshot := _frozen.get(key)) is None:
            snapshot = _frozen[key] = snapshot_of(reach)
            snapshot.digests.update(frozen_in(jaxpr, reach, self.sites))
        watch.searches += self._compare(origin.name, snapshot, reach)
        if watch.searches >= _MOST_SEARCHES:
            watch.is_intact = None
        elif is_staging or jaxprs.is_checking_leaks() or not is_settled(reach):
            watch.scope = id(scopes.current())
        else:
            watch.is_intact = tripwire(reach)
            _armed.add(watch)

    def _compare(self, name: str, snapshot: Snapshot, reach: Reach) -> bool:
        changes = [*changes_since(snapshot, reach, self.sites)]
        if changes and len(self._hits) < 1000:
            known = self._hits.setdefault((name, self.sites.here()), [])
            known += changes[:_MOST_SEARCHES] if len(known) < 64 else []
        return bool(changes)
