"""How much a program's true results change when its inputs change by one rounding.

An error of that size is the problem's own: no formula does better with inputs of this precision.
It is what a converged residual, a chaotic orbit and a tie have in common.
"""

from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any

import numpy as np

from ..jaxpr.bodies import walk
from ..jaxpr.jaxprs import Equation, Jaxpr, Literal
from ..model import Value
from ..model.primitives import LOOPS
from ..runtime.arrays import is_inexact
from .errors import EPS32, eps_of, error_of, on_host
from .float64 import Float64
from .sides import SideFrame

TRIALS = 4
MARGIN = 4
"""An error must be this many times what any trial gives, to be the formula's."""
_ROUND_BITS = 8
_SCALINGS = frozenset({
    "mul", "div", "convert_element_type", "broadcast_in_dim", "reshape", "concatenate", "transpose",
})  # fmt: skip


class Nudged(Float64):
    """The float64 side, with each input and each rounded constant off by up to half a spacing."""

    def __init__(self, exact: Float64, seed: int) -> None:
        super().__init__(exact.run, exact.most_stepped)
        # A compiled loop cannot be nudged inside, so its conversions are made up for at the inputs.
        loops = (x for x in walk(exact.run.jaxpr) if any(y.primitive.name in LOOPS for y in x))
        self._eps = max((_narrowing(x[-1]) for x in loops), default=0.0)
        self._angles = _sources_of_angles(exact.run.jaxpr)
        self._rng = np.random.default_rng(seed)
        self._factors: dict[tuple[int, int], float] = {}
        self.known = {var: self._nudged(x) for var, x in exact.known.items()}
        self.share_programs(exact)

    def _nudged(self, array: Any, eps: float = 0.0) -> Any:
        if not is_inexact(getattr(array, "dtype", bool)):
            return array
        shares = self._rng.uniform(0.25, 0.5, array.shape) * self._rng.choice([-1, 1], array.shape)
        return np.asarray(on_host(array) * (1 + max(eps, self._eps, eps_of(array.dtype)) * shares))

    def argument(self, array: Any, aval: Any) -> Any:
        return self._nudged(super().argument(array, aval))

    def apply(self, eqn: Equation, operands: Sequence[Any]) -> list[Any]:
        operands = list(operands)
        for position, atom in enumerate(eqn.invars):
            if type(atom) is Literal and is_inexact(atom.aval.dtype) and _was_rounded(atom.val):
                share = self._factors.setdefault((id(eqn), position), self._rng.choice([-0.5, 0.5]))
                nudge = 1 + eps_of(atom.aval.dtype) * share
                operands[position] = np.asarray(on_host(operands[position]) * nudge)
        if (eps := _narrowing(eqn)) and id(eqn) not in self._angles:
            x = on_host(operands[0])
            return [np.where(x % 1 == 0, x, self._nudged(x, eps))]
        return super().apply(eqn, operands)


def _narrowing(eqn: Equation) -> float:
    """The spacing of its result, if it converts floats to fewer than 32 bits. Otherwise 0."""
    if eqn.primitive.name != "convert_element_type":
        return 0.0
    before, after = (eps_of(x[0].aval.dtype) for x in (eqn.invars, eqn.outvars))
    return after if after > max(before, EPS32) and before else 0.0


def _sources_of_angles(jaxpr: Jaxpr) -> set[int]:
    """The `id` of each equation that scales or arranges the operand of a sine or a cosine.

    Converting activations to 16 bits is ordinary. An angle of many turns loses its phase by it.
    """
    eqns = [path[-1] for path in walk(jaxpr)]
    makers = {x.outvars[0]: x for x in eqns if x.primitive.name in _SCALINGS}
    found: set[int] = set()
    pending = [x for x in eqns if x.primitive.name in ("sin", "cos")]
    while pending:
        for maker in (makers.get(x) for x in pending.pop().invars if not isinstance(x, Literal)):
            if maker and id(maker) not in found:
                found.add(id(maker))
                pending.append(maker)
    return found


def _was_rounded(number: Any) -> bool:
    """True of 0.1, and not of 0.25 or 1e8."""
    x = on_host(number)
    if x.ndim or x.dtype.kind == "c" or not np.isfinite(x):
        return False
    return bool(x % 1 and np.frexp(x)[0] * 2**_ROUND_BITS % 1)


def nudged_frames(exact: Float64) -> Iterator[SideFrame]:
    return (Nudged(exact, seed).frame(0) for seed in range(TRIALS))


def unexplained(
    exact: Float64,
    results: Mapping[Value, tuple[Any, float]],
    measure: Callable[[Any, Any], float] = error_of,
) -> list[Value]:
    """Of results with their true array and their error, those that no nudge changes as much."""
    left = list(results)
    for frame in nudged_frames(exact) if left else ():
        pairs = zip(left, frame.values(left), strict=True)
        left = [x for x, y in pairs if MARGIN * measure(y, results[x][0]) < results[x][1]]
        if not left:
            break
    return left
