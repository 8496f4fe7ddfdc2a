"""Where the elements of a jaxpr's results come from, if they are only moved and chosen among.

The best loss so far starts as `inf`, logits are masked with `-inf`, and a buffer is filled with NaN
until its rows are written. No operation computed those, so they are no faults.
"""

from collections.abc import Sequence
from enum import Flag, auto
from functools import reduce
from operator import or_
from typing import Any

import numpy as np
from jax import dtypes

from ..model.primitives import COPIES, RESHAPES, Link
from .dataflow import ForwardAnalysis
from .jaxprs import Atom, Equation, Jaxpr, Literal, open_jaxpr

MOVES = frozenset(
    {"concatenate", "dynamic_slice", "dynamic_update_slice", "gather", "pad", "rev", "scatter"}
    | {"slice", "split", "stack", "tile", "unstack"}
)
"""The primitives that put elements in other places."""
CHOICES = MOVES | COPIES | RESHAPES | {"select_n", "min", "max", "transpose"}
"""Those whose every element is one of their operands'."""


class Source(Flag):
    INPUT = auto()
    WRITTEN_INFINITY = auto()
    WRITTEN_NAN = auto()
    COMPUTED = auto()


def result_sources(jaxpr: Jaxpr) -> list[Source]:
    """For each result, all that it may come from. A finite constant is no source."""
    inputs = [Source.INPUT if _is_float(x) else Source(0) for x in open_jaxpr(jaxpr).invars]
    return _Sources().run(jaxpr, inputs)


class _Sources(ForwardAnalysis[Source]):
    bottom = Source(0)
    visits_unreached = True

    def join(self, facts: Sequence[Source]) -> Source:
        return reduce(or_, facts, self.bottom)

    def run(self, body: Jaxpr, inputs: Sequence[Source]) -> list[Source]:
        return _with_literals(super().run(body, inputs), open_jaxpr(body).outvars)

    def apply(self, eqn: Equation, operands: Sequence[Source]) -> Sequence[Source]:
        return super().apply(eqn, _with_literals(operands, eqn.invars))

    def transfer(self, eqn: Equation, operands: Sequence[Source]) -> Sequence[Source]:
        source = self.join(operands) if eqn.primitive.name in CHOICES else Source.COMPUTED
        if eqn.primitive.name == "convert_element_type" and Source.INPUT in source:
            before, after = (x[0].aval.dtype for x in (eqn.invars, eqn.outvars))
            source |= self.bottom if before == after else Source.COMPUTED  # It may overflow.
        return [source] * len(eqn.outvars)

    def _loop(
        self, tests: Sequence[Link[Any]], step: Link[Any], operands: list[Source]
    ) -> list[Source]:
        """A loop is taken to run, or whatever it computes could pass for its input."""
        super()._loop(tests, step, operands)
        return self._run_linked(step, operands)


def _with_literals(facts: Sequence[Source], atoms: Sequence[Atom]) -> list[Source]:
    pairs = zip(facts, atoms, strict=True)
    return [_of_literal(x) if type(x) is Literal else fact for fact, x in pairs]


def _of_literal(literal: Literal) -> Source:
    if not _is_float(literal) or np.isfinite(literal.val).all():
        return Source(0)
    return Source.WRITTEN_NAN if np.isnan(literal.val).any() else Source.WRITTEN_INFINITY


def _is_float(atom: Atom) -> bool:
    return dtypes.issubdtype(getattr(atom.aval, "dtype", bool), np.floating)
