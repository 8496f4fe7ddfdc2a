"""Decides how long a trace's equations are kept before they become a plain graph."""

from collections import Counter
from collections.abc import Hashable, Sequence
from functools import partial
from types import CodeType
from typing import Any

import jax

from ..capture.footprints import callback_bytes
from ..graph.build import build_graph
from ..jaxpr import jaxprs
from ..jaxpr.digests import note_constants
from ..jaxpr.jaxprs import Equations
from ..model import Trace
from ..pysource.frames import counted_as_users, user_packages
from .log_writer import LogWriter


class Graphs:
    """Builds graphs lazily, unless their jaxprs would hold too much memory meanwhile."""

    def __init__(self, writer: LogWriter) -> None:
        self._writer = writer
        self._equations = 0
        self._constant_bytes = 0
        self._eager_runs: Counter[Hashable] = Counter()

    @property
    def room(self) -> int:
        return max(self._writer.limits.equations - self._equations, 0)

    def admits_eager(self, trace: Trace) -> bool:
        run = trace.kind, trace.name, trace.location, *trace.arguments.values()
        self._eager_runs[run] += 1
        kept = self._writer.limits.eager_graphs
        if self._eager_runs[run] > kept:
            trace.note = f"It ran outside jit again. Only the first {kept} such runs keep a graph."
        return not trace.note

    def attach(
        self,
        trace: Trace,
        equations: Equations,
        consts: Sequence[Any] = (),
        outer: Sequence[CodeType] = (),
        missed: int = 0,
    ) -> None:
        """Give `trace` its graph, in place of any it had. `missed` equations are already lost."""
        self._equations -= trace.size
        excess = max(len(equations.eqns) - self.room, 0)
        if excess:
            equations.eqns, equations.outvars = equations.eqns[: self.room], None
        trace.size = len(equations.eqns)
        self._equations += trace.size
        if missed := missed + excess:
            self._writer.log.dropped["equations"] += missed
        if missed and not equations.eqns:
            trace._graph, trace.note = None, "The recording had reached its limit on equations."
            return
        if consts:
            note_constants(equations.constvars, consts)
            # A tracer must not be held, and has no contents anyway.
            equations.consts = [None if isinstance(x, jax.core.Tracer) else x for x in consts]
        trace._graph = partial(_build, trace, equations, outer, missed, user_packages())
        held = sum(map(_bytes_held, consts))
        if self._writer.log.callbacks:
            held += callback_bytes(equations.eqns)
        self._constant_bytes += held
        is_over = self._constant_bytes > self._writer.limits.constant_bytes
        # A jaxpr's derivative rules can refer to tracers, which the leak checker would report.
        if is_over or jaxprs.is_checking_leaks():
            trace._graph = trace._graph()


def _build(
    trace: Trace,
    equations: Equations,
    outer: Sequence[CodeType],
    missed: int,
    packages: Sequence[str],
) -> Any:
    is_partial = trace.error is not None
    with counted_as_users(packages):
        graph = build_graph(
            trace.name, equations, arguments=trace.arguments, outer=outer, partial=is_partial
        )
    graph.dropped += missed
    return graph


def _bytes_held(const: Any) -> int:
    return 0 if isinstance(const, jax.core.Tracer) else int(getattr(const, "nbytes", 0))
