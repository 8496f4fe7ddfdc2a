"""Records callback bindings and accelerated subcalls, their calls, and the callback cache."""

import itertools
import sys
import threading
from collections.abc import Hashable, Sequence
from typing import Any

from ..graph.tensors import tensor_of
from ..hooks import active_traces, callbacks
from ..hooks.callbacks import (
    Binding,
    SubcallRun,
    callback_bound,
    callback_ran,
    subcall_inlined,
    subcall_ran,
)
from ..hooks.events import handles
from ..jaxpr import host_callbacks
from ..jaxpr.host_callbacks import CallbackInfo
from ..model import CacheEntry, Callback, Key, Location, Trace
from ..pysource.frames import Owner, frames_of, is_jax, outward, owner_of
from ..pysource.functions import code_of, owner_of_function
from ..pysource.peeking import peek
from ..runtime.devices import label_of
from .identity import IdentityMap
from .keys import Keys
from .log_writer import LogWriter
from .misses import Lookup
from .samples import SAMPLED_CALLS, Samples, misfit_of, paths_for
from .traces import Traces

_COMPILED_BY_JAX = ("pure_callback", "io_callback")
_SHARED_BY_CATALYST = (
    "Catalyst shares it among calls of different pytree structure, and runs all with the last "
    "one's. Wrap the function once for each structure"
)


class CallbackCache:
    def __init__(self, writer: LogWriter, keys: Keys) -> None:
        self._writer, self._keys = writer, keys
        self._entries: dict[Hashable, CacheEntry] = {}
        self._latest = threading.local()

    def look_up(self, binding: Binding, trace: Trace | None, is_users: bool) -> None:
        info, function = binding.info, binding.info.function
        if info.kind.startswith("debug."):
            return
        parts = (peek(function, x, function) for x in ("__self__", "__func__"))
        identity = tuple(map(self._keys.serial, parts))
        types = tuple(map(tensor_of, binding.arguments)), tuple(map(tensor_of, binding.results))
        signature: Hashable = info.kind, info.device, identity, info.layout.structure, types
        is_catalyst = info.kind.startswith("catalyst.")
        if is_catalyst:  # Its callable is the entry in its own cache.
            signature = self._keys.serial(info.token)
        if entry := self._entries.get(signature):
            entry.hits += 1
            if is_catalyst and entry.key.structure != _key_of(binding).structure:
                entry.note = _SHARED_BY_CATALYST
        else:
            entry = self._writer.add_entry("callback", info.name, _key_of(binding), trace, is_users)
            if len(self._entries) < self._writer.limits.traces:
                self._entries[signature] = entry
            family = info.kind, info.name, code_of(function)
            self._keys.file(Lookup(entry.key, family, identity), entry)
        self._latest.entry = entry

    def compiled(self, name: str, seconds: float) -> None:
        """Add compile time to the latest entry. Outside jit, JAX compiles a program for each."""
        if name in _COMPILED_BY_JAX and (entry := getattr(self._latest, "entry", None)):
            entry.seconds += seconds

    def clear(self) -> None:
        self._entries.clear()


def _key_of(binding: Binding) -> Key:
    info, layout = binding.info, binding.info.layout
    paths = paths_for(len(binding.arguments), layout.paths, "args")
    paths += paths_for(len(binding.results), layout.result_paths, "result")
    types = dict(zip(paths, map(tensor_of, (*binding.arguments, *binding.results)), strict=True))
    # JAX hands over the arguments of its own callbacks already flat, and so without paths.
    containers = layout.containers if layout.result_paths else {"arguments": str(layout.structure)}
    return Key(
        types, layout.static, containers, {"device": label_of(info.device)} if info.device else {}
    )


class Callbacks:
    def __init__(self, writer: LogWriter, keys: Keys, traces: Traces) -> None:
        self._writer, self._traces = writer, traces
        self.cache = CallbackCache(writer, keys)
        self._samples = Samples(writer)
        self._ids = itertools.count()
        self._by_site: dict[Hashable, Callback] = {}
        self._by_token = IdentityMap[Callback]()
        self._eager: dict[Hashable, Callback] = {}
        """The latest binding of each function outside jit, where JAX reuses an earlier token."""
        self._charged = IdentityMap[float]()
        """How much of each subcall's compile time has been added to a callback already."""

    @handles(callback_bound)
    def on_callback_bound(self, binding: Binding) -> None:
        info, is_users = binding.info, _is_users(binding.info)
        callback = self._add(binding, self._traces.current(), self._writer.sites.here(), is_users)
        if callback is None:
            return
        if active_traces.is_staging() or info.kind not in host_callbacks.JAX_CALLBACKS.values():
            self._by_token[info.token] = callback
        else:
            self._eager[_function_key(info)] = callback
        self.cache.look_up(binding, callback.trace, is_users)

    def find_in(self, jaxpr: Any, trace: Trace | None) -> None:
        """Add the bindings that a jaxpr got before the recording began."""
        for binding in callbacks.bindings_in(jaxpr):
            info = binding.info
            early = self._by_token.get(info.token)
            if early and early.bindings:
                continue
            frames = (
                x for eqn in reversed(binding.eqns) for x in frames_of(eqn.source_info.traceback)
            )
            at = self._writer.sites.locate(frames)
            if early:  # The fast path reports a call only after its callbacks ran.
                self._writer.log.callbacks.remove(early)
            is_users = owner_of_function(info.function) is Owner.USER
            if callback := self._add(binding, trace, at, is_users):
                self._by_token[info.token] = callback
                callback.inlined |= getattr(info.token, "is_inlined", False)
                if early:
                    _take_over(callback, early)

    @handles(callback_ran)
    def on_callback_ran(
        self,
        primitive: str,
        params: dict[str, Any],
        seconds: float,
        args: Sequence[Any],
        outcome: Any,
    ) -> None:
        callback = self._by_token.values.get(id(host_callbacks.token_of(primitive, params)))
        if callback := callback or self._unbound(primitive, params):
            callback.calls += 1
            callback.seconds += seconds
            has_raised, misfit = isinstance(outcome, BaseException), None
            if not has_raised and "result_avals" in params:
                misfit = misfit_of(outcome, params["result_avals"], callback.result_paths)
            if callback.calls in SAMPLED_CALLS or has_raised or misfit:
                self._samples.take(callback, seconds, args, outcome, misfit)

    @handles(subcall_inlined)
    def on_subcall_inlined(self, site: Any) -> None:
        if callback := self._by_token.get(site):
            callback.inlined = True

    @handles(subcall_ran)
    def on_subcall_ran(self, site: Any, run: SubcallRun) -> None:
        subcall, role = run.subcall, run.subcall.role
        params = {"site": site, "subcall": subcall}
        callback = self._by_token.get(site) or self._unbound("accelerate", params)
        if callback is None:
            return
        if (charged := self._charged.get(subcall) or 0.0) < subcall.compile_seconds:
            callback.compile_seconds += subcall.compile_seconds - charged
            self._charged[subcall] = subcall.compile_seconds
        callback.calls += 1
        callback.seconds += run.seconds
        callback.bytes_in += run.bytes_in
        callback.bytes_out += run.bytes_out
        if role:
            callback.passes[role] = callback.passes.get(role, 0) + 1
        if callback.calls in SAMPLED_CALLS or run.error or callback.passes.get(role) == 1:
            facts = {"role": role, "bytes_in": run.bytes_in, "bytes_out": run.bytes_out}
            outcome = run.error or run.results
            self._samples.take(callback, run.seconds, run.arguments, outcome, **facts)

    def _unbound(self, primitive: str, params: dict[str, Any]) -> Callback | None:
        """The record for a call whose token no binding has claimed."""
        info = host_callbacks.callback_of(primitive, params)
        assert info
        callback = self._eager.get(_function_key(info))
        if callback is None and (callback := self._new(info, self._defined_at(info), None)):
            self._by_token[info.token] = callback
        return callback

    def _add(
        self, binding: Binding, trace: Trace | None, at: Location | None, is_users: bool
    ) -> Callback | None:
        info = binding.info
        types = tuple(map(tensor_of, binding.arguments)), tuple(map(tensor_of, binding.results))
        # One line can lead to hundreds of a library's checks, of all types. They fold into one.
        is_folded = not is_users and owner_of_function(info.function) is Owner.LIBRARY
        site = info.kind, info.name, info.device, at, trace, is_folded or (types, info.layout.paths)
        callback = self._by_site.get(site) or self._new(info, at, trace)
        if callback:
            self._by_site[site] = callback
            callback.arguments, callback.results = types
            callback.argument_paths = paths_for(len(types[0]), info.layout.paths, "args")
            callback.result_paths = paths_for(len(types[1]), info.layout.result_paths, "result")
            callback.bindings += 1
        return callback

    def _new(self, info: CallbackInfo, at: Location | None, trace: Trace | None) -> Callback | None:
        items = self._writer.log.callbacks
        if not self._writer.has_room(items, "callback bindings and calls"):
            return None
        callback = Callback(next(self._ids), info.name, info.kind, at, trace)
        callback.rules, callback.device = info.rules, info.device and label_of(info.device)
        callback.argument_paths, callback.result_paths = info.layout.paths, info.layout.result_paths
        items.append(callback)
        return callback

    def _defined_at(self, info: CallbackInfo) -> Location | None:
        code = code_of(info.function)
        return self._writer.sites.at(code, 0).location if code else None

    def clear(self) -> None:
        for part in (self._by_token, self._charged, self.cache):
            part.clear()


def _take_over(callback: Callback, early: Callback) -> None:
    for total in ("calls", "seconds", "errors", "compile_seconds", "bytes_in", "bytes_out"):
        setattr(callback, total, getattr(callback, total) + getattr(early, total))
    callback.samples += early.samples
    for role, count in early.passes.items():
        callback.passes[role] = callback.passes.get(role, 0) + count


def _is_users(info: CallbackInfo) -> bool:
    """Whether the user wrote or bound it. Libraries bind their own, such as runtime checks."""
    binder = next((x for x in outward(sys._getframe()) if not is_jax(x)), None)
    is_bound_by_user = binder is not None and owner_of(binder.f_code.co_filename) is Owner.USER
    return is_bound_by_user or owner_of_function(info.function) is Owner.USER


def _function_key(info: CallbackInfo) -> Hashable:
    return info.kind, info.name, code_of(info.function)
