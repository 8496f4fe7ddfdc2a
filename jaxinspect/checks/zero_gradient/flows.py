"""Which differentiated inputs reach each value, and whether their derivative comes along.

Sets of inputs are bit masks. Where it is unsure, the derivative counts as coming along.
"""

import weakref
from collections import defaultdict
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from functools import cache
from itertools import count
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp

from ...hooks import tags
from ...hooks.differentiation import Gradient, is_jaxs_own
from ...hooks.tape import current_source
from ...jaxpr.bodies import links_in
from ...jaxpr.dataflow import ForwardAnalysis
from ...jaxpr.jaxprs import Equation, is_checking_leaks
from ...model.primitives import CUSTOM_CALLS, TRANSPARENT
from ...runtime.tracers import primal_of

_FLAT = {"round", "floor", "ceil", "sign", "bitcast_convert_type"}

_ARITHMETIC = {"add", "subtract", "multiply", "true_divide", "matmul", "dot", "_einsum"}
_PLAIN = {"add", "sub", "mul", "div", "dot_general", "integer_pow", "reduce_sum", "transpose"}
_PLAIN |= {"reshape", "slice", "squeeze", "broadcast_in_dim"}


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


def _merged(flows: Sequence[Flow]) -> Flow:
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


class Flows(ForwardAnalysis[Flow]):
    """Carries flows through operations, and through the jaxprs inside them."""

    bottom = NONE
    entered = TRANSPARENT - CUSTOM_CALLS

    def __init__(self) -> None:
        self.read = 0
        """The inputs that any operation has read."""
        self.excused = 0
        """Those that were stopped on purpose, or went where they cannot be followed."""
        self.stops: dict[Blocker, int] = {}
        """Each `stop_gradient`, with the inputs whose derivative came that far."""
        self.has_inner_derivative = False
        self.own: dict[int, Flow] = {}
        """By its mask, the flow of each input, and of what is computed from no other input."""
        self.given: dict[int, Flow] = {}
        """Equal to those, but only of the input itself, which calls may have handed back."""
        self._order = count()
        self._callers: tuple[Any, ...] = ()

    def join(self, facts: Sequence[Flow]) -> Flow:
        return _merged(facts)

    def is_same(self, before: Flow, after: Flow) -> bool:
        return (before.live, before.reached) == (after.live, after.reached)

    def apply(self, eqn: Equation, operands: Sequence[Flow]) -> list[Flow]:
        source = eqn.source_info
        if source.name_stack.stack and tags.marks_of(source.name_stack).is_differentiated:
            self.has_inner_derivative = True
        avals = [var.aval for var in eqn.outvars]
        sources = source, *self._callers
        return self.through(eqn.primitive.name, eqn.params, operands, avals, sources)

    def through(
        self,
        op: str,
        params: Any,
        flows: Sequence[Flow],
        avals: Sequence[Any],
        sources: tuple[Any, ...],
    ) -> list[Flow]:
        """The flow of each result. `sources` are the operation's, then those of its callers."""
        if op in self.entered and (links := links_in(op, params, len(flows))):
            outer, self._callers = self._callers, sources
            try:
                return self.enter(op, links, flows)
            finally:
                self._callers = outer
        flow = self.computed_from(flows)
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

    def computed_from(self, operands: Sequence[Flow]) -> Flow:
        flow = _merged(operands)
        self.read |= flow.live
        return self.own[flow.live] if self.given.get(flow.live) is flow else flow

    def _blocked(self, flow: Flow, op: str, dtype: Any, sources: tuple[Any, ...]) -> Flow:
        return Flow(0, flow.stopped, {**flow.blocked, self._blocker(op, dtype, sources): flow.live})

    def _blocker(self, op: str, dtype: Any, sources: tuple[Any, ...]) -> Blocker:
        tracebacks = tuple(source.traceback for source in sources)
        return Blocker(op, dtype, tracebacks, next(self._order))


@cache
def _is_discrete(dtype: Any) -> bool:
    return dtype is not None and not jnp.issubdtype(dtype, jnp.inexact)


class InputUsage(NamedTuple):
    """What became of each input of a gradient, by position."""

    live: list[int]
    blocked: dict[Blocker, list[int]]
    unread: list[int]
    discarded: list[int]
    """Read, but only by operations that the result does not depend on."""


class GradientObserver:
    """Follows one gradient's inputs through its function, as that is traced."""

    def __init__(self, gradient: Gradient, report: Callable[[Gradient, InputUsage], None]) -> None:
        self._traces, self._report = gradient.traces, report
        self._flows = Flows()
        self._known: dict[int, tuple[weakref.ref[Any], Flow]] = {}
        self._by_primal: dict[int, Flow] = {}
        self._loose_ends: dict[int, Flow] = {}
        """Blocked arrays that no operation has read. Outside jit, Python itself may have."""
        self._waiting: list[tuple[Any, ...]] = []
        self._may_wait = not (gradient.active.is_eager or is_checking_leaks())
        self._all = 0
        for index, value in enumerate(gradient.inputs):
            if primal_of(value, self._traces) is not None and value.size:
                self._all |= 1 << index
                self._flows.own[1 << index] = Flow(1 << index)
                self._name(value, self._flows.given.setdefault(1 << index, Flow(1 << index)))

    def operated(self, op: str, args: Sequence[Any], params: Any, results: Sequence[Any]) -> None:
        """Tracers hold no arrays, so they can wait, and most never need to be followed."""
        is_plain = (
            len(results) == 1
            and _passes_on(op, params, len(args))
            and primal_of(results[0], self._traces) is not None
        )
        self._waiting.append((op, args, params, results, None if is_plain else current_source()))
        if not self._may_wait:
            self._catch_up()

    def renamed(self, old: Any, new: Any) -> None:
        self._waiting.append((None, [old], {}, [new], None))
        if not self._may_wait:
            self._catch_up()

    def _catch_up(self) -> None:
        waiting, self._waiting = self._waiting, []
        for op, args, params, results, source in waiting:
            flows = [*map(self._flow_of, args)]
            if flows.count(NONE) == len(flows):
                continue
            if source is None:
                self._name(results[0], self._flows.computed_from(flows) if op else flows[0])
                continue
            avals = [getattr(x, "aval", x) for x in results]
            found = self._flows.through(op, params, flows, avals, (source,))
            for x, flow in zip(results, found, strict=True):
                self._name(x, flow)

    def returned(self, gradient: Gradient, results: Sequence[Any], aux: Sequence[Any]) -> None:
        if self._is_plainly_healthy(results, gradient.inputs):
            return self._waiting.clear()
        self._catch_up()
        result, flows = _merged([self._flow_of(x) for x in results]), self._flows
        dead = self._all & ~result.live & ~flows.excused & ~self._state_in(aux, gradient.inputs)
        if not result.live:  # A `stop_gradient` is meant, unless it leaves no gradient at all.
            only_stopped = result.stopped & ~Flow(blocked=result.blocked).reached
            stops = {x: y & only_stopped for x, y in flows.stops.items()}
            result = result._replace(blocked={**stops, **result.blocked})
            dead |= only_stopped
        if gradient.has_inner or flows.has_inner_derivative:
            dead &= ~flows.read  # A higher derivative is often zero by rights.
        blocked: dict[Blocker, list[int]] = defaultdict(list)
        for flow in (result, _merged([*self._loose_ends.values()])):
            for blocker in sorted(flow.blocked, key=lambda x: -x.order):
                if mask := flow.blocked[blocker] & dead:
                    blocked[blocker] += _members(mask)
                    dead &= ~mask
            dead &= ~flow.stopped
        if not gradient.is_reverse:  # There, `stop_gradient` leaves no operation to hear.
            dead = 0
        unread, discarded = _members(dead & ~flows.read), _members(dead & flows.read)
        self._report(gradient, InputUsage(_members(result.live), blocked, unread, discarded))

    def _is_plainly_healthy(self, outputs: Sequence[Any], inputs: Sequence[Any]) -> bool:
        """True if the queued operations alone show a path from every input to the result."""
        needed = {*map(id, outputs)}
        for _, args, _, results, source in reversed(self._waiting):
            if len(results) == 1 and id(results[0]) in needed:
                if source is None:
                    needed.update(map(id, args))
                elif primal_of(results[0], self._traces) is not None:
                    varying = [x for x in args if primal_of(x, self._traces) is not None]
                    needed.update(map(id, varying if len(varying) == 1 else ()))
        return needed.issuperset(map(id, inputs))

    def _state_in(self, aux: Sequence[Any], inputs: Sequence[Any]) -> int:
        """Return the inputs that come back updated in `aux`, as running averages do."""
        state = 0
        for value in aux:
            flow = self._flow_of(value)
            is_unchanged = self._flows.given.get(flow.live) is flow
            for index in () if is_unchanged else _members(flow.live & self._all):
                if value is not inputs[index] and value.shape == inputs[index].shape != ():
                    state |= 1 << index
        return state

    def _name(self, value: Any, flow: Flow) -> None:
        if type(value).__weakrefoffset__:
            self._known[id(value)] = weakref.ref(value), flow
        else:  # A Python scalar, as a custom rule can return, cannot be followed.
            self._flows.excused |= flow.reached
        if (primal := primal_of(value, self._traces)) is not None:
            self._by_primal[id(primal)] = flow
        elif flow.blocked and not isinstance(value, jax.core.Tracer):
            self._loose_ends[id(value)] = flow

    def _flow_of(self, value: Any) -> Flow:
        known = self._known.get(id(value))
        if known and known[0]() is value:
            self._loose_ends.pop(id(value), None)
            return known[1]
        if (primal := primal_of(value, self._traces)) is None:
            return NONE
        # JAX made it without an operation that is heard, as in `asarray`.
        return self._by_primal.get(id(primal)) or Flow(self._all)


def _passes_on(op: str, params: Any, operands: int) -> bool:
    """True if a result with any derivative has one from every operand, as with most primitives."""
    if op != "jit":
        return op in _PLAIN
    return operands == 1 or (params["name"] in _ARITHMETIC and is_jaxs_own(params["jaxpr"]))


def _members(mask: int) -> list[int]:
    return [index for index, bit in enumerate(reversed(f"{mask:b}")) if bit == "1"]
