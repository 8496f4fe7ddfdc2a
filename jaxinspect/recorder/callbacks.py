"""Records callback bindings, their calls, and the callback cache."""

import itertools
import sys
import threading
from collections.abc import Hashable
from typing import Any

from ..compat import callbacks, scopes
from ..compat.callbacks import Binding, Host
from ..compat.frames import Owner, frames_of, is_jax, outward, owner_of
from ..compat.functions import code_of, owner_of_function
from ..model import CacheEntry, Callback, Key, Location, Trace
from ..transform.tensors import tensor_of
from .identity import IdentityMap
from .keys import Keys
from .ledger import Ledger
from .misses import Lookup
from .traces import Traces

_CACHED_KINDS = ("pure_callback", "io_callback")


class Callbacks:
    def __init__(self, ledger: Ledger, keys: Keys, traces: Traces) -> None:
        self._ledger, self._keys, self._traces = ledger, keys, traces
        self._ids = itertools.count()
        self._by_site: dict[Hashable, Callback] = {}
        self._by_token = IdentityMap[Callback]()
        self._entries: dict[Hashable, CacheEntry] = {}
        self._latest = threading.local()
        self._eager: dict[Hashable, Callback] = {}
        """The latest binding of each function outside jit, where JAX reuses an earlier token."""

    def bound(self, binding: Binding) -> None:
        trace, location = self._traces.current(), self._ledger.sites.here()
        callback = self._add(binding, trace, location)
        if callback is None:
            return
        if scopes.is_staging():
            self._by_token[binding.host.token] = callback
        else:
            self._eager[_function_key(binding.host)] = callback
        if binding.host.kind in _CACHED_KINDS:
            self._latest.entry = self._look_up(binding.host, callback)

    def find_in(self, jaxpr: Any, trace: Trace | None) -> None:
        """Add the bindings that a jaxpr got before the recording began."""
        for binding in callbacks.bindings_in(jaxpr):
            early = self._by_token.get(binding.host.token)
            if early and early.bindings:
                continue
            frames = (
                x for eqn in reversed(binding.eqns) for x in frames_of(eqn.source_info.traceback)
            )
            callback = self._add(binding, trace, self._ledger.sites.locate(frames))
            if callback:
                self._by_token[binding.host.token] = callback
            if callback and early:  # The fast path reports a call only after its callbacks ran.
                callback.calls += early.calls
                callback.seconds += early.seconds
                self._ledger.log.callbacks.remove(early)

    def ran(self, primitive: str, params: dict[str, Any], seconds: float) -> None:
        host = callbacks.host_of(primitive, params)
        assert host
        callback = self._by_token.get(host.token) or self._eager.get(_function_key(host))
        if callback is None and (callback := self._new(host, self._defined_at(host), None)):
            self._by_token[host.token] = callback
        if callback:
            callback.calls += 1
            callback.seconds += seconds

    def compiled(self, name: str, seconds: float) -> None:
        """Outside jit, JAX compiles a small program for each entry of the callback cache."""
        if name in _CACHED_KINDS and (entry := getattr(self._latest, "entry", None)):
            entry.seconds += seconds

    def _add(self, binding: Binding, trace: Trace | None, at: Location | None) -> Callback | None:
        host = binding.host
        types = tuple(map(tensor_of, binding.arguments)), tuple(map(tensor_of, binding.results))
        site = host.kind, host.name, at, trace, types
        callback = self._by_site.get(site) or self._new(host, at, trace)
        if callback:
            self._by_site[site] = callback
            callback.arguments, callback.results = types
            callback.bindings += 1
        return callback

    def _new(self, host: Host, at: Location | None, trace: Trace | None) -> Callback | None:
        shelf = self._ledger.log.callbacks
        if not self._ledger.has_room(shelf, "callback bindings and calls"):
            return None
        shelf.append(callback := Callback(next(self._ids), host.name, host.kind, at, trace))
        return callback

    def _defined_at(self, host: Host) -> Location | None:
        code = code_of(host.function)
        return self._ledger.sites.at(code, 0).location if code else None

    def _look_up(self, host: Host, callback: Callback) -> CacheEntry:
        function = host.function
        identity = tuple(
            map(
                self._keys.serial,
                (getattr(function, x, function) for x in ("__self__", "__func__")),
            )
        )
        entry = self._entries.get((host.kind, identity, callback.arguments, callback.results))
        if entry:
            entry.hits += 1
            return entry
        types = {f"args[{index}]": tensor for index, tensor in enumerate(callback.arguments)}
        types |= {f"result[{index}]": tensor for index, tensor in enumerate(callback.results)}
        entry = self._ledger.add_entry(
            "callback", host.name, Key(types), callback.trace, _is_users(host)
        )
        if len(self._entries) < self._ledger.limits.traces:
            self._entries[host.kind, identity, callback.arguments, callback.results] = entry
        family = host.kind, host.name, code_of(function)
        self._keys.file(Lookup(entry.key, family, identity), entry)
        return entry

    def clear(self) -> None:
        self._by_token.clear()


def _is_users(host: Host) -> bool:
    """Libraries bind callbacks of their own, as Equinox does for each of its runtime checks."""
    binder = next((x for x in outward(sys._getframe()) if not is_jax(x)), None)
    is_bound_by_user = binder is not None and owner_of(binder.f_code.co_filename) is Owner.USER
    return is_bound_by_user or owner_of_function(host.function) is Owner.USER


def _function_key(host: Host) -> Hashable:
    return host.kind, host.name, code_of(host.function)
