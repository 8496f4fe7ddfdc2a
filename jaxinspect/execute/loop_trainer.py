"""A training step that is the body of a loop inside a recorded function."""

import math
from bisect import bisect_left, bisect_right
from collections.abc import Iterator, Mapping, Sequence
from functools import cached_property
from itertools import accumulate
from typing import Any, NamedTuple

import numpy as np

from ..jaxpr import jaxprs
from ..jaxpr.bodies import bodies_of
from ..jaxpr.jaxprs import Jaxpr
from ..model import Location, Node
from ..model.primitives import LOOPS
from .frames import Frame, UnavailableError
from .recorded_trainer import RecordedTrainer
from .shards import DebuggerFrame
from .trainers import Place, TrainingStep
from .training import TrainingGraph, carried_by
from .update_sites import updating_node


class _Stretch(NamedTuple):
    """Steps in a row, in loops of known lengths."""

    call: int
    outer_steps: tuple[int, ...]
    lengths: tuple[int, ...]
    """Those of the rest of the path."""


class LoopTrainer:
    """A step that is the body of a loop. Steps count on through the loops around it, and calls."""

    def __init__(self, outer: RecordedTrainer, path: Sequence[Node], calls: Sequence[int]) -> None:
        """`path` is that of `training_loop`, and `calls` are steps of `outer`."""
        self._outer, self._path, self._calls, self._node = outer, path, calls, path[-1]
        self._graph, self.trace = outer.training.graph, outer.trace
        self.is_rewritten = outer.is_rewritten
        self.training = TrainingGraph(self._graph, self._node.bodies[-1], self.updates())
        self._lengths: list[int] = []
        """Those of the nodes of the path that lie inside all of its while loops."""
        self._jaxpr: Jaxpr = outer.jaxpr
        body = self._graph.body
        for node in path:
            eqn = jaxprs.open_jaxpr(self._jaxpr).eqns[body.nodes.index(node)]
            length = eqn.params["length"] if node.op == "scan" else 1
            self._lengths = [] if node.op == "while" else [*self._lengths, length]
            body, self._jaxpr = node.bodies[-1], bodies_of(eqn)[-1][1]
        self._varying = path[: len(path) - len(self._lengths)]
        self.steps_per_call = None if self._varying else math.prod(self._lengths)
        """None if it takes a replay to count them."""
        self._open: dict[int, Frame] = {}
        """The frame of the latest call, whose loops remember where they have been."""

    @cached_property
    def _stretches(self) -> list[_Stretch]:
        if not self._varying:
            return [_Stretch(call, (), (*self._lengths,)) for call in self._calls]
        return [x for call in self._calls for x in self._counted(call, self._frame_of(call), ())]

    def _counted(self, call: int, frame: Frame, steps: tuple[int, ...]) -> Iterator[_Stretch]:
        node = self._varying[len(steps)]
        count = frame.loop(node).length if node.op in LOOPS else 1
        if node is self._varying[-1]:
            yield _Stretch(call, steps, (count, *self._lengths))
            return
        for step in range(count):
            yield from self._counted(call, frame.enter(node, step), (*steps, step))

    @cached_property
    def _starts(self) -> list[int]:
        return [0, *accumulate(math.prod(x.lengths) for x in self._stretches)]

    def steps_before(self, call: int) -> int:
        """How many steps its earlier calls take."""
        return self._starts[bisect_left(self._stretches, call, key=lambda x: x.call)]

    def place(self, number: int) -> Place:
        index = bisect_right(self._starts, number) - 1
        call, outer_steps, lengths = self._stretches[index]
        steps = *outer_steps, *map(int, np.unravel_index(number - self._starts[index], lengths))
        pairs = zip(self._path, steps, strict=True)
        return Place(call, {x.id: step for x, step in pairs if x.op in LOOPS})

    def fits(self, number: int) -> bool:
        return True

    def continues(self, number: int) -> bool:
        call = self.place(number).call
        return self.place(number + 1).call == call or self._outer.continues(call)

    def _frame_of(self, call: int) -> Frame:
        if call not in self._open:
            self._open.clear()
            self._open[call] = self._outer.frame(next(self._outer.steps([call])))
        return self._open[call]

    def steps(self, numbers: Sequence[int]) -> Iterator[TrainingStep]:
        for number in numbers:
            call, steps = self.place(number)
            frame = self._frame_of(call)
            for node in self._path[:-1]:
                if not frame.steps(node):
                    raise UnavailableError("a loop that a replay cannot enter")
                frame = frame.enter(node, steps.get(node.id, 0))
            yield TrainingStep(number, frame.loop(self._node).inputs_at(steps[self._node.id]))

    def parameters_after(self, step: TrainingStep, frame: Frame) -> Mapping[int, Any]:
        outputs, updates = self.training.body.outputs, self.updates()
        positions = (x.position for x in self.training.parameters)
        return {n: frame.value(outputs[updates[n]]) for n in positions if n in updates}

    def frame(self, step: TrainingStep) -> Frame:
        return DebuggerFrame.of(
            self.training.body, self._jaxpr, step.inputs, {}, self._outer.context
        )

    def updates(self) -> Mapping[int, int]:
        return carried_by(self._node)

    def update_site(self, position: int) -> tuple[Location | None, Node | None]:
        updated = self.training.body.outputs[self.updates()[position]]
        node = updating_node(self._graph.nodes, updated) or self._node
        return node.location, node
