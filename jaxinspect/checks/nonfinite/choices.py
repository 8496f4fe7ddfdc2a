"""A NaN that reaches no result, since an `argmax` turns it into an ordinary index.

A sampler whose logits are NaN gives the same token again and again, and nothing else shows it.
"""

from collections.abc import Hashable, Iterator
from contextlib import suppress
from dataclasses import replace
from typing import Any

import numpy as np

from ...execute import allowance
from ...execute.frames import Frame, UnavailableError
from ...execute.masks import is_hidden, may_be_unselected
from ...execute.runs import NotReplayableError, Run, Runs
from ...execute.taps import Reading, Tap, Taps
from ...hooks import tags
from ...jaxpr.bodies import bodies_of
from ...jaxpr.paths import EqnPath
from ...model import Finding, Location, Node
from ...model.progress import Progress
from ...pysource.sites import Sites
from ...recorder.entries import RecordedOperation, RunEntry
from ...replay.plans import OutOfReachError
from ...replay.steps import Steps
from ..locations import EqnFrames
from ..programs import has_backward
from .elements import first_index
from .report import judge
from .results import ResultName
from .runs import RunSearch
from .search import BatchSizes, ElementRef


class ChoiceTaps(Taps):
    """Of the user's own choices. A training step is left out, as its loss would show the NaN."""

    def __init__(self, sites: Sites) -> None:
        super().__init__(lambda eqn: eqn.primitive.name in ("argmax", "argmin"), may_compile=True)
        self._sites, self._chosen = sites, dict[Hashable, list[EqnPath]]()

    def eqn_paths(self, operation: RecordedOperation) -> list[EqnPath]:
        if (key := (id(operation.params), id(operation.source))) not in self._chosen:
            own = [*filter(self.line_of, super().eqn_paths(operation))]
            is_training = own and any(has_backward(body) for _, body in bodies_of(operation))
            self._chosen[key] = [] if is_training else own
        return self._chosen[key]

    def line_of(self, eqn_path: EqnPath) -> Location | None:
        frames = EqnFrames.along(eqn_path, self._sites)
        marks = (tags.marks_of(x.eqn.source_info.name_stack) for x in eqn_path)
        is_own = not (frames.library or any(x.is_differentiated for x in marks))
        return frames.location if is_own else None


def nans_in_choices(
    runs: Runs, taps: ChoiceTaps, batch_sizes: BatchSizes, progress: Progress
) -> Iterator[Finding]:
    search, tried = RunSearch(runs, runs.steps.kept, progress), set[Location]()
    for entry, reading in _readings(runs.steps, taps, progress):
        steps, at = np.argwhere(reading.values & reading.ran), taps.line_of(reading.tap.eqn_path)
        if not (len(steps) and at) or at in tried:
            continue
        tried.add(at)
        name = ResultName(entry.trace.name if entry.trace else "", "", False, "", is_score=True)
        with suppress(NotReplayableError, UnavailableError):
            reached = search.node_at(entry, reading.tap.eqn_path, steps[0].tolist())
            if reached and (finding := _examine(search, *reached, name, batch_sizes)):
                yield replace(finding, related=finding.related | {"the choice": at})


def _examine(
    search: RunSearch, run: Run, frame: Frame, node: Node, name: ResultName, sizes: BatchSizes
) -> Finding | None:
    scores, [axis] = ElementRef(run, frame, node.inputs[0], ()), frame.equation(node).params["axes"]
    is_nan = np.isnan(scores.array)
    if (index := first_index(is_nan)) is None:
        return None
    chosen, is_spoilt = np.asarray(frame.value(node.outputs[0])), is_nan.any(axis)
    other = ((chosen + is_spoilt) % is_nan.shape[axis]).astype(chosen.dtype)
    if is_masked := is_hidden(frame, node, {node.outputs[0]: other}):
        return None  # As a sampler's choice is where the temperature is zero.
    provenance = search.provenance_from(replace(scores, index=index), name, sizes)
    if (finding := judge(provenance, 1)) is None:
        return None
    provenance.date(finding)
    finding.message += " The choice is then the index of a NaN, whatever the other scores are."
    if not is_spoilt.all() or (is_masked is None and may_be_unselected(frame, node)):
        finding.severity = "note"
        finding.message += " That is harmless if it is padding, or if it is not used."
    return finding


def _readings(
    steps: Steps, taps: ChoiceTaps, progress: Progress
) -> Iterator[tuple[RunEntry, Reading]]:
    """Of the kept runs. A NaN stays in a donated cache, so a replay restores each last call."""
    for entry in steps.kept:
        if not any(map(taps.eqn_paths, entry.operations)):
            continue
        progress("Checking the scores of choices", None)
        if entry.is_call and entry.number == entry.series.count - 1 and not allowance.is_spent():
            with suppress(OutOfReachError):
                entry = steps.restored(entry, progress)
        for operation in entry.operations:
            chosen = [Tap(x, [0], _has_nan) for x in taps.eqn_paths(operation)]
            yield from ((entry, x) for x in taps.read(operation, chosen, entry.context))


def _has_nan(xp: Any, scores: Any) -> Any:
    return xp.any(scores != scores)
