"""Which results of a jaxpr can hold an infinity that nothing computed."""

from collections.abc import Sequence

import numpy as np
from jax import dtypes

from .dataflow import ForwardAnalysis, Reachability
from .jaxprs import Atom, Equation, Jaxpr, Literal, open_jaxpr

MOVES = frozenset(
    {"concatenate", "dynamic_slice", "dynamic_update_slice", "gather", "pad", "rev", "scatter"}
    | {"slice", "split", "stack", "tile", "unstack"}
)
"""The primitives that put elements in other places."""
_CHOOSES = MOVES | {
    *("select_n", "min", "max", "broadcast_in_dim", "reshape", "squeeze", "transpose"),
    *("convert_element_type", "copy", "stop_gradient", "sharding_constraint"),
}


def chosen_results(jaxpr: Jaxpr) -> frozenset[int]:
    """The positions of those that may be an input as it was given, or a written infinity.

    Such are the best loss so far, which starts as `inf`, and logits under a mask of `-inf`.
    """
    inner = open_jaxpr(jaxpr)
    facts = _Choices().run(jaxpr, [*map(_is_float, inner.invars)])
    return frozenset(n for n, is_chosen in enumerate(facts) if is_chosen)


class _Choices(Reachability, ForwardAnalysis[bool]):
    visits_unreached = True

    def run(self, body: Jaxpr, inputs: Sequence[bool]) -> list[bool]:
        return _with_literals(super().run(body, inputs), open_jaxpr(body).outvars)

    def apply(self, eqn: Equation, operands: Sequence[bool]) -> Sequence[bool]:
        return super().apply(eqn, _with_literals(operands, eqn.invars))

    def transfer(self, eqn: Equation, operands: Sequence[bool]) -> Sequence[bool]:
        return [eqn.primitive.name in _CHOOSES and any(operands)] * len(eqn.outvars)


def _with_literals(facts: Sequence[bool], atoms: Sequence[Atom]) -> list[bool]:
    return [
        fact or (type(x) is Literal and _is_float(x) and bool(np.isinf(x.val).any()))
        for fact, x in zip(facts, atoms, strict=True)
    ]


def _is_float(atom: Atom) -> bool:
    return dtypes.issubdtype(getattr(atom.aval, "dtype", bool), np.floating)
