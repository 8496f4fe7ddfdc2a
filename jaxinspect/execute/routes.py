"""The way from the top of a jaxpr to an equation nested in it."""

from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

from ..jaxpr import jaxprs
from ..jaxpr.bodies import bodies_of
from ..jaxpr.interpreter import REBUILDABLE
from ..jaxpr.jaxprs import Equation, Jaxpr
from ..model import Node
from ..model.primitives import LOOPS
from .frames import Frame


class Turn(NamedTuple):
    eqn: Equation
    position: int
    """Among the equations of its jaxpr."""
    body: int | None = None
    """Which of its bodies the route goes on into."""


Route = tuple[Turn, ...]


def routes_to(
    jaxpr: Jaxpr, is_wanted: Callable[[Equation], bool], known: dict[int, Any] | None = None
) -> Iterator[Route]:
    """In order of execution. It looks into neither a wanted equation nor a loop's test."""
    known = {} if known is None else known
    for position, eqn in enumerate(jaxprs.open_jaxpr(jaxpr).eqns):
        if is_wanted(eqn):
            yield (Turn(eqn, position),)
        elif eqn.primitive.name in REBUILDABLE:
            for index, (name, body) in enumerate(bodies_of(eqn)):
                if id(body) not in known:
                    known[id(body)] = [*routes_to(body, is_wanted, known)] * (name != "cond_jaxpr")
                yield from ((Turn(eqn, position, index), *rest) for rest in known[id(body)])


def descend(
    frame: Frame, route: Route, choose: Callable[[int, int], int]
) -> tuple[Frame, Node] | None:
    """The route's last node and its frame, or None if the run did not come that way.

    `choose` takes how many loops lie outside a loop, and its length, and gives the step to enter.
    """
    loops = 0
    for turn in route[:-1]:
        node = frame.body.nodes[turn.position]
        if not (steps := frame.steps(node)):
            return None
        frame = frame.enter(node, choose(loops, steps) if node.op in LOOPS else 0)
        loops += node.op in LOOPS
        if frame.body is not node.bodies[turn.body or 0]:
            return None
    return frame, frame.body.nodes[route[-1].position]
