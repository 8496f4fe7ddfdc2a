"""A training step that can be evaluated at any step: a recorded function, or a scan inside one."""

from collections.abc import Iterator, Mapping, Sequence
from contextlib import suppress
from dataclasses import replace
from itertools import chain, islice
from typing import Any, NamedTuple, Protocol

import numpy as np

from ..jaxpr.bodies import bodies_of
from ..model import Location, Node, Trace, Value
from ..model.progress import Progress
from ..recorder.entries import RecordedFunction
from ..replay.plans import LoggedOperation, OutOfReachError
from .frames import Frame, UnavailableError
from .runs import Run, Runs
from .shards import DebuggerFrame
from .training import TrainingGraph


class TrainingStep(NamedTuple):
    number: int
    inputs: Sequence[Any]


class Trainer(Protocol):
    """A training step that can be evaluated at any step number."""

    training: TrainingGraph
    trace: Trace | None

    def steps(self, numbers: Sequence[int]) -> Iterator[TrainingStep]:
        """The inputs of these steps, in order. A step's arrays may be deleted by the next."""

    def parameters_after(self, step: TrainingStep, frame: Frame) -> Mapping[int, Any]:
        """The next step's parameters, by position. Call it last: it may delete the inputs."""

    def frame(self, step: TrainingStep) -> Frame: ...

    def updates(self) -> Mapping[int, int]:
        """For each input that the step itself replaces, the position of the result that does."""

    def update_site(self, position: int) -> tuple[Location | None, Node | None]:
        """Where a parameter gets its next value. The node is None outside the step's own graph."""


class RecordedTrainer:
    """A jitted step that a Python loop called, replayed from the recording."""

    def __init__(self, runs: Runs, function: RecordedFunction, progress: Progress) -> None:
        """It raises `OutOfReachError`."""
        self._runs, self._steps, self._progress = runs, runs.steps, progress
        series = function.series
        rows = self._steps.rows(function)
        # A first step with weak types, or a short batch, is another executable of the same step.
        alike = [self._steps.rows(x) for x in series.functions if _arity(x) == _arity(function)]
        pairs = (zip(x.steps.tolist(), x.indices.tolist(), strict=True) for x in alike)
        self._indices = dict(sorted(chain.from_iterable(pairs)))
        self._run = runs.run_of(self._steps.at(series, int(rows.steps[-1])))
        pair = self._pair()
        is_fed = self._steps.log.fed_by(pair[1].index, pair[0].index) if pair else ()
        fed_back = [n for n, x in enumerate(is_fed) if x]
        self.training = TrainingGraph(self._run.graph, self._run.graph.body, fed_back)
        self.trace: Trace | None = function.trace
        self._later: Iterator[list[Any]] = iter(())
        self._positions = [x.position for x in self.training.parameters]

    def _has(self, step: int) -> bool:
        return step in self._indices

    def _logged(self, step: int) -> LoggedOperation:
        return self._steps.log.operation(self._indices[step])

    def steps(self, numbers: Sequence[int]) -> Iterator[TrainingStep]:
        wanted = []
        for number in numbers:
            logged = self._logged(number)
            wanted += [(logged.index, logged.arguments), self._next_parameters(number)]
        found = self._steps.replay(wanted, self._progress, "Replaying the steps")
        for number in numbers:
            inputs = next(found)
            self._later = islice(found, 1)
            yield TrainingStep(number, inputs)
            del inputs
            next(self._later, None)  # In case nobody asked for the parameters after it.

    def parameters_after(self, step: TrainingStep, frame: Frame) -> Mapping[int, Any]:
        return dict(zip(self._positions, next(self._later), strict=False))

    def _next_parameters(self, step: int) -> tuple[int, list[int]]:
        """Where the log has the parameters after a step.

        The last step has no successor, so its updates are taken to be at the same offsets as those
        of the step before.
        """
        now = self._logged(step)
        with suppress(OutOfReachError):
            if self._has(step + 1):
                later = self._logged(step + 1)
                return later.index, [later.arguments[n] for n in self._positions]
            if self._has(step - 1):
                before = self._logged(step - 1)
                shift = now.results.start - before.results.start
                values = [now.arguments[n] for n in self._positions]
                makers = [self._steps.log.maker_of(x) for x in values]
                moved = [
                    x + shift * (y is not None and y.index >= before.index)
                    for x, y in zip(values, makers, strict=True)
                ]
                again = [self._steps.log.maker_of(x) for x in moved]
                if all(
                    (x and x.kernel) is (y and y.kernel) for x, y in zip(makers, again, strict=True)
                ):
                    return max([now.index, *(x.index for x in again if x)]), moved
        return now.index, []

    def frame(self, step: TrainingStep) -> Frame:
        index = self._indices[step.number]
        answers = self._runs.call_buffer.callback_results.during(index, index)
        run = replace(self._run, inputs=step.inputs, answers=answers, known_graph=self._run.graph)
        return run.frame(DebuggerFrame)

    def _pair(self) -> tuple[LoggedOperation, LoggedOperation] | None:
        """Two steps in a row, from the end of the run."""
        for step in (x for x in reversed(self._indices) if self._has(x - 1)):
            return self._logged(step - 1), self._logged(step)
        return None

    def updates(self) -> Mapping[int, int]:
        before, after = self._pair() or (None, None)
        if not (before and after):
            return {}
        return {
            n: before.results.index(x) for n, x in enumerate(after.arguments) if x in before.results
        }

    def update_site(self, position: int) -> tuple[Location | None, Node | None]:
        if (result := self.updates().get(position)) is not None:
            node = updating_node(self._run.graph.nodes, self.training.body.outputs[result])
            return node.location if node else self._run.location, node
        pair = self._pair()
        assert pair  # Else no parameter would be known to be trained.
        return site_of_value(self._runs, pair[1].arguments[position], self._progress), None


class ScanTrainer:
    """A step that is the body of a scan."""

    def __init__(self, run: Run, loop: Node) -> None:
        self._run, self._node, self._outer = run, loop, run.frame()
        self._loop = self._outer.loop(loop)
        self.training = TrainingGraph(run.graph, loop.bodies[0], self.updates())
        self.trace = run.trace

    def steps(self, numbers: Sequence[int]) -> Iterator[TrainingStep]:
        return (TrainingStep(number, self._loop.inputs_at(number)) for number in numbers)

    def parameters_after(self, step: TrainingStep, frame: Frame) -> Mapping[int, Any]:
        outputs, updates = self.training.body.outputs, self.updates()
        positions = (x.position for x in self.training.parameters)
        return {n: frame.value(outputs[updates[n]]) for n in positions if n in updates}

    def frame(self, step: TrainingStep) -> Frame:
        body = bodies_of(self._outer.equation(self._node))[0][1]
        return DebuggerFrame.of(self.training.body, body, step.inputs, {}, self._run.x64)

    def updates(self) -> Mapping[int, int]:
        body = self._node.bodies[0]
        return {body.inputs.index(start): n for n, (_, start) in enumerate(body.carries)}

    def update_site(self, position: int) -> tuple[Location | None, Node | None]:
        updated = self.training.body.outputs[self.updates()[position]]
        node = updating_node(self._run.graph.nodes, updated) or self._node
        return node.location, node


def _arity(function: RecordedFunction) -> tuple[int, int] | None:
    kernel = function.kernel
    return (kernel.argument_count, kernel.result_count) if kernel else None


def updating_node(nodes: Sequence[Node], value: Value) -> Node | None:
    """The innermost node that computes a value."""
    node = None
    while value.producer is not None:
        node = nodes[value.producer]
        body = node.bodies[-1] if node.bodies else None
        if body is None and node.location is None and len(node.inputs) == 1:
            value = node.inputs[0]  # JAX's own, such as the axis that pmap puts back.
            continue
        if body is None or len(body.outputs) != len(node.outputs) or not body.nodes:
            break
        if all(x.location in (node.location, None) for x in body.nodes):
            break
        value = body.outputs[node.outputs.index(value)]
    return node


def site_of_value(runs: Runs, value: int, progress: Progress) -> Location | None:
    """The user's line that made a value of the log."""
    if (made := runs.steps.maker_of(value, progress)) is None:
        return None
    entry, operation, position = made
    run = runs.run_of(entry)
    found = (
        run.graph.outputs[position]
        if entry.is_call
        else run.value_of(entry.operations[operation].results[position])
    )
    node = found and updating_node(run.graph.nodes, found)
    return (node.location if node else None) or entry.location


def value_in(frame: Frame, holders: Sequence[Node], value: Value) -> np.ndarray | None:
    """A value inside `holders`, with loops at their last step. None if it cannot be computed.

    Inside `shard_map` it has a leading axis for each mapped axis of the mesh.
    """
    for node in holders:
        count = frame.steps(node)
        if not count or (frame := frame.enter(node, count - 1)).body is not node.bodies[-1]:
            return None
    try:
        return np.asarray(frame.value(value))
    except UnavailableError:
        return None
