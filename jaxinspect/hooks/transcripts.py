"""Transcribes a custom derivative rule into equations, the one time that JAX runs it.

A rule is the user's Python, so a replay may not call it again, and no jaxpr of JAX's holds it
apart from its caller. Values are told apart by identity, in whichever trace the rule runs.
"""

import threading
from collections.abc import Callable, Sequence
from typing import Any

import jax
from jax.interpreters.partial_eval import DynamicJaxprTracer, JaxprTracer

from .._jax import batching, core, linear_util, pe, shims
from ..jaxpr.jaxprs import Equation, Var, aval_of, new_equation
from . import active_traces, events, tape
from .active_traces import ActiveTrace

_TRACES = (pe.DynamicJaxprTrace, pe.JaxprTrace, batching.BatchTrace)
_MOST_EQUATIONS = 2000


class Transcript:
    def __init__(self) -> None:
        self.eqns: list[Equation] = []
        self.constants: dict[Var, Any] = {}
        """Values that no operation made: closed over, or computed by Python or NumPy."""
        self.captured: dict[Var, Any] = {}
        """Tracers that the rule closes over. Whoever runs the rule must take them away."""
        self.is_whole = True
        self._vars: dict[int, tuple[Any, Var | None]] = {}

    def run(self, function: Callable[..., Any], args: Sequence[Any], atoms: Sequence[Any]) -> Any:
        """Call a rule whose arguments stand for `atoms`. Gives its results, and their atoms."""
        trace, outer, known = core.trace_ctx.trace, _thread.writing, self._vars
        self.is_whole &= isinstance(trace, _TRACES) or (
            isinstance(trace, core.EvalTrace) and tape.thread.tape is not None
        )
        self._vars = known | {id(x): (x, atom) for x, atom in zip(args, atoms, strict=True) if atom}
        _thread.writing, on_add = (self, trace, active_traces.current()), tape.thread.on_add
        tape.thread.on_add = self._add if isinstance(trace, core.EvalTrace) else None
        try:
            results = function(*args)
            arrays = shims.results_of_rule(results)
            return results, events.guarded(lambda: [*map(self._atom, arrays)]) or []
        finally:
            _thread.writing, tape.thread.on_add, self._vars = outer, on_add, known

    def _add(self, primitive: Any, args: Any, params: Any, results: Any) -> None:
        self.is_whole &= len(self.eqns) < _MOST_EQUATIONS
        if self.is_whole:
            inputs, outputs = [*map(self._atom, args)], [*map(variable_for, results)]
            self.is_whole = all((*inputs, *outputs))  # A mutable array has no variable.
            source = tape.current_source()
            self.eqns.append(new_equation(inputs, outputs, primitive, params, set(), source))
            self._name(results, outputs)

    def _name(self, values: Sequence[Any], atoms: Sequence[Var | None]) -> None:
        self._vars.update({id(x): (x, atom) for x, atom in zip(values, atoms, strict=True)})

    def _atom(self, value: Any) -> Var | None:
        if id(value) in self._vars:
            return self._vars[id(value)][1]
        if (plain := _known_value(value)) is not None:
            return self._atom(plain)
        if var := variable_for(value):
            (self.captured if isinstance(value, jax.core.Tracer) else self.constants)[var] = value
            self._name([value], [var])
        return var


def variable_for(value: Any) -> Var | None:
    """A new variable of the value's type. None if it is no array, such as a symbolic zero."""
    is_array = isinstance(value, jax.core.Tracer | bool | int | float | complex)
    aval = aval_of(value) if is_array or hasattr(value, "__array__") else None
    return None if aval is None else Var(aval)


def _known_value(value: Any) -> Any | None:
    """The constant that a tracer wraps, if it wraps one."""
    if isinstance(value, JaxprTracer):
        return value.pval.get_known()
    if isinstance(value, DynamicJaxprTracer) and (const := value.get_const()) is not value:
        return const
    return None


class _TranscriptState(threading.local):
    writing: tuple[Transcript, Any, ActiveTrace | None] | None = None


_thread = _TranscriptState()


def note_shard_map(active: ActiveTrace) -> None:
    """It is not bound as a primitive is, so its results would pass for a rule's constants."""
    if writing := _thread.writing:
        transcript, _, start = writing
        outer = active.parent
        while outer and outer is not start and not outer.owns_jaxpr:
            outer = outer.parent
        transcript.is_whole &= outer is not start  # Else it is part of a `jit` or a loop.


def wrap_process_primitive(original: Any) -> Any:
    def process_primitive(trace: Any, primitive: Any, args: Any, params: Any) -> Any:
        writing = _thread.writing
        if writing is None or writing[1] is not trace:
            return original(trace, primitive, args, params)
        _thread.writing = None
        try:
            result = original(trace, primitive, args, params)
        finally:
            _thread.writing = writing
        results = result if primitive.multiple_results else [result]
        events.guarded(writing[0]._add, primitive, args, params, results)
        return result

    return process_primitive


def wrap_process_custom_call(original: Any) -> Any:
    """Transcribe the body of a custom function that a rule calls, in place of the call."""

    def process_call(trace: Any, primitive: Any, function: Any, *rest: Any, **options: Any) -> Any:
        writing = _thread.writing
        if writing is None or writing[1] is not trace:
            return original(trace, primitive, function, *rest, **options)
        transcript = writing[0]
        inside: list[Any] = []
        operands = next(x for x in rest if isinstance(x, tuple | list))
        atoms = events.guarded(lambda: [*map(transcript._atom, operands)]) or []

        def body(*args: Any) -> Any:
            if len(args) != len(atoms):
                return function.call_wrapped(*args)
            results, inside[:] = transcript.run(function.call_wrapped, args, atoms)
            return results

        wrapped = linear_util.wrap_init(body, debug_info=function.debug_info)
        _thread.writing = None
        try:
            results = [*original(trace, primitive, wrapped, *rest, **options)]
        finally:
            _thread.writing = writing
        if len(inside) == len(results):
            transcript._name(results, inside)
        else:
            transcript.is_whole = False
        return results

    return process_call
