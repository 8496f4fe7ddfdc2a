"""Records callback bindings and accelerated subcalls, and their calls."""

import itertools
import sys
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
from ..model import Callback, Location, Trace
from ..pysource.frames import Owner, frames_of, is_jax, outward, owner_of
from ..pysource.functions import code_of, owner_of_function
from ..runtime.devices import label_of
from .callables import Callables
from .identity import IdentityMap
from .keys import Keys
from .ledger import Ledger
from .samples import SAMPLED_CALLS, Samples, misfit_of, paths_for
from .traces import Traces


class Callbacks:
    def __init__(self, ledger: Ledger, keys: Keys, traces: Traces) -> None:
        self._ledger, self._traces = ledger, traces
        self.callables = Callables(ledger, keys)
        self._samples = Samples(ledger)
        self._ids = itertools.count()
        self._by_site: dict[Hashable, Callback] = {}
        self._by_token = IdentityMap[Callback]()
        self._eager: dict[Hashable, Callback] = {}
        """The latest binding of each function outside jit, where JAX reuses an earlier token."""
        self._charged = IdentityMap[float]()
        """How much of each subcall's compile time is already on some callback's account."""

    @handles(callback_bound)
    def on_callback_bound(self, binding: Binding) -> None:
        host, is_users = binding.host, _is_users(binding.host)
        callback = self._add(binding, self._traces.current(), self._ledger.sites.here(), is_users)
        if callback is None:
            return
        if active_traces.is_staging() or host.kind not in host_callbacks.JAX_CALLBACKS.values():
            self._by_token[host.token] = callback
        else:
            self._eager[_function_key(host)] = callback
        self.callables.look_up(binding, callback.trace, is_users)

    def find_in(self, jaxpr: Any, trace: Trace | None) -> None:
        """Add the bindings that a jaxpr got before the recording began."""
        for binding in callbacks.bindings_in(jaxpr):
            host = binding.host
            early = self._by_token.get(host.token)
            if early and early.bindings:
                continue
            frames = (
                x for eqn in reversed(binding.eqns) for x in frames_of(eqn.source_info.traceback)
            )
            at = self._ledger.sites.locate(frames)
            if early:  # The fast path reports a call only after its callbacks ran.
                self._ledger.log.callbacks.remove(early)
            is_users = owner_of_function(host.function) is Owner.USER
            if callback := self._add(binding, trace, at, is_users):
                self._by_token[host.token] = callback
                callback.inlined |= getattr(host.token, "is_inlined", False)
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
        host = host_callbacks.callback_of(primitive, params)
        assert host
        callback = self._eager.get(_function_key(host))
        if callback is None and (callback := self._new(host, self._defined_at(host), None)):
            self._by_token[host.token] = callback
        return callback

    def _add(
        self, binding: Binding, trace: Trace | None, at: Location | None, is_users: bool
    ) -> Callback | None:
        host = binding.host
        types = tuple(map(tensor_of, binding.arguments)), tuple(map(tensor_of, binding.results))
        # One line can lead to hundreds of a library's checks, of all types. They fold into one.
        is_folded = not is_users and owner_of_function(host.function) is Owner.LIBRARY
        site = host.kind, host.name, host.device, at, trace, is_folded or (types, host.layout.paths)
        callback = self._by_site.get(site) or self._new(host, at, trace)
        if callback:
            self._by_site[site] = callback
            callback.arguments, callback.results = types
            callback.argument_paths = paths_for(len(types[0]), host.layout.paths, "args")
            callback.result_paths = paths_for(len(types[1]), host.layout.result_paths, "result")
            callback.bindings += 1
        return callback

    def _new(self, host: CallbackInfo, at: Location | None, trace: Trace | None) -> Callback | None:
        shelf = self._ledger.log.callbacks
        if not self._ledger.has_room(shelf, "callback bindings and calls"):
            return None
        callback = Callback(next(self._ids), host.name, host.kind, at, trace)
        callback.rules, callback.device = host.rules, host.device and label_of(host.device)
        callback.argument_paths, callback.result_paths = host.layout.paths, host.layout.result_paths
        shelf.append(callback)
        return callback

    def _defined_at(self, host: CallbackInfo) -> Location | None:
        code = code_of(host.function)
        return self._ledger.sites.at(code, 0).location if code else None

    def clear(self) -> None:
        for part in (self._by_token, self._charged, self.callables):
            part.clear()


def _take_over(callback: Callback, early: Callback) -> None:
    for total in ("calls", "seconds", "errors", "compile_seconds", "bytes_in", "bytes_out"):
        setattr(callback, total, getattr(callback, total) + getattr(early, total))
    callback.samples += early.samples
    for role, count in early.passes.items():
        callback.passes[role] = callback.passes.get(role, 0) + count


def _is_users(host: CallbackInfo) -> bool:
    """Libraries bind callbacks of their own, as Equinox does for each of its runtime checks."""
    binder = next((x for x in outward(sys._getframe()) if not is_jax(x)), None)
    is_bound_by_user = binder is not None and owner_of(binder.f_code.co_filename) is Owner.USER
    return is_bound_by_user or owner_of_function(host.function) is Owner.USER


def _function_key(host: CallbackInfo) -> Hashable:
    return host.kind, host.name, code_of(host.function)
