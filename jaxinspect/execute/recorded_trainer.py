"""A training step that is a recorded function."""

from collections.abc import Iterator, Mapping, Sequence
from contextlib import suppress
from dataclasses import replace
from functools import cached_property, partial
from itertools import chain, compress, islice
from typing import Any

import numpy as np

from ..model import Location, Node, Trace, Value
from ..model.progress import Progress
from ..recorder.entries import RecordedFunction
from ..replay.plans import LoggedOperation, OutOfReachError
from ..replay.replayer import Wanted
from ..replay.steps import MOST_TURNS
from .frames import Frame
from .runs import Runs
from .shards import DebuggerFrame
from .trainers import Place, TrainingStep
from .training import TrainingGraph
from .update_sites import site_of_value, updating_node

_MOST_ACCUMULATED = 64
"""How many calls may lie between two updates."""
_REPLAYING = "Replaying the steps"
_Pair = tuple[LoggedOperation, LoggedOperation]


class RecordedTrainer:
    """A jitted step that a Python loop called, replayed from the recording."""

    def __init__(self, runs: Runs, function: RecordedFunction, progress: Progress) -> None:
        """It raises `OutOfReachError`."""
        self._runs, self._steps, self._progress = runs, runs.steps, progress
        series = function.series
        rows = self._steps.rows(function)
        self._indices = self._indices_of(variants_of(function))
        last = self._steps.at(series, int(rows.steps[-1]))
        self._run = runs.plain_run_of(self._steps.on_contents(last))
        self.jaxpr, self.context = self._run.jaxpr, self._run.context
        self.function, self.is_rewritten = function, self._run.is_rewritten
        same = [x for x in series.functions if x is function or _shapes(x) == _shapes(function)]
        self._takers = self._indices_of(same)
        self.numbers = [*self._takers]
        """The steps whose arguments have the shapes of this function's."""
        self._takers |= self._indices
        graph = self._run.graph
        self._arrays, self._array_results = map(_float_arrays, (graph.inputs, graph.outputs))
        pair, self.turns = self._find_pair()
        """How many models take turns in it."""
        self._pair = pair
        fed_back, replaced = (self._fed_back(pair), _replaced(pair)) if pair else ([], [])
        self.training = TrainingGraph(graph, graph.body, fed_back, replaced)
        self.trace: Trace | None = function.trace
        self._later: Iterator[list[Any]] = iter(())
        self._positions = [x.position for x in self.training.parameters]

    def _indices_of(self, functions: Sequence[RecordedFunction]) -> dict[int, int]:
        rows = map(self._steps.rows, functions)
        pairs = (zip(x.steps.tolist(), x.indices.tolist(), strict=True) for x in rows)
        return dict(sorted(chain.from_iterable(pairs)))

    def place(self, number: int) -> Place:
        return Place(number, {})

    def fits(self, number: int) -> bool:
        return number in self.numbers

    def continues(self, number: int) -> bool:
        if not self._has(number + self.turns):
            return True
        if self.training.guessed_updates:
            return bool(self._equal_results(number))
        fed_back = self._fed_back((self._logged(number), self._logged(number + self.turns)))
        return not {*fed_back}.isdisjoint(self.training.trained)

    def _has(self, step: int) -> bool:
        return step in self._indices

    def _logged(self, step: int) -> LoggedOperation:
        return self._steps.log.as_pure(self._takers[step])

    def _next(self, step: int) -> int | None:
        """The step that goes on with this one's arrays. Other models' may come in between."""
        # A key may be passed from each model's step to the next one's.
        made = self._array_results if self._has(step) else None
        for later in (x for x in range(step + 1, step + 1 + MOST_TURNS) if x in self._takers):
            fed = self._steps.log.fed_by(self._logged(later).index, self._logged(step).index, made)
            if any(fed[n] for n in self._arrays if n < len(fed)):
                return later
        return None

    def steps(self, numbers: Sequence[int]) -> Iterator[TrainingStep]:
        replays: list[list[Wanted]] = []
        for number in numbers:
            logged = self._logged(number)
            # A replay cannot go back, and a model's next turn lies past those of the others.
            if not replays or logged.index < replays[-1][-1][0]:
                replays.append([])
            replays[-1] += [(logged.index, logged.arguments), self._next_parameters(number)]
        found = (x for y in replays for x in self._steps.replay(y, self._progress, _REPLAYING))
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

        The last step has no successor, so updates that are not among its results are taken to be at
        the same offsets as those of the step before.
        """
        now = self._logged(step)
        with suppress(OutOfReachError):
            if (following := self._next_with_parameters(step)) is not None:
                later = self._logged(following)
                return later.index, [later.arguments[n] for n in self._positions]
            if self._has(step) and (updates := self.updates()).keys() >= {*self._positions}:
                return now.index, [now.results[updates[n]] for n in self._positions]
            if self._has(step - self.turns) and not self.training.guessed_updates:
                before = self._logged(step - self.turns)
                shift = now.results.start - before.results.start
                values = [now.arguments[n] for n in self._positions]
                makers = [self._steps.log.maker_of(x) for x in values]
                moved = [
                    x + shift * (y is not None and y.index >= before.index)
                    for x, y in zip(values, makers, strict=True)
                ]
                again = [self._steps.log.maker_of(x) for x in moved]
                if _signatures(makers) == _signatures(again):
                    return max([now.index, *(x.index for x in again if x)]), moved
        return now.index, []

    def _next_with_parameters(self, step: int) -> int | None:
        if step + 1 in self._takers:
            now, later = self._logged(step).arguments, self._logged(step + 1).arguments
            is_microbatch = all(now[n] == later[n] for n in self._positions)
            if is_microbatch or self.training.guessed_updates or not self._arrays:
                return step + 1
        return self._next(step)

    def frame(self, step: TrainingStep) -> Frame:
        index = self._takers[step.number]
        answers = self._runs.call_buffer.callback_results.during(index, index)
        run = replace(self._run, inputs=step.inputs, answers=answers, known_graph=self._run.graph)
        return run.frame(DebuggerFrame)

    def _find_pair(self) -> tuple[_Pair | None, int]:
        """Two late steps of one model, and how far apart they are.

        If gradients are accumulated, there is an update in between.
        """
        late = ((x, self._next(x) or x + 1) for x in reversed(self._indices))
        found = islice((x for x in late if x[1] in self._takers), _MOST_ACCUMULATED)
        pairs = (((self._logged(x), self._logged(y)), y - x) for x, y in found)
        return max(pairs, key=lambda x: (self._count_updated(x[0]), -x[1]), default=(None, 1))

    def _count_updated(self, pair: _Pair) -> tuple[int, int]:
        sources = self._sources(pair)
        updated = sum(sources[n] != pair[0].arguments[n] for n in self._fed_back(pair))
        return updated, len(_replaced(pair))

    def _sources(self, pair: _Pair) -> list[int]:
        return self._steps.log.sources_of(pair[1].index, pair[0].index)

    def _fed_back(self, pair: _Pair) -> list[int]:
        return [n for n, x in enumerate(self._steps.log.fed_by(pair[1].index, pair[0].index)) if x]

    def updates(self) -> Mapping[int, int]:
        if self._pair is None:
            return {}
        results, sources = self._pair[0].results, self._sources(self._pair)
        logged = {n: results.index(x) for n, x in enumerate(sources) if x in results}
        return logged | self._updates_through_host if self.training.guessed_updates else logged

    @cached_property
    def _updates_through_host(self) -> dict[int, int]:
        steps = [x for x in self._indices if self._has(x + 1)]
        for step in (*steps[:1], *steps[-1:]):  # Late results may all be NaN, and so all equal.
            with suppress(OutOfReachError):
                return self._equal_results(step)
        return {}

    def _equal_results(self, step: int) -> dict[int, int]:
        """The log loses an array that passes through NumPy, but it comes back with equal values."""
        now, later = self._logged(step), self._logged(step + 1)
        guessed = self.training.guessed_updates
        pairs = [(n, x) for n in guessed if later.arguments[n] < 0 for x in guessed[n]]
        if not pairs:
            return {}
        made = now.index, [now.results[x] for _, x in pairs]
        taken = later.index, [later.arguments[n] for n, _ in pairs]
        groups = self._steps.replay([made, taken], self._progress, _REPLAYING)
        results, arguments = ([*map(np.array, x)] for x in groups)
        is_equal = map(partial(np.array_equal, equal_nan=True), results, arguments)
        return dict(compress(pairs, is_equal))

    def update_site(self, position: int) -> tuple[Location | None, Node | None]:
        if (result := self.updates().get(position)) is not None:
            node = updating_node(self._run.graph.nodes, self.training.body.outputs[result])
            return node.location if node else self._run.location, node
        pair = self._pair
        assert pair  # Else no parameter would be known to be trained.
        site = site_of_value(self._runs, self._sources(pair)[position], self._progress)
        return site or self._run.location, None


def _float_arrays(values: Sequence[Value]) -> set[int]:
    return {n for n, x in enumerate(values) if x.shape and x.type.is_inexact}


def _signatures(operations: Sequence[LoggedOperation | None]) -> list[object]:
    return [x and x.kernel.signature for x in operations]


def _replaced(pair: _Pair) -> list[int]:
    arguments = zip(pair[0].arguments, pair[1].arguments, strict=True)
    return [n for n, (old, new) in enumerate(arguments) if old != new]


def variants_of(function: RecordedFunction) -> list[RecordedFunction]:
    """The executables of one step, such as those for weak types or for a short batch."""
    return [x for x in function.series.functions if _arity(x) == _arity(function)]


def _arity(function: RecordedFunction) -> tuple[int, int] | None:
    kernel = function.kernel
    return (kernel.argument_count, kernel.result_count) if kernel else None


def _shapes(function: RecordedFunction) -> object:
    graph = function.trace.graph
    return [(x.shape, x.dtype) for x in graph.inputs] if graph and function.kernel else function
