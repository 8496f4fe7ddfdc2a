"""The equations of a jaxpr that JAX is still building."""

from collections.abc import Sequence
from functools import cached_property
from itertools import chain, islice
from operator import attrgetter
from typing import Any

from jax.interpreters.partial_eval import DynamicJaxprTracer

from .._jax import pe
from .jaxprs import Equation

_FIELDS = [*map(attrgetter, ("outvars", "primitive", "params", "effects", "source_info", "ctx"))]


class PendingEquations(Sequence[Equation]):
    """The equations that an open `JaxprStackFrame` has gathered, from `start` on.

    JAX's own hold tracers, and vanish when unused, so they are copied at once. The copy is in
    columns, which is three times as quick as making equations that may never be looked at.
    """

    def __init__(self, frame: Any, start: int) -> None:
        held = [x() if callable(x) else x for x in frame.tracing_eqns[start:]]
        eqns = [*filter(None, held)]
        tracing, tracer = pe.TracingEqn, DynamicJaxprTracer
        inputs = [x.in_tracers if type(x) is tracing else x.invars for x in eqns]
        self._atoms = [x.val if type(x) is tracer else x for x in chain.from_iterable(inputs)]
        self._counts = [*map(len, inputs)]
        self._columns = [[*map(field, eqns)] for field in _FIELDS]

    def __len__(self) -> int:
        return len(self._counts)

    def __getitem__(self, index: Any) -> Any:
        return self._equations[index]

    @cached_property
    def _equations(self) -> list[Equation]:
        atoms = iter(self._atoms)
        inputs = ([*islice(atoms, count)] for count in self._counts)
        return [*map(Equation, inputs, *self._columns)]
