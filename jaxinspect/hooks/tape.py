"""A tape of the operations of a transformation that runs outside any jit.

An eager `jax.grad` or `jax.vmap` makes no jaxpr, and tracing the function again to get one would
repeat its side effects. So the operations are noted as they run. Arrays are held only weakly.
"""

import threading
import weakref
from collections.abc import Callable, Sequence
from contextlib import suppress
from typing import Any, cast

import jax
import numpy as np
from jax.api_util import shaped_abstractify

from .._jax import pjit, shims, source_info_util
from ..jaxpr.digests import digest_of
from ..jaxpr.jaxprs import Atom, Equation, Literal, Var, new_equation, open_jaxpr
from . import events
from .events import event

_MOST_HASHED_BYTES = 16 * 2**20
"""Hashing makes the program wait, and copies an array from its device."""
JIT = pjit.jit_p
current_source = source_info_util.current


@event
def operated(primitive: Any, args: Sequence[Any], params: Any, results: Sequence[Any], /) -> None:
    """An operation has run from Python, and not as a part of another."""


class Tape:
    def __init__(self) -> None:
        self.eqns: list[Equation] = []
        self.room = 0
        """How many equations it may hold. Any more are only counted."""
        self.dropped = 0
        self.digests: dict[Var, str] = {}
        """Of the arrays that no equation made, and that are no input."""
        self._vars: dict[int, tuple[weakref.ref[Any], Var]] = {}
        self._on_host: list[tuple[weakref.ref[Any], Var]] = []

    def expect_copies(self, argument: Any) -> None:
        """Recognise a NumPy argument by its contents, since JAX copies it for each operation."""
        if isinstance(argument, np.ndarray) and argument.shape:
            self._on_host.append((weakref.ref(argument), self.variable(argument)))

    def _original_of(self, value: Any) -> Var | None:
        if not self._on_host or isinstance(value, jax.Array):
            return None
        copy = np.asarray(value)
        for reference, var in self._on_host:
            original, aval = reference(), var.aval
            if original is None or (aval.shape, aval.dtype) != (copy.shape, copy.dtype):
                continue
            if np.asarray(original, aval.dtype).tobytes() == copy.tobytes():
                return var
        return None

    def atom(self, value: Any) -> Atom:
        known = self._vars.get(id(value))
        if known and known[0]() is value:
            return known[1]
        aval = shaped_abstractify(value)
        is_on_host = not (isinstance(value, jax.core.Tracer) or hasattr(value, "sharding"))
        if is_on_host and getattr(aval, "shape", None) == ():
            return Literal(value, aval)
        return self._name(value, Var(aval))

    def variable(self, array: Any) -> Var:
        """As `atom`, for an array that is no scalar on the host, and so no literal."""
        return cast(Var, self.atom(array))

    def _operand(self, value: Any) -> Atom:
        known = self._vars.get(id(value))
        if not (known and known[0]() is value) and (original := self._original_of(value)):
            return original
        atom = self.atom(value)
        is_known = known is not None and known[1] is atom
        if (
            type(atom) is not Literal
            and not is_known
            and getattr(value, "nbytes", 0) <= _MOST_HASHED_BYTES
        ):
            self.digests[atom] = digest_of(value)
        return atom

    def add(
        self,
        primitive: Any,
        args: Sequence[Any],
        params: Any,
        results: Sequence[Any],
        source: Any = None,
    ) -> None:
        if thread.on_add:
            thread.on_add(primitive, args, params, results)
        if len(self.eqns) >= self.room:
            self.dropped += 1
            return
        inputs = [self._operand(arg) for arg in args]
        source = source or current_source()
        if primitive is JIT and shims.is_inlined(params["inline"]):
            outputs = self._inline(open_jaxpr(params["jaxpr"]), inputs, source)
        else:
            outputs = [Var(shaped_abstractify(result)) for result in results]
            self._append(primitive, inputs, outputs, params, source)
        for result, var in zip(results, outputs, strict=True):
            self._name(result, var)

    def _inline(self, jaxpr: Any, inputs: list[Atom], source: Any) -> list[Any]:
        """Open a `jnp` function in place, as JAX does when it stages one."""
        renamed = dict(zip(jaxpr.invars, inputs, strict=True))

        def rename(var: Atom) -> Atom:
            if isinstance(var, Literal):
                return var
            return renamed.get(var) or renamed.setdefault(var, Var(var.aval))

        for eqn in jaxpr.eqns:
            inner = source.replace(name_stack=source.name_stack + eqn.source_info.name_stack)
            atoms = [rename(var) for var in eqn.invars], [rename(var) for var in eqn.outvars]
            self._append(eqn.primitive, *atoms, eqn.params, inner)
        return [rename(var) for var in jaxpr.outvars]

    def _append(self, primitive: Any, inputs: Any, outputs: Any, params: Any, source: Any) -> None:
        self.eqns.append(new_equation(inputs, outputs, primitive, params, set(), source))

    def _name(self, value: Any, var: Var) -> Var:
        with suppress(TypeError):  # Python scalars take no weak reference.
            self._vars[id(value)] = weakref.ref(value), var
        return var


class _TapeState(threading.local):
    tape: Tape | None = None
    is_inside = False
    """Whether an operation is running, so that any other is only a part of it."""
    on_add: Callable[[Any, Any, Any, Any], None] | None = None
    """Also told of each operation that goes on a tape, while a custom rule is transcribed."""


thread = _TapeState()


def wrap_process_primitive(original: Any) -> Any:
    def process_primitive(self: Any, primitive: Any, args: Any, params: Any) -> Any:
        tape, was_inside = thread.tape, thread.is_inside
        thread.tape, thread.is_inside = None, True
        try:
            result = original(self, primitive, args, params)
        finally:
            thread.tape, thread.is_inside = tape, was_inside
        note(primitive, args, params, result if primitive.multiple_results else [result])
        return result

    return process_primitive


def note(primitive: Any, args: Any, params: Any, results: Any) -> None:
    """Put an operation that has run on the tape, if there is one, and emit `operated`."""
    if thread.tape is not None and events.listeners():
        events.guarded(thread.tape.add, primitive, args, params, results)
    if not thread.is_inside:
        operated.emit(primitive, args, params, results)
