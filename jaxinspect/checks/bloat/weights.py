"""What an equation costs to compile, in plain equations. No clock is read, so guards are steady."""

from ...jaxpr import jaxprs
from ...jaxpr.bodies import bodies_of
from ...jaxpr.jaxprs import Equation, Jaxpr

# On a CPU, a plain equation takes XLA about a millisecond. It makes a loop of each random draw.
_HEAVY = {
    **dict.fromkeys(("scan", "while", "cond"), 30),
    **dict.fromkeys(("random_bits", "random_split", "random_fold_in"), 30),
    **dict.fromkeys(("lu", "cholesky", "triangular_solve", "qr", "eigh", "svd", "sort"), 10),
    **dict.fromkeys(("scatter", "scatter-add"), 5),
}


class Weights:
    """A body counts once for each use, since XLA inlines it."""

    def __init__(self) -> None:
        self._bodies: dict[int, int] = {}

    def of(self, eqn: Equation) -> int:
        inside = sum(self.of_body(body) for _, body in bodies_of(eqn))
        return _HEAVY.get(eqn.primitive.name, 1) + inside

    def of_body(self, body: Jaxpr) -> int:
        body = jaxprs.open_jaxpr(body)
        if id(body) not in self._bodies:
            self._bodies[id(body)] = sum(map(self.of, body.eqns))
        return self._bodies[id(body)]
