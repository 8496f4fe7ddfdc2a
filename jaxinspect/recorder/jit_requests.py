"""Remembers the options that each jitted function ran with, so that it can be compiled again."""

import weakref
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from typing import Any

from .._jax import shims
from ..hooks import calls
from ..hooks.events import handles
from ..hooks.jit_caches import Compilation, compiled
from ..jaxpr.jit_options import JitOptions, options_of_jit, placement_of
from ..model import Trace
from .caches import Caches
from .entries import RunEntry
from .functions import RecordedFunctions
from .hits import ResolvedCall, resolved

_MOST_REQUESTS = 64
"""For one trace. Past it, the latest replaces the one before."""


@dataclass(frozen=True, eq=False)
class JitRequest:
    """One executable of a user's jitted function."""

    trace: Trace
    jaxpr: Callable[[], Any]
    """Gives None once nothing keeps the jaxpr alive."""
    options: JitOptions
    step: int
    """The first call of the function that could have used it."""


class JitRequests:
    """It hears of each executable once, so it adds nothing to the cost of a call."""

    def __init__(self, caches: Caches, functions: RecordedFunctions) -> None:
        self._caches, self._functions = caches, functions
        self.by_trace: dict[Trace, list[JitRequest]] = {}
        self._latest: dict[Trace, int] = {}
        """The `id` of each trace's latest executable."""

    @handles(compiled)
    def on_compiled(self, request: Compilation) -> None:
        # A function that never takes the fast path comes here on each call.
        trace = self._caches.trace_of(request.jaxpr)
        if trace and (request.is_miss or self._latest.get(trace) != id(request.executable)):
            self._latest[trace] = id(request.executable)
            self._add(request.params, request.committed_shardings)

    @handles(resolved)
    def on_resolved(self, callee: ResolvedCall) -> None:
        if callee.params and self._caches.trace_of(callee.params["jaxpr"]):
            leaves_of = calls.flattener(callee.jitted, callee.args, callee.kwargs)
            leaves = leaves_of(callee.args, callee.kwargs) if leaves_of else callee.args
            self._add(callee.params, [*map(placement_of, leaves)])

    def _add(self, params: dict[str, Any], placements: Sequence[Any]) -> None:
        jaxpr = params["jaxpr"]
        if (trace := self._caches.trace_of(jaxpr)) is None:
            return
        options, known = options_of_jit(params, placements), self.by_trace.setdefault(trace, [])
        if not known or known[-1].options != options:
            step = self._functions.calls_so_far(trace, jaxpr)
            known[_MOST_REQUESTS - 1 :] = [JitRequest(trace, weakref.ref(jaxpr), options, step)]

    def options_of(self, trace: Trace, entry: RunEntry | None) -> JitOptions | None:
        """Those of one call or, with no call, the latest. None if it is not jitted."""
        known = self.by_trace.get(trace, [])
        if entry is None or not entry.is_call:
            return known[-1].options if known else None
        [call] = entry.operations
        kernel = entry.function and entry.function.kernel
        earlier = [x for x in known if x.step <= entry.number] or known
        placements = dict(earlier[-1].options.in_shardings) if earlier else {}
        if kernel and (executable := kernel.compiled):
            placements = dict(enumerate(shims.input_shardings_of(executable)))
        else:
            held = (x() if type(x) is weakref.ref else x for x in call.args)
            placements |= {n: placement_of(x) for n, x in enumerate(held) if hasattr(x, "sharding")}
        options = options_of_jit(call.params, [*map(placements.get, range(len(call.args)))])
        return replace(options, x64=entry.context.x64)
