"""Records the entries and hits of jit's trace cache and compile cache, and of Catalyst's."""

import sys
from collections.abc import Hashable
from dataclasses import dataclass, field, replace
from typing import Any

from ..graph.tensors import as_compiled, tensor_of
from ..hooks import fastpath, jit_caches, origins
from ..hooks.events import Listener, handles
from ..hooks.executables import QjitUse, qjit_used
from ..hooks.jit_caches import Compilation, compiled, looked_up, looked_up_jnp
from ..hooks.origins import Origin
from ..jaxpr import jaxprs
from ..jaxpr.bodies import bodies_of
from ..model import CacheEntry, Key, Trace
from ..model.causes import MissCause, MissKind
from ..pysource.frames import Owner, owner_of
from .callbacks import Callbacks
from .hits import UNKNOWN, Hit, HitsBySignature, ResolvedCall, resolved
from .identity import IdentityMap
from .keys import Keys
from .library_compiles import LibraryCompiles
from .log_writer import LogWriter
from .misses import Lookup, Miss, explain
from .persistent_cache import add_lookup
from .traces import Traces, TraceState


@dataclass
class _JaxprEntries:
    """What is known of one jaxpr that jit has looked up or compiled."""

    owner: TraceState | None
    entry: CacheEntry | None = None
    executables: dict[Hashable, CacheEntry] = field(default_factory=dict)


class Caches:
    def __init__(
        self,
        writer: LogWriter,
        keys: Keys,
        traces: Traces,
        callbacks: Callbacks,
        listener: Listener,
    ) -> None:
        self._on_resolved = listener.emitter(resolved)
        self._shortcuts, listener.on_fast_path = listener.shortcuts, self.on_fast_path
        self._writer, self._keys, self._traces, self._callbacks = writer, keys, traces, callbacks
        self._jaxprs = IdentityMap[_JaxprEntries]()
        self._executables = IdentityMap[CacheEntry]()
        self._by_signature = IdentityMap[HitsBySignature]()
        self._jits = IdentityMap[set[int]]()
        """For a Python function, the `id` of each of its keys in `_by_signature`."""
        self._sole_entries = IdentityMap[Hit]()
        """For a jitted function with one executable, whose hits need no signature."""
        self._last_compiled: dict[Hashable, Lookup] = {}
        self._library_compiles = LibraryCompiles()

    @handles(looked_up)
    def on_looked_up(
        self, function: Any, jit_info: Any, args: Any, kwargs: Any, jaxpr: Any
    ) -> None:
        traced = self._traces.take_just_staged(function)
        known = self._jaxprs.get(jaxprs.open_jaxpr(jaxpr))
        if known and known.entry:
            known.entry.hits += 1
            if known.owner and known.owner.is_users:
                self._traces.by_origin[jaxprs.origin_of(jaxpr)] = known.owner
            return
        for number in [*(self._jits.get(function) or ())]:  # Its cache may have been cleared.
            self._by_signature.values.pop(number, None)
            self._shortcuts.clear()
        if traced:
            self._traces.name_results(traced, jaxpr)
        call = origins.jit_invocation(function, jit_info, args, kwargs)
        entry = self._add_trace_entry(origins.of_jit(call, sys._getframe()), jaxpr, traced)
        entry.hits += entry.warm

    @handles(looked_up_jnp)
    def on_looked_up_jnp(self, function: Any, jaxpr: Any) -> None:
        known = self._jaxprs.get(jaxprs.open_jaxpr(jaxpr))
        if known and known.entry:
            known.entry.hits += 1
            return
        traced = self._traces.take_just_staged(function)
        origin = Origin("jit", function.__name__, is_users=False, function=function)
        entry = self._add_trace_entry(origin, jaxpr, traced)
        entry.hits += entry.warm

    def _add_trace_entry(self, origin: Origin, jaxpr: Any, traced: TraceState | None) -> CacheEntry:
        is_warm = traced is None
        traced = traced or self._traces.add_warm(origin, jaxpr)
        trace, lookup = traced.trace, traced.lookup
        key = lookup.key if lookup else _plain_key(jaxpr)
        at = trace.location if trace and is_warm else None
        name = trace.name if trace else origin.name
        entry = self._writer.add_entry("trace", name, key, trace, traced.is_users, at)
        entry.warm = is_warm
        if trace:
            entry.start, entry.seconds = trace.start, trace.seconds
        if lookup:
            self._keys.file(lookup, entry, origin)
        if is_warm and owner_of(jaxprs.function_of(jaxpr)[1] or __file__) is not Owner.JAX:
            self._callbacks.find_in(jaxpr, trace if traced.is_users else self._traces.current())
        self._jaxprs[jaxprs.open_jaxpr(jaxpr)] = _JaxprEntries(traced, entry)
        return entry

    @handles(compiled)
    def on_compiled(self, request: Compilation) -> None:
        self._sole_entries.clear()
        self._shortcuts.clear()
        fastpath.chain()
        entry = self._compile_entry(request)
        entry.hits += not request.is_miss
        self._executables[request.executable] = entry

    def on_fast_path(self, jitted: Any, args: Any, kwargs: Any, result: Any) -> None:
        hit = self._sole_entries.values.get(id(jitted)) or self._hit(jitted, args, kwargs, result)
        for entry in hit.entries:
            entry.hits += 1
        if hit.log:
            hit.log(args, kwargs, result)
        for watcher in hit.watchers:
            watcher(args, kwargs, result)
        if hit.shortcut and id(jitted) in self._sole_entries.values:
            self._shortcuts.add(jitted, hit.shortcut, hit.sites)
        elif hit.shortcut and (hits := self._by_signature.get(jitted)):
            self._shortcuts.add(jitted, hits.shortcut, {})

    def _hit(self, jitted: Any, args: Any, kwargs: Any, result: Any) -> Hit:
        if not fastpath.is_decorated(jitted):
            request = fastpath.undecorated_request(args)
            if request is None:
                self._on_resolved(ResolvedCall(jitted, args, kwargs, result, None, Hit()))
                return Hit()
            is_jaxpr = isinstance(request, Compilation)
            entry = self._compile_entry(request) if is_jaxpr else self._executables.get(request)
            return Hit((entry,) if entry else ())
        hits = self._by_signature.values.get(id(jitted))
        if hits is None or len(hits.known) > self._writer.limits.traces:
            hits = self._by_signature[jitted] = HitsBySignature(jitted)
            self._shortcuts.clear()
            self._jits.setdefault(fastpath.parts_of(jitted)[0], set).add(id(jitted))
        signature, context = hits.signature(args, kwargs), fastpath.context()
        seen_in, hit = hits.known.get(signature, UNKNOWN)
        if seen_in != context:
            params, hit = self._resolve(jitted, args, kwargs)
            self._on_resolved(ResolvedCall(jitted, args, kwargs, result, params, hit))
            hits.known[signature] = context, hit
        if fastpath.has_one_entry(jitted):
            self._sole_entries[jitted] = hit
        return hit

    def _resolve(self, jitted: Any, args: Any, kwargs: Any) -> tuple[dict[str, Any] | None, Hit]:
        call = origins.jit_invocation(*fastpath.parts_of(jitted), args, kwargs)
        origin = origins.of_jit(call, sys._getframe())
        found = jit_caches.cached_lookup(jitted, args, kwargs)
        if found is None:  # The executable has outlived its jaxpr.
            entry = self._writer.add_entry("compile", origin.name, Key(), None, origin.is_users)
            entry.warm = True
            return None, Hit((entry,))
        params, flat = found
        known = self._jaxprs.get(jaxprs.open_jaxpr(params["jaxpr"]))
        entry = (known and known.entry) or self._add_trace_entry(origin, params["jaxpr"], None)
        compiled = self._compile_entry(jit_caches.compilation_of(flat, params))
        return params, Hit((entry, compiled))

    def trace_of(self, jaxpr: Any) -> Trace | None:
        """The user's trace that made a jaxpr which jit has looked up."""
        known = self._jaxprs.get(jaxprs.open_jaxpr(jaxpr))
        return known.owner.trace if known and known.owner and known.owner.is_users else None

    def _compile_entry(self, request: Compilation) -> CacheEntry:
        """The entry that serves `request`: a new one after a real compile, else the one it hit."""
        known = self._jaxprs.get(request.jaxpr)
        if known is None:
            known = self._jaxprs[request.jaxpr] = _JaxprEntries(None)
        committed = tuple(
            sharding if is_committed else None for sharding, is_committed in request.placements
        )
        placement = committed, *request.options.values()
        if not request.is_miss and known.executables:
            return known.executables.get(placement) or [*known.executables.values()][-1]
        entry = known.executables[placement] = self._add_compile_entry(request, known, committed)
        return entry

    def _add_compile_entry(
        self, request: Compilation, known: _JaxprEntries, shardings: Any
    ) -> CacheEntry:
        is_own = known.owner is not None and known.owner.is_users
        owner = known.owner if is_own else self._derived_from(request.jaxpr) or known.owner
        key = known.entry.key if is_own and known.entry else _plain_key(request.jaxpr)
        paths = owner.input_names if is_own and owner and owner.input_names else list(key.arguments)
        by_path = dict(zip(reversed(paths), reversed(shardings), strict=False))
        arguments = {
            path: as_compiled(tensor, by_path.get(path)) for path, tensor in key.arguments.items()
        }
        key = replace(key, arguments=arguments, config=key.config | request.options)

        trace, is_users = owner.trace if owner else None, bool(owner and owner.is_users)
        name = trace.name if trace and is_users else request.name
        entry = self._writer.add_entry("compile", name, key, trace, is_users)
        entry.warm = not request.is_miss
        if request.is_miss:
            entry.start, entry.seconds = entry.start - request.seconds, request.seconds
        if owner and is_users:
            self._explain_compile(entry, owner, known)
        else:
            self._callbacks.cache.compiled(request.name, entry.seconds)
            if request.is_miss:
                self._library_compiles.explain(entry, request.jaxpr)
        if request.was_on_disk is not None:
            add_lookup(self._writer, entry, request, is_users)
        return entry

    def _derived_from(self, jaxpr: Any) -> TraceState | None:
        """The user's trace behind a jaxpr of JAX's making: a gradient, or a loop outside jit."""
        eqns = jaxprs.open_jaxpr(jaxpr).eqns
        bodies = [body for _, body in bodies_of(eqns[0])] if len(eqns) == 1 else []
        found = (
            self._traces.by_origin.get(jaxprs.origin_of(x)) for x in (jaxpr, *reversed(bodies))
        )
        return next(filter(None, found), None)

    def _explain_compile(self, entry: CacheEntry, owner: TraceState, known: _JaxprEntries) -> None:
        traced = owner.lookup
        if traced is None:
            return
        last = self._last_compiled.get(traced.family)
        self._last_compiled[traced.family] = replace(traced, entry=entry)
        if entry.warm:
            return
        found = None
        if known.executables:  # The same jaxpr, so only devices or options can differ.
            earlier = [Lookup(x.key, None, None, entry=x) for x in [*known.executables.values()]]
            found = explain(Lookup(entry.key, None, None), earlier)
        elif last and last.key is traced.key:
            found = Miss([MissCause(MissKind.TRANSFORMED)], last)
        elif traced.entry:  # A jit, whose trace cache has the reason already.
            entry.miss_reason, entry.miss_causes = (
                traced.entry.miss_reason,
                traced.entry.miss_causes,
            )
            entry.previous = last.entry if last else None
        elif last:
            found = explain(traced, [last])
        if found:
            found.write_to(entry)

    def clear(self) -> None:
        self._shortcuts.close()
        for mapping in vars(self).values():
            if isinstance(mapping, IdentityMap):
                mapping.clear()


def _plain_key(jaxpr: Any) -> Key:
    equations = jaxprs.equations_of(jaxpr)
    inputs = enumerate(equations.invars)
    return Key(
        {equations.names.get(x) or f"args[{index}]": tensor_of(x.aval) for index, x in inputs}
    )


class Qjits:
    def __init__(self, writer: LogWriter, keys: Keys, traces: Traces, callbacks: Callbacks) -> None:
        self._writer, self._keys, self._traces, self._callbacks = writer, keys, traces, callbacks
        self._entries = IdentityMap[CacheEntry]()

    @handles(qjit_used)
    def on_qjit_used(self, use: QjitUse) -> None:
        if entry := self._entries.get(use.program):
            entry.hits += 1
            return
        traced = self._traces.take_just_staged(use.origin.function)
        is_warm = use.compile_seconds is None
        if is_warm and use.jaxpr is not None:
            traced = self._traces.add_warm(use.origin, use.jaxpr)
            self._callbacks.find_in(use.jaxpr, traced.trace)
        trace, lookup = (traced.trace, traced.lookup) if traced else (None, None)
        key = lookup.key if lookup else Key()
        entry = self._writer.add_entry("compile", use.origin.name, key, trace, is_users=True)
        entry.warm, entry.hits = is_warm, int(is_warm)
        if use.compile_seconds is not None:
            entry.seconds = use.compile_seconds - (trace.seconds if trace else 0.0)
            entry.start -= entry.seconds
        if lookup:
            self._keys.file(lookup, entry)
        self._entries[use.program] = entry

    def clear(self) -> None:
        self._entries.clear()
