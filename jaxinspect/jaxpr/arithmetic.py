"""A rough count of the arithmetic in a jaxpr, from shapes alone. It serves to compare parts."""

import math
from typing import Any

from .bodies import bodies_of
from .jaxprs import Equation, Jaxpr, open_jaxpr

_FREE = {"broadcast_in_dim", "reshape", "squeeze", "stop_gradient", "copy"}
_FACTORISATIONS = {"cholesky", "eig", "eigh", "lu", "qr", "schur", "svd", "triangular_solve"}


class Arithmetic:
    """A `while` is taken to run once, and a `cond` to take its costliest branch."""

    def __init__(self) -> None:
        self._known: dict[int, tuple[Jaxpr, float]] = {}

    def of_jaxpr(self, jaxpr: Jaxpr) -> float:
        if id(jaxpr) not in self._known:
            self._known[id(jaxpr)] = jaxpr, sum(map(self.of_eqn, open_jaxpr(jaxpr).eqns))
        return self._known[id(jaxpr)][1]

    def of_eqn(self, eqn: Equation) -> float:
        name = eqn.primitive.name
        if inside := [self.of_jaxpr(body) for _, body in bodies_of(eqn)]:
            return max(inside) if name == "cond" else repeats_of(eqn) * sum(inside)
        operands, results = [*map(_shape_of, eqn.invars)], [*map(_shape_of, eqn.outvars)]
        size = max(map(math.prod, results), default=0)
        if name == "dot_general":
            (contracted, _), _ = eqn.params["dimension_numbers"]
            return 2.0 * size * math.prod(operands[0][axis] for axis in contracted)
        if name == "conv_general_dilated":
            outputs = operands[1][eqn.params["dimension_numbers"].rhs_spec[0]]
            return 2.0 * size * math.prod(operands[1]) / max(outputs, 1)
        if name in _FACTORISATIONS:
            return float(math.prod(operands[0]) * operands[0][-1])
        if name.startswith(("reduce", "arg")) and operands:
            return float(math.prod(operands[0]))
        return 0.0 if name in _FREE else float(size)


def repeats_of(eqn: Equation) -> int:
    """How often an equation runs its body, where its parameters say."""
    length = eqn.params.get("length") if eqn.primitive.name == "scan" else None
    return length if isinstance(length, int) else 1


def _shape_of(atom: Any) -> tuple[int, ...]:
    return tuple(x if isinstance(x, int) else 1 for x in getattr(atom.aval, "shape", ()))
