"""Cuts some nodes out of a run, as a function of the values that reached them."""

from collections.abc import Sequence
from contextlib import suppress
from dataclasses import dataclass, field
from typing import Any

from ..execute.frames import Frame, UnavailableError
from ..execute.runs import NotReplayableError, Run
from ..jaxpr import building, jaxprs
from ..jaxpr.bodies import bodies_of
from ..jaxpr.jaxprs import ClosedJaxpr, Literal
from ..model import Body, Node, Value
from ..model.primitives import LOOPS


@dataclass(frozen=True)
class Part:
    jaxpr: ClosedJaxpr
    nodes: Sequence[Node]
    """One for each equation at its top level."""
    inputs: Sequence[Any]
    """None for a value that is not known."""
    notes: list[str] = field(default_factory=list)


def part_of(run: Run, numbers: Sequence[int]) -> Part:
    """Cut nodes out of a run, as a jaxpr with the values that reached them.

    The nodes are taken from the innermost body that has them all.
    """
    wanted, body, jaxpr = set(numbers), run.graph.body, jaxprs.open_jaxpr(run.jaxpr)
    if not all(0 <= number < len(run.graph.nodes) for number in wanted):
        raise IndexError(f"{run.name} has nodes 0 to {len(run.graph.nodes) - 1} only.")
    frame, notes = None, []
    with suppress(NotReplayableError):
        frame = run.frame()
    while not (chosen := [index for index, x in enumerate(body.nodes) if x.id in wanted]):
        first = min(wanted)
        place = max(index for index, node in enumerate(body.nodes) if node.id < first)
        holder = body.nodes[place]
        which = max(n for n, x in enumerate(holder.bodies) if x.nodes and x.nodes[0].id <= first)
        body = holder.bodies[which]
        jaxpr = jaxprs.open_jaxpr(bodies_of(jaxpr.eqns[place])[which][1])
        frame = frame and _entered(frame, holder, body)
        if holder.op in LOOPS:
            notes.append(f"This is one step of the loop at {holder.location}.")
    nodes, eqns = [body.nodes[x] for x in chosen], [jaxpr.eqns[x] for x in chosen]
    if len(nodes) == 1 and nodes[0].op == "accelerate":  # Else it would stay on its own device.
        inputs = [_value_in(frame, value) for value in nodes[0].inputs]
        return Part(eqns[0].params["jaxpr"], nodes[0].bodies[0].nodes, inputs, notes)
    pairs = list(zip(eqns, nodes, strict=True))
    made = {var: x for eqn, node in pairs for var, x in zip(eqn.outvars, node.outputs, strict=True)}
    read = {
        var: value
        for eqn, node in pairs
        for var, value in zip(eqn.invars, node.inputs, strict=True)
        if type(var) is not Literal and var not in made
    }
    others = set(body.nodes).difference(nodes)
    needed = {*body.outputs, *(value for node in others for value in node.inputs)}
    results = [var for var, value in made.items() if value in needed] or eqns[-1].outvars
    inputs = [_value_in(frame, value) for value in read.values()]
    return Part(building.closed_over(run.name, [*read], eqns, results), nodes, inputs, notes)


def _entered(frame: Frame, holder: Node, body: Body) -> Frame | None:
    """None for a branch that was not taken, or a body that cannot be entered."""
    inner = frame.enter(holder) if frame.steps(holder) else None
    return inner if inner and inner.body is body else None


def _value_in(frame: Frame | None, value: Value) -> Any:
    with suppress(UnavailableError):
        return frame and frame.value(value)
    return None
