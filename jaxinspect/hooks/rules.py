"""Announces each call of a `custom_jvp` or `custom_vjp` function that is being differentiated."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from typing import Any

import jax
from jax.interpreters.ad import Zero
from jax.interpreters.partial_eval import DynamicJaxprTracer

from .._jax import batching, core, frames, linear_util, shims
from ..jaxpr.jaxprs import Equation, Var
from ..jaxpr.pending import PendingEquations
from ..jaxpr.readers import Reader, readers_in
from ..runtime.tracers import primal_of
from . import events
from .events import event
from .transcripts import Transcript, variable_for


@dataclass(eq=False)
class OperandSource:
    """An operand's concrete value, or its variable in the jaxpr that was being built."""

    array: Any = None
    var: Var | None = None
    readers: list[Reader] = field(default_factory=list)
    lane_axes: tuple[int, ...] = ()
    """The axes that `vmap` has added, the innermost map's first."""

    def position_in(self, eqn: Equation) -> int | None:
        """Which operand of `eqn` this is, by traceback if JAX has renamed the variables."""
        for position, atom in enumerate(eqn.invars):
            if atom is self.var:
                return position
        found = (x.position_in(eqn) for x in self.readers)
        return next((n for n in found if n is not None and self._fits(eqn.invars[n].aval)), None)

    def _fits(self, aval: Any) -> bool:
        assert self.var
        return bool((aval.shape, aval.dtype) == (self.var.aval.shape, self.var.aval.dtype))


@dataclass(eq=False)
class Rule:
    """A function and its rule, as one run of equations. A symbolic zero's variable is None."""

    is_reverse: bool
    operands: list[Var]
    varied: list[int]
    """The positions of the operands that are being differentiated."""
    transcript: Transcript = field(default_factory=Transcript)
    sources: dict[Var, OperandSource] = field(default_factory=dict)
    results: list[Var] = field(default_factory=list)
    seeds: list[Var | None] = field(default_factory=list)
    """A tangent for each operand, or a cotangent for each result."""
    derivatives: list[Var | None] | None = None
    """A tangent for each result, or a cotangent for each operand. None until the rule has run."""


@dataclass
class RuleCall:
    """It holds the operands, so it must not outlive the call."""

    body: Any
    """The function as JAX has wrapped it."""
    function: Any
    rule: Any
    """The debug info of each."""
    is_reverse: bool
    operands: list[Any]
    varied: list[int]
    kept: Rule | None = None

    @property
    def is_custom_gradient(self) -> bool:
        """Whether `jax.custom_gradient` made the rule, around a function of the user's."""
        return self.is_reverse and str(self.rule.func_filename).endswith(
            frames.CUSTOM_DERIVATIVES_FILE
        )

    def keep(self) -> Rule:
        """Have the rule transcribed as it runs. This needs `Feature.RULE_TRANSCRIPTS`."""
        operands: list[Any] = [*map(variable_for, self.operands)]
        self.kept = self.kept or Rule(self.is_reverse, operands, self.varied)
        return self.kept


@event
def rule_called(call: RuleCall, /) -> None:
    """A custom rule is about to run. To have it written down, call `call.keep()`."""


class _Intercepted(linear_util.WrappedFun):
    """A `WrappedFun` with another body. It equals the original, so JAX's caches still hit."""

    __slots__ = ("call",)

    def __init__(self, function: Any, call: Callable[..., Any]) -> None:
        for name in linear_util.WrappedFun.__slots__:
            setattr(self, name, getattr(function, name))
        self.call = call

    def call_wrapped(self, *args: Any, **kwargs: Any) -> Any:
        return self.call(*args, **kwargs)


def announce(trace: Any, function: Any, rest: Any, options: Any) -> tuple[Any, ...] | None:
    """Emit `rule_called`. If a handler keeps the call, return `rest` with its rules intercepted."""
    *rules, tracers = rest
    primals = [primal_of(x, {id(trace)}) for x in tracers]
    varied = [i for i, x in enumerate(primals) if x is not None]
    varied = [i for i in varied if type(tracers[i].tangent) is not Zero]
    if not (varied and events.listeners()):
        return None
    operands = [x if primal is None else primal for x, primal in zip(tracers, primals, strict=True)]
    call = RuleCall(
        function, function.debug_info, rules[-1].debug_info, len(rules) == 2, operands, varied
    )
    rule_called.emit(call)
    if (rule := call.kept) is None:
        return None
    # With one array in two places, it is unknown which of them an operation reads.
    others = [id(x) for x in operands]
    rule.transcript.is_whole &= all(others.count(id(operands[i])) == 1 for i in varied)
    if not rule.is_reverse:
        return _Intercepted(rules[0], _forward_mode(rule, rules[0])), tracers
    forward, backward = _reverse_mode(rule, rules[0], rules[1], options["out_trees"])
    return _Intercepted(rules[0], forward), _Intercepted(rules[1], backward), tracers


def _forward_mode(rule: Rule, jvp: Any) -> Callable[..., Any]:
    def run(*args: Any) -> Any:
        rule.seeds = [*map(variable_for, args[len(rule.operands) :])]
        results, atoms = _run(rule, jvp, args, [*rule.operands, *rule.seeds])
        rule.results, rule.derivatives = atoms[: len(atoms) // 2], atoms[len(atoms) // 2 :]
        return results

    return run


def _reverse_mode(rule: Rule, fwd: Any, bwd: Any, trees: Any) -> tuple[Any, Any]:
    saved: list[Var | None] = []

    def forward(*args: Any) -> Any:  # Each operand is followed by a flag.
        results, atoms = _run(rule, fwd, args, [x for var in rule.operands for x in (var, None)])
        passed = trees()[2]
        made = iter(atoms)
        saved[:] = [next(made, None) if x is None else rule.operands[x] for x in passed]
        rule.results = [*made]
        return results

    def backward(*args: Any) -> Any:
        seeds = args[len(saved) :]
        if (
            rule.derivatives is not None
            or not events.listeners()
            or len(seeds) != len(rule.results)
        ):
            return bwd.call_wrapped(*args)
        rule.seeds = [*map(variable_for, seeds)]
        rule.transcript.is_whole &= len({*map(id, seeds)}) == len(seeds)
        results, rule.derivatives = _run(rule, bwd, args, [*saved, *rule.seeds])
        rule.transcript.is_whole &= len(rule.derivatives) == len(rule.operands)
        return results

    return forward, backward


def _run(rule: Rule, function: Any, args: Sequence[Any], atoms: Sequence[Any]) -> Any:
    given = {var: x for var, x in zip(atoms, args, strict=True) if var}
    given = {var: x for var, x in given.items() if var in (*rule.operands, *rule.seeds)}
    starts = {id(frame): len(frame.tracing_eqns) for frame in map(_frame, given.values()) if frame}
    try:
        return rule.transcript.run(function.call_wrapped, args, atoms)
    finally:
        captured, readers = rule.transcript.captured, dict[int, dict[Var, list[Reader]]]()
        for var, value in (given | captured).items():
            if var not in rule.sources:
                source = events.guarded(_source_of, value, starts, readers)
                rule.sources[var] = source or OperandSource()
        captured.clear()


def _unbatched(value: Any) -> tuple[Any, tuple[int, ...]]:
    axes = []
    while isinstance(value, batching.BatchTracer):
        axes += [] if value.batch_dim is None else [value.batch_dim]
        value = value.val
    return value, tuple(axes)


def _frame(value: Any) -> Any | None:
    value = _unbatched(value)[0]
    return shims.trace_of(value).frame if isinstance(value, DynamicJaxprTracer) else None


def _source_of(
    value: Any, starts: dict[int, int], readers: dict[int, dict[Var, list[Reader]]]
) -> OperandSource:
    """By frame, `starts` has where the rule's equations begin, and `readers` is a cache."""
    value, axes = _unbatched(value)
    if not isinstance(value, jax.core.Tracer):
        return OperandSource(value, lane_axes=axes)
    if (frame := _frame(value)) is None:
        return OperandSource()
    if isinstance(value.val, core.Literal):
        return OperandSource(value.val.val, lane_axes=axes)
    if id(frame) not in readers:
        start = starts.get(id(frame), len(frame.tracing_eqns))
        readers[id(frame)] = readers_in(PendingEquations(frame, start))
    return OperandSource(None, value.val, readers[id(frame)].get(value.val, []), axes)
