"""Which bad results only carry on a fault that has been reported."""

from collections.abc import Container, Mapping
from contextlib import suppress
from itertools import islice

import numpy as np

from ...execute.runs import Run
from ...model import Finding
from ...model.progress import Progress
from ...recorder.entries import RunEntry, Series, Way, readable
from ...replay.plans import OutOfReachError
from ...replay.steps import Steps
from .results import BadResult
from .strands import Strand, bad_inputs, results_of


class Inheritance:
    """It must be given the bad runs in order."""

    def __init__(self, steps: Steps, bad_steps: Mapping[Strand, Container[int]]) -> None:
        """`bad_steps` has those of the kept runs."""
        self._steps, self._bad_steps = steps, bad_steps
        self._spoiled: set[int] = set()
        """The `id` of each array that a reported fault may have reached."""
        self._failed: set[Strand] = set()
        self._nan_for_good: set[tuple[Series, Way]] = set()
        """The results that inherited a NaN, and have had one ever since."""
        self._broken: dict[Series, set[int]] = {}
        """For a function that went bad for good, the arguments that were not finite by then."""
        self._lasting: dict[Series, RunEntry] = {}
        """For a function with an error that lasts, the call that has it."""

    def add(self, result: BadResult, finding: Finding) -> None:
        """Take note of a fault that has been reported."""
        entry, run, strand = result.entry, result.run, result.strand
        outputs = (x for n, x in enumerate(run.outputs) if strand.has(entry.key_of(n)))
        self._spoiled.update(id(x) for x in outputs if x is not None)
        if np.isnan(result.number) or finding.severity == "error":
            self._failed.add(strand)
        if result.is_lasting and strand.last_good >= 0 and not strand.is_aside:
            self._broken.setdefault(strand.series, bad_inputs(run))
        if result.is_lasting and finding.severity == "error" and entry.is_call:
            self._lasting.setdefault(entry.series, entry)

    def came_back(self, argument: np.ndarray, taker: RunEntry, progress: Progress) -> bool:
        """True if an argument has all the NaNs of a result that a reported error has spoiled.

        The log cannot follow a state through NumPy or a file.
        """
        if not argument.shape:  # One NaN is like any other.
            return False
        nans = np.isnan(argument).ravel()
        for first in self._lasting.values():
            for number in {first.number, self._latest_before(taker, first.series) or first.number}:
                with suppress(OutOfReachError):
                    call = self._steps.with_results(self._steps.at(first.series, number), progress)
                    alike = (x for _, x in readable(call.results()) if x.size == nans.size)
                    masks = (np.isnan(np.asarray(x)).ravel() for x in alike)
                    if any(x.any() and nans[x].all() for x in masks):
                        return True
        return False

    def _latest_before(self, entry: RunEntry, series: Series) -> int | None:
        """The step of a function's last call before a run."""
        numbers, indices = self._steps.indices(series)
        count = 0 if entry.index is None else int(indices.searchsorted(entry.index))
        return int(numbers[count - 1]) if count else None

    def without(self, results: list[BadResult]) -> list[BadResult]:
        """Return the bad results of a run without those that it inherits."""
        entry, run, strand = results[0].entry, results[0].run, results[0].strand
        taken = {n for n, x in enumerate(run.inputs) if id(x) in self._spoiled}
        taken.update(n for x in self._failed for n in self._taken_from_bad_run(results[0], x))
        if entry.series in self._broken:  # Its results may come back by NumPy, unseen by the log.
            taken |= bad_inputs(run) - self._broken[entry.series]
        reached = _reached_from(run, taken)
        reached.update(x.position for x in results if (entry.series, x.way) in self._nan_for_good)
        self._spoiled.update(id(x) for n in reached if (x := run.outputs[n]) is not None)
        nans = [x for x in results if x.position in reached and np.isnan(x.number)]
        if entry.trace and any(x.is_lasting for x in nans):
            self._failed.add(strand)
            self._nan_for_good.update((entry.series, x.way) for x in nans if x.is_bad_from_here_on)
        return [x for x in results if x.position not in reached]

    def _taken_from_bad_run(self, result: BadResult, failed: Strand) -> list[int]:
        """Return the inputs of a run that come of the latest call to feed it, if that was bad."""
        entry, run, steps = result.entry, result.run, self._steps
        if (latest := self._latest_before(entry, failed.series)) is None:
            return []
        calls = steps.calls_near(failed.series, latest, -1)
        near = [*islice(calls, 1 if failed.is_aside else None)]
        if not any(self._was_bad(failed, x) for x in near):
            return []
        maker = next((x for x in near if steps.taken_from(x, entry)), None)
        if not (maker and self._was_bad(failed, maker)):
            return []
        own = [n for n in range(len(maker.results())) if failed.has(maker.key_of(n))]
        fed = steps.taken_from(maker, entry, own)
        if not fed or (entry.is_call and maker.is_call):
            return fed
        # Outside jit, the log does not say which array that is.
        return [*bad_inputs(run)] if failed.asides else [*range(len(run.inputs))]

    def _was_bad(self, strand: Strand, call: RunEntry) -> bool:
        if call.number > strand.last_good or call.number in self._bad_steps[strand]:
            return True
        # Of a call that was not kept, the scalars are known.
        nans = (n for n, x in readable(call.results()) if not x.shape and np.isnan(np.asarray(x)))
        own = (n for n in nans if strand.has(call.key_of(n)))
        return any(call.function and not call.function.may_be_meant(n, True) for n in own)


def _reached_from(run: Run, inputs: set[int]) -> set[int]:
    if inputs and (run.jaxpr.effects or run.graph.dropped):  # As by way of a mutable array.
        return {*range(len(run.outputs))}
    return results_of(run, [*filter(None, (run.input_values[n] for n in inputs))])
