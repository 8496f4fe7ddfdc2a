"""Writes down what a custom derivative rule does, the one time that JAX runs it.

A rule is the user's Python, so a replay may not call it again, and no jaxpr of JAX's holds it
apart from its caller. Values are told apart by identity, in whichever trace the rule runs.
"""

import threading
from collections.abc import Callable, Sequence
from contextlib import ExitStack
from typing import Any

from .._jax import batching, core, linear_util, pe
from ..jaxpr.jaxprs import Equation, Var, aval_of
from . import hub, tape

_TRACES = (pe.DynamicJaxprTrace, pe.JaxprTrace, batching.BatchTrace)
_MOST_EQUATIONS = 2000


class Transcript:
    def __init__(self) -> None:
        hub.install_late(_install_for_primitives)
        self.eqns: list[Equation] = []
        self.constants: dict[Var, Any] = {}
        """Values that no operation made: closed over, or computed by Python or NumPy."""
        self.captured: dict[Var, Any] = {}
        """Tracers that the rule closes over. Whoever runs the rule must take them away."""
        self.is_whole = True
        self._vars: dict[int, tuple[Any, Var]] = {}

    def run(self, function: Callable[..., Any], args: Sequence[Any], atoms: Sequence[Any]) -> Any:
        """Call a rule whose arguments stand for `atoms`. Gives its results, and their atoms."""
        trace, outer, known = core.trace_ctx.trace, _thread.writing, self._vars
        self.is_whole &= isinstance(trace, _TRACES) or (
            isinstance(trace, core.EvalTrace) and tape.thread.tape is not None
        )
        self._vars = known | {id(x): (x, atom) for x, atom in zip(args, atoms, strict=True) if atom}
        _thread.writing = self, trace
        try:
            results = function(*args)
            has_logs = bool(results) and isinstance(results[0], list | tuple)  # In later releases.
            arrays = results[0] if has_logs else results
            return results, hub.guarded(lambda: [*map(self._atom, arrays)]) or []
        finally:
            _thread.writing, self._vars = outer, known

    def _add(self, primitive: Any, args: Any, params: Any, results: Any) -> None:
        self.is_whole &= len(self.eqns) < _MOST_EQUATIONS
        if self.is_whole:
            inputs, outputs = [*map(self._atom, args)], [*map(variable_for, results)]
            source = tape.current_source()
            self.eqns.append(core.new_jaxpr_eqn(inputs, outputs, primitive, params, set(), source))
            self._name(results, outputs)

    def _name(self, values: Sequence[Any], atoms: Sequence[Var]) -> None:
        self._vars.update({id(x): (x, atom) for x, atom in zip(values, atoms, strict=True)})

    def _atom(self, value: Any) -> Var | None:
        if id(value) in self._vars:
            return self._vars[id(value)][1]
        if (plain := _known_value(value)) is not None:
            return self._atom(plain)
        if var := variable_for(value):
            (self.captured if isinstance(value, core.Tracer) else self.constants)[var] = value
            self._name([value], [var])
        return var


def variable_for(value: Any) -> Var | None:
    """None for what is no array, such as a symbolic zero."""
    is_array = isinstance(value, core.Tracer | bool | int | float | complex)
    aval = aval_of(value) if is_array or hasattr(value, "__array__") else None
    return None if aval is None else core.Var(aval)


def _known_value(value: Any) -> Any | None:
    """What a trace has wrapped without an operation."""
    if isinstance(value, pe.JaxprTracer):
        return value.pval.get_known()
    if isinstance(value, pe.DynamicJaxprTracer) and (const := value.get_const()) is not value:
        return const
    return None


class _Thread(threading.local):
    writing: tuple[Transcript, Any] | None = None


_thread = _Thread()


def install(undo: ExitStack) -> None:
    hub.patch(undo, tape.Tape, "add", _writing_eager)
    for trace in _TRACES:
        hub.patch(undo, trace, "process_custom_jvp_call", _writing_call)
        hub.patch(undo, trace, "process_custom_vjp_call", _writing_call)


def _install_for_primitives(undo: ExitStack) -> None:
    for trace in _TRACES:
        hub.patch(undo, trace, "process_primitive", _writing_primitive)


def _writing_eager(original: Any) -> Any:
    def add(onto: Any, primitive: Any, args: Any, params: Any, results: Any, *rest: Any) -> None:
        original(onto, primitive, args, params, results, *rest)
        if (writing := _thread.writing) and isinstance(writing[1], core.EvalTrace):
            writing[0]._add(primitive, args, params, results)

    return add


def _writing_primitive(original: Any) -> Any:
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
        hub.guarded(writing[0]._add, primitive, args, params, results)
        return result

    return process_primitive


def _writing_call(original: Any) -> Any:
    """A rule often calls its own function, whose body is then written in place of the call."""

    def process_call(trace: Any, primitive: Any, function: Any, *rest: Any, **options: Any) -> Any:
        writing = _thread.writing
        if writing is None or writing[1] is not trace:
            return original(trace, primitive, function, *rest, **options)
        transcript = writing[0]
        inside: list[Any] = []
        operands = next(x for x in rest if isinstance(x, tuple | list))
        atoms = hub.guarded(lambda: [*map(transcript._atom, operands)]) or []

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
