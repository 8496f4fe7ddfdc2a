"""Follows one element of a result back to where it was made.

Going backward, by element, never meets a value that is masked on the way to the result.
"""

from collections.abc import Callable, Iterator
from dataclasses import dataclass, replace
from typing import Any, Literal

import jax
import numpy as np

from ...execute.frames import LOOPS, Frame, UnavailableError
from ...execute.loops import Loop
from ...execute.runs import Run
from ...jaxpr.expanding import expanded
from ...model import Node, Value
from . import elements
from .elements import Index, Test

_MOST_STEPS = 50_000
_PATIENCE = 300
"""The further steps spent on seeking one that was made, once one that was given has been found."""


@dataclass(frozen=True)
class Spot:
    """One element of one value, and the spot that it flows into."""

    run: Run
    frame: Frame
    value: Value
    index: Index
    after: "Spot | None" = None
    holder: "Spot | None" = None
    """In a run that stands for a `shard_map` or a kernel, the result of that equation."""

    @property
    def outermost(self) -> "Spot":
        """Itself, or the spot of a real run that holds it."""
        return self.holder.outermost if self.holder else self

    @property
    def node(self) -> Node | None:
        return self.frame.producer(self.value)

    @property
    def array(self) -> Any:
        return np.asarray(self.frame.value(self.value))

    @property
    def number(self) -> Any:
        return self.array[self.index]

    def onward(self) -> Iterator["Spot"]:
        spot: Spot | None = self
        while spot:
            yield spot
            spot = spot.after

    def before(self, frame: Frame, value: Value, index: Index) -> "Spot":
        return Spot(self.run, frame, value, index, self, self.holder)

    def __repr__(self) -> str:
        return f"<Spot {self.value}{list(self.index)}>"


@dataclass(frozen=True)
class Source:
    """Where a trail ends."""

    spot: Spot
    kind: Literal["made", "written", "argument", "returned"]
    """By an operation, as a constant, in an input that no kept run made, or by a callback."""
    cause: str = ""


Earlier = Callable[[Spot, Any], Spot | None]
"""Finds the place in an earlier run where an input of this one was made."""


def is_nonfinite(array: Any) -> Any:
    return ~np.isfinite(array)


def is_like(number: Any) -> Test:
    return np.isnan if np.isnan(number) else lambda array: array == number


def hunt(start: Spot, earlier: Earlier, tests: tuple[Test, ...] = (np.isnan, np.isinf)) -> Source:
    """The source of an element. Of several, one that was made is preferred.

    It raises `UnavailableError` where a replay cannot follow.
    """
    pending, seen = [start], set()
    given: Source | None = None
    steps = _MOST_STEPS
    while pending and steps:
        spot, steps = pending.pop(), steps - 1
        if (key := (spot.run, spot.frame.place, spot.value, spot.index)) in seen:
            continue
        seen.add(key)
        found = step_back(spot, earlier, tests)
        if isinstance(found, list):
            pending += reversed(found)
        elif found.kind in ("made", "returned"):
            return found
        elif given is None:
            given, steps = found, min(steps, _PATIENCE)
    if given is None:
        raise UnavailableError(f"a chain of over {_MOST_STEPS:,} operations")
    return given


def step_back(spot: Spot, earlier: Earlier, tests: tuple[Test, ...]) -> list[Spot] | Source:
    frame, node = spot.frame, spot.node
    if node is None:
        if frame.parent is None:
            return _out_of_run(spot, earlier)
        return (
            _out_of_frame(spot, frame.parent) if spot.value in frame.body.inputs else _written(spot)
        )
    output = node.outputs.index(spot.value)
    if node.op in LOOPS:
        return _into_loop(spot, node, output)
    if frame.steps(node):
        inner = frame.enter(node)
        return [spot.before(inner, inner.body.outputs[output], spot.index)]
    operands = [frame.value(value) for value in node.inputs]
    if node.bodies and (jaxpr := expanded(frame.equation(node))):
        run = Run(spot.run.name, jaxpr, jax.device_get(operands), x64=spot.run.x64)
        inside = Spot(run, run.frame(), run.graph.outputs[output], spot.index, spot, spot)
        if any(test(inside.number) for test in tests):
            return [inside]
    regions = [*elements.regions(frame.equation(node), operands, output, spot.index)]
    for test in tests:
        hits = [(n, elements.find(operands[n], region, test)) for n, region in regions]
        if found := [spot.before(frame, node.inputs[n], at) for n, at in hits if at is not None]:
            return found
    cause = frame.obstacle(node)
    return Source(spot, "returned", cause) if cause else Source(spot, "made")


def _written(spot: Spot) -> Source:
    return Source(spot, "written")


def _out_of_run(spot: Spot, earlier: Earlier) -> list[Spot] | Source:
    array = spot.run.input_for(spot.value)
    if array is None:
        return _written(spot)
    if (holder := spot.holder) and holder.node:
        operand = holder.node.inputs[spot.frame.body.inputs.index(spot.value)]
        return [replace(holder, value=operand, index=spot.index, after=spot)]
    if made := earlier(spot, array):
        return [replace(made, index=spot.index, after=spot)]
    return Source(spot, "argument")


def _out_of_frame(spot: Spot, parent: Frame) -> list[Spot]:
    frame, node = spot.frame, spot.frame.node
    assert node
    position = frame.body.inputs.index(spot.value)
    if node.op not in LOOPS:
        return [spot.before(parent, node.inputs[position + (node.op == "cond")], spot.index)]
    loop = parent.loop(node)
    operand = loop.operand_of(position)
    if operand in loop.carried:
        return _through_carry(spot, parent, node, operand - loop.carried.start, frame.step)
    row = (loop.row_of(frame.step),) if operand >= loop.carried.stop else ()
    return [spot.before(parent, node.inputs[operand], (*row, *spot.index))]


def _into_loop(spot: Spot, node: Node, output: int) -> list[Spot]:
    loop = spot.frame.loop(node)
    if output < len(loop.carried):
        return _through_carry(spot, spot.frame, node, output, loop.length)
    inner = spot.frame.enter(node, loop.row_of(spot.index[0]))
    return [spot.before(inner, inner.body.outputs[output], spot.index[1:])]


def _through_carry(spot: Spot, frame: Frame, node: Node, carried: int, stop: int) -> list[Spot]:
    """Jump to the step that gave this element of a carry what it holds as step `stop` begins."""
    loop: Loop = frame.loop(node)
    test = is_like(spot.number)

    def holds(carry: Any) -> bool:
        return bool(test(np.asarray(carry[carried])[spot.index]))

    if stop and holds(loop.carry_at(0)):
        # A buffer may start out filled with NaN, and a step may still write one of its own.
        first = np.array(loop.carry_at(0)[carried])
        first[spot.index] = 1
        loop = loop.starting_with(carried, first)
    if not (stop and holds(loop.carry_at(stop))):
        return [spot.before(frame, node.inputs[loop.carried[carried]], spot.index)]
    inner = frame.enter(node, loop.first_step(holds, 0, stop))
    return [spot.before(inner, inner.body.outputs[carried], spot.index)]
