"""Finds a draw in the graph of its run, with all that is made from it."""

from collections.abc import Iterator

from ...execute.runs import Run
from ...model import Body, Node, Value
from ...transforms.dependence import spread
from ..places import route_within
from .uses import Use


def drawn_by(use: Use, run: Run) -> Value | None:
    route = route_within(run, use.entry, use.route)
    if route is None or run.graph.dropped:
        return None
    body = run.graph.body
    for turn in route[:-1]:
        body = body.nodes[turn.position].bodies[turn.body or 0]
    return body.nodes[route[-1].position].outputs[0]


def made_from(value: Value, top: Body) -> set[Value]:
    """`spread` enters only the bodies that take a marked value, so it starts inside each."""
    marked = {value}
    for body, holder in bodies_within(top):
        spread(body, marked)
        if holder:
            pairs = zip(body.outputs, holder.outputs, strict=False)
            marked.update(outer for inner, outer in pairs if inner in marked)
    return marked


def bodies_within(body: Body, holder: Node | None = None) -> Iterator[tuple[Body, Node | None]]:
    """Each with its holder, the inner ones first."""
    for node in body.nodes:
        for inner in node.bodies:
            yield from bodies_within(inner, node)
    yield body, holder
