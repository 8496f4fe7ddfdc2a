"""Which differentiated inputs reach each value, and whether their derivative comes along.

Sets of inputs are bit masks. Where it is unsure, the derivative counts as coming along.
"""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from functools import cache
from itertools import count
from types import SimpleNamespace
from typing import Any, NamedTuple

import jax.numpy as jnp

from ...hooks import tags
from ...jaxpr import jaxprs
from ...jaxpr.jaxprs import Jaxpr, Literal
from ...jaxpr.rewriting import CALLS, scan_counts

_FLAT = {"round", "floor", "ceil", "sign", "bitcast_convert_type"}
_CALLS = {*CALLS, "remat2", "checkpoint", "shard_map"}


@dataclass(frozen=True, eq=False)
class Blocker:
    """An operation that takes a value with a derivative, and gives one without."""

    op: str
    dtype: Any
    tracebacks: tuple[Any, ...]
    """Its own, then that of each equation around it."""
    order: int


class Flow(NamedTuple):
    live: int = 0
    stopped: int = 0
    """By `stop_gradient`."""
    blocked: Mapping[Blocker, int] = {}

    @property
    def reached(self) -> int:
        mask = self.live | self.stopped
        for blocked in self.blocked.values():
            mask |= blocked
        return mask


NONE = Flow()


def merged(flows: Sequence[Flow]) -> Flow:
    if len(flows) == 1:
        return flows[0]
    live = stopped = sources = 0
    last, has_blockers = NONE, False
    for flow in flows:
        if flow is not NONE:
            live, stopped, sources, last = (
                live | flow.live,
                stopped | flow.stopped,
                sources + 1,
                flow,
            )
            has_blockers = has_blockers or bool(flow.blocked)
    if sources < 2:
        return last
    if not has_blockers:
        return Flow(live, stopped)
    blocked: dict[Blocker, int] = {}
    for flow in flows:
        for blocker, mask in flow.blocked.items():
            if mask & ~live:  # An input that is live again can only be blocked anew.
                blocked[blocker] = blocked.get(blocker, 0) | mask & ~live
    return Flow(live, stopped, blocked)


class Flows:
    """Carries flows through operations, and through the jaxprs inside them."""

    def __init__(self) -> None:
        self.read = 0
        """The inputs that any operation has read."""
        self.excused = 0
        """Those that were stopped on purpose, or went where they cannot be followed."""
        self.stops: dict[Blocker, int] = {}
        """Each `stop_gradient`, with the inputs whose derivative came that far."""
        self.has_inner_derivative = False
        self.own: dict[int, Flow] = {}
        """Each input's own flow, by its mask."""
        self._order = count()

    def through(
        self,
        op: str,
        params: Any,
        flows: Sequence[Flow],
        avals: Sequence[Any],
        sources: tuple[Any, ...],
    ) -> list[Flow]:
        """The flow of each result. `sources` are the operation's, then those of its callers."""
        if op in _CALLS and (body := params.get("jaxpr", params.get("call_jaxpr"))) is not None:
            return self._body(body, flows, sources)
        if op == "cond":
            branches = [self._body(x, flows[1:], sources) for x in params["branches"]]
            return [merged([flows[0], *results]) for results in zip(*branches, strict=True)]
        if op in ("scan", "while"):
            return self._loop(op, params, flows, len(avals), sources)
        flow = merged(flows)
        self.read |= flow.live
        if op == "stop_gradient":
            self.excused |= flow.live if self.own.get(flow.live) is flow else 0
            self.stops[self._blocker(op, None, sources)] = flow.live
            return [Flow(stopped=flow.reached)]
        if op in ("swap", "addupdate", "new_ref", "mutable_array", "array_ref"):
            self.excused |= flow.reached
        if not flow.live:
            return [flow] * len(avals)
        dtypes = [getattr(aval, "dtype", None) for aval in avals]
        return [
            self._blocked(flow, op, dtype, sources) if op in _FLAT or _is_discrete(dtype) else flow
            for dtype in dtypes
        ]

    def _blocked(self, flow: Flow, op: str, dtype: Any, sources: tuple[Any, ...]) -> Flow:
        return Flow(0, flow.stopped, {**flow.blocked, self._blocker(op, dtype, sources): flow.live})

    def _blocker(self, op: str, dtype: Any, sources: tuple[Any, ...]) -> Blocker:
        tracebacks = tuple(source.traceback for source in sources)
        return Blocker(op, dtype, tracebacks, next(self._order))

    def _body(self, jaxpr: Jaxpr, flows: Sequence[Flow], sources: tuple[Any, ...]) -> list[Flow]:
        jaxpr = jaxprs.open_jaxpr(jaxpr)
        known = dict(zip(reversed(jaxpr.invars), reversed(flows), strict=False))

        def read(atoms: Sequence[Any]) -> list[Flow]:
            return [NONE if type(x) is Literal else known.get(x, NONE) for x in atoms]

        for eqn in jaxpr.eqns:
            operands, source = read(eqn.invars), eqn.source_info
            if all(flow is NONE for flow in operands):
                continue
            if source.name_stack.stack and tags.marks_of(source.name_stack).is_differentiated:
                self.has_inner_derivative = True
            avals = [var.aval for var in eqn.outvars]
            results = self.through(
                eqn.primitive.name, eqn.params, operands, avals, (source, *sources)
            )
            known.update(zip(eqn.outvars, results, strict=True))
        return read(jaxpr.outvars)

    def _loop(
        self, op: str, params: Any, flows: Sequence[Flow], outputs: int, sources: tuple[Any, ...]
    ) -> list[Flow]:
        tested = params.get("cond_nconsts", 0)
        if op == "scan":
            body, (fixed, carried) = params["jaxpr"], scan_counts(SimpleNamespace(params=params))
        else:
            body, fixed, carried = params["body_jaxpr"], params["body_nconsts"], outputs
        inputs = list(flows[tested:])
        while True:
            carry = inputs[fixed : fixed + carried]
            results = self._body(body, inputs, sources)
            if op == "while":  # The number of steps bears on every result.
                test = self._body(params["cond_jaxpr"], [*flows[:tested], *carry], sources)
                results = [merged([x, *test]) for x in results]
            grown = [merged(pair) for pair in zip(carry, results, strict=False)]
            if [(x.live, x.reached) for x in grown] == [(x.live, x.reached) for x in carry]:
                return [*grown, *results[carried:]]
            inputs[fixed : fixed + carried] = grown


@cache
def _is_discrete(dtype: Any) -> bool:
    return dtype is not None and not jnp.issubdtype(dtype, jnp.inexact)
