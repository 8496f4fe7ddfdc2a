"""The path from the top of a jaxpr to an equation that is nested in it."""

from collections.abc import Callable, Container, Iterator
from typing import NamedTuple

from ..model.primitives import LOOPS
from .bodies import bodies_of
from .interpreter import REBUILDABLE
from .jaxprs import Equation, Jaxpr, open_jaxpr


class EqnPathStep(NamedTuple):
    eqn: Equation
    position: int
    """Among the equations of its jaxpr."""
    body: int | None = None
    """The index of the body that the path continues in. None for the last step."""


EqnPath = tuple[EqnPathStep, ...]


def eqn_paths_to(
    jaxpr: Jaxpr,
    is_wanted: Callable[[Equation], bool],
    cache: dict[int, list[EqnPath]] | None = None,
    through: Container[str] = REBUILDABLE,
) -> Iterator[EqnPath]:
    """The path to each wanted equation inside the primitives `through`, in order of execution.

    It looks into neither a wanted equation nor a loop's test. `cache` is keyed by a jaxpr's `id`.
    """
    cache = {} if cache is None else cache
    for position, eqn in enumerate(open_jaxpr(jaxpr).eqns):
        if is_wanted(eqn):
            yield (EqnPathStep(eqn, position),)
        elif eqn.primitive.name in through:
            bodies = [*enumerate(bodies_of(eqn))]
            for index, (_, body) in bodies[-1:] if eqn.primitive.name in LOOPS else bodies:
                if id(body) not in cache:
                    cache[id(body)] = [*eqn_paths_to(body, is_wanted, cache, through)]
                yield from ((EqnPathStep(eqn, position, index), *rest) for rest in cache[id(body)])
