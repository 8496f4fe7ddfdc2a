"""A NaN that reaches no result, since an `argmax` turns it into an ordinary index.

A sampler whose logits are NaN gives the same token again and again, and nothing else shows it.
"""

from collections.abc import Iterator
from contextlib import suppress
from dataclasses import replace
from typing import Any

import numpy as np

from ...execute.frames import Frame, UnavailableError
from ...execute.masks import is_hidden, may_be_unselected
from ...execute.runs import NotReplayableError, Run, Runs
from ...execute.taps import Reading, Tap, Taps
from ...hooks import tags
from ...jaxpr.paths import EqnPath
from ...model import Finding, Location, Node
from ...model.progress import Progress
from ...pysource.sites import Sites
from ...recorder.entries import RunEntry
from ..locations import EqnFrames
from ..programs import has_backward
from .elements import first_index
from .report import judge
from .results import ResultName
from .runs import RunSearch
from .search import BatchSizes, ElementRef


def nans_in_choices(
    runs: Runs, sites: Sites, batch_sizes: BatchSizes, progress: Progress
) -> Iterator[Finding]:
    search, tried = RunSearch(runs, runs.steps.kept, progress), set[Location]()
    for entry, reading, at in _readings(runs, sites, progress):
        steps = np.argwhere(reading.values & reading.ran)
        if not len(steps) or at in tried:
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
    runs: Runs, sites: Sites, progress: Progress
) -> Iterator[tuple[RunEntry, Reading, Location]]:
    """Of the user's own choices. A training step is left out, as its loss would show the NaN."""
    taps, chosen = Taps(_is_choice, may_compile=True), dict[Any, list[Tap]]()

    def line_of(eqn_path: EqnPath) -> Location | None:
        frames = EqnFrames.along(eqn_path, sites)
        marks = (tags.marks_of(x.eqn.source_info.name_stack) for x in eqn_path)
        is_own = not (frames.library or any(x.is_differentiated for x in marks))
        return frames.location if is_own else None

    for entry in runs.steps.kept:
        for operation in entry.operations:
            if (key := (id(operation.params), id(operation.source))) not in chosen:
                eqn_paths = [*filter(line_of, taps.eqn_paths(operation))]
                is_training = (
                    eqn_paths and entry.is_call and has_backward(operation.params["jaxpr"])
                )
                chosen[key] = [] if is_training else [*map(_tap, eqn_paths)]
            if chosen[key]:
                progress("Checking the scores of choices", None)
            for reading in taps.read(operation, chosen[key], entry.context):
                if at := line_of(reading.tap.eqn_path):
                    yield entry, reading, at


def _is_choice(eqn: Any) -> bool:
    return eqn.primitive.name in ("argmax", "argmin")


def _tap(eqn_path: EqnPath) -> Tap:
    return Tap(eqn_path, [0], lambda xp, scores: xp.any(scores != scores))
