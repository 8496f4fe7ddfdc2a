"""Follows a bad result back through its own run, and through the earlier runs that fed it."""

from collections import Counter
from collections.abc import Iterator, Sequence
from contextlib import suppress
from dataclasses import replace
from typing import Any

import numpy as np

from ...execute.frames import Frame, UnavailableError, descend
from ...execute.runs import NotReplayableError, Run, Runs
from ...hooks import executables
from ...jaxpr.paths import EqnPath
from ...model import Location, Node
from ...model.progress import Progress
from ...recorder.entries import RunEntry, Series, readable
from ...replay.plans import OutOfReachError
from ..locations import eqn_path_within
from . import elements
from .elements import ElementIndex
from .report import Provenance
from .results import BadResult, ResultName
from .search import BatchSizes, ElementRef, RootCause, holders, is_like, is_nonfinite, trace_back

_MOST_REPLAYED = 64
"""How many runs that were not kept one search may replay."""
_BY_HAND = "Diagnose the part after it by hand: `jaxinspect.inspect(f, *args).diagnose()`."
_COMPILE_INSIDE = "Compile it inside the recording, or keep its Python function alive."


class RunSearch:
    """Searches for root causes, opening each run that a search passes through once."""

    def __init__(self, runs: Runs, kept: Sequence[RunEntry], progress: Progress) -> None:
        self._runs, self._steps, self.progress = runs, runs.steps, progress
        self._kept = set(kept)
        self._frames: dict[Any, tuple[Run, Frame]] = {}
        self._entries: dict[Run, RunEntry] = {}
        self._crossed: Counter[tuple[Series, int]] = Counter()

    def _open(self, entry: RunEntry) -> tuple[Run, Frame]:
        key = (entry.series, entry.number) if entry.is_call else entry
        if key not in self._frames:
            whole = self._runs.whole(self._steps.on_contents(entry), self.progress)
            run = self._runs.plain_run_of(whole)
            self._frames[key], self._entries[run] = (run, run.frame()), whole
        return self._frames[key]

    def provenance_of(self, result: BadResult, batch_sizes: BatchSizes) -> Provenance:
        """Trace a bad result to its root cause. Raises `NotReplayableError`."""
        self._crossed.clear()
        entry = result.entry
        if entry.is_call and entry.number and not result.is_always_read:
            entry = self._beginning(entry, result.position, result.index, result.number)
        run, frame = self._open(entry)
        try:
            source, is_backward = self._source_of(_start(run, frame, result))
        except UnavailableError as error:
            remedy = _COMPILE_INSIDE if executables.is_opaque(run.jaxpr) else _BY_HAND
            reason = f"the result depends on {error.cause}"
            raise NotReplayableError(run.name, reason, remedy) from None
        return self._provenance(entry, source, result.name, is_backward, batch_sizes)

    def node_at(
        self, entry: RunEntry, eqn_path: EqnPath, steps: Sequence[int]
    ) -> tuple[Run, Frame, Node] | None:
        """Replay up to an equation, at these steps of the loops around it."""
        run, frame = self._open(entry)
        inner = None if run.is_rewritten else eqn_path_within(run, entry, eqn_path)
        reached = descend(frame, inner, lambda loop, _: steps[loop]) if inner else None
        return reached and (run, *reached)

    def provenance_from(
        self, start: ElementRef, name: ResultName, batch_sizes: BatchSizes
    ) -> Provenance:
        """For a bad element inside a run that `node_at` gave. Raises `UnavailableError`."""
        source, is_backward = self._source_of(start)
        return self._provenance(self._entries[start.run], source, name, is_backward, batch_sizes)

    def _provenance(
        self,
        entry: RunEntry,
        source: RootCause,
        name: ResultName,
        is_backward: bool,
        batch_sizes: BatchSizes,
    ) -> Provenance:
        step = entry.number if entry.trace and entry.series.count > 1 else None
        entry = self.entry_of(source.ref)
        calls = entry.series.count if entry.trace else 1
        return Provenance(source, name, is_backward, batch_sizes, calls, step)

    def entry_of(self, ref: ElementRef) -> RunEntry:
        return self._entries[ref.outermost.run]

    def takes_nan(self, entry: RunEntry) -> bool:
        """False also where the run's inputs are out of reach."""
        with suppress(NotReplayableError):
            arrays = (x for _, x in readable(self._open(entry)[0].inputs))
            return any(np.isnan(np.asarray(x)).any() for x in arrays)
        return False

    def _beginning(
        self, entry: RunEntry, position: int, index: ElementIndex, number: Any
    ) -> RunEntry:
        """Return the first call of the streak in which this element of a result has been bad."""
        test = is_like(number)
        with suppress(OutOfReachError):
            return self._steps.first_of_streak(
                entry, position, lambda x: bool(test(np.asarray(x)[index])), self.progress
            )
        return entry

    def _source_of(self, start: ElementRef) -> tuple[RootCause, bool]:
        """Return the root cause, and whether it is backward. A bad loss blames the forward pass."""
        source = self._trace_back(start)
        # The loss of a `shard_map` that is backward as a whole lies outside it.
        backward = (
            x for x in source.ref.onward() if _is_backward(x) and not _is_backward(x.holder)
        )
        if (first := next(backward, None)) is None:
            return source, False
        loss = _loss_before(first)
        if loss and (index := elements.first_index(is_nonfinite(loss.array))) is not None:
            return self._trace_back(replace(loss, index=index, after=first)), False
        return source, source.kind != "argument"

    def _trace_back(self, start: ElementRef) -> RootCause:
        """Prefer a NaN that stalled a solver to the NaN that the solver then made itself."""
        source = trace_back(start, self._earlier)
        for stalled in _stalled_before(source.ref) if source.kind == "made" else ():
            with suppress(UnavailableError):
                cause = trace_back(stalled, self._earlier)
                if cause.kind == "made" and _line_of(cause.ref) != _line_of(source.ref):
                    return cause
        return source

    def _earlier(self, ref: ElementRef, array: Any) -> ElementRef | None:
        """Find the element of an earlier run that produced an input of this one."""
        try:
            value = self._steps.value_of(self._entries[ref.run], ref.run.inputs, array)
            made = None if value is None else self._steps.maker_of(value, self.progress)
            if made is None:
                return None
            entry, operation, position = made
            if entry.is_call:
                self._crossed[entry.series, position] += 1
                if self._crossed[entry.series, position] > 1:  # The state has carried it along.
                    entry = self._beginning(entry, position, ref.index, ref.number)
            if sum(x not in self._kept for x in self._entries.values()) > _MOST_REPLAYED:
                raise OutOfReachError(f"it passes through over {_MOST_REPLAYED} earlier runs")
            run, frame = self._open(entry)
        except (OutOfReachError, NotReplayableError) as error:
            reason = str(getattr(error, "problem", error)).rstrip(".")
            raise UnavailableError(f"an earlier run ({reason})") from None
        if entry.is_call:
            return ElementRef(run, frame, run.graph.outputs[position], ())
        found = run.value_of(self._entries[run].operations[operation].results[position])
        return ElementRef(run, frame, found, ()) if found else None


def _start(run: Run, frame: Frame, result: BadResult) -> ElementRef:
    ref = ElementRef(run, frame, replace(result, run=run).value, result.index)
    if is_nonfinite(ref.number):
        return ref
    if (index := elements.first_index(is_nonfinite(ref.array))) is not None:
        return replace(ref, index=index)
    raise NotReplayableError(
        run.name,
        "one operation at a time, it does not reproduce the fault, and gives finite values",
        "Compiled as a whole, it rounds differently. Look for values at the very edge of a "
        "function's domain, and clip them.",
    )


def _is_backward(ref: ElementRef | None) -> bool:
    return bool(ref and ref.node and ref.node.phase == "backward")


def _line_of(ref: ElementRef) -> Location | None:
    return ref.node.location if ref.node else None


def _stalled_before(ref: ElementRef) -> Iterator[ElementRef]:
    """Yield the NaNs left by earlier while loops of the same call into JAX or a library."""
    frame, node = ref.frame, ref.node
    assert node
    for loop in frame.body.nodes[: frame.body.nodes.index(node)]:
        if loop.op == "while" and loop.location == node.location:
            for value in loop.outputs:
                left = ref.before(frame, value, ())
                if (
                    value.type.is_inexact
                    and (at := elements.first_index(np.isnan(left.array))) is not None
                ):
                    yield replace(left, index=at)


def _loss_before(ref: ElementRef) -> ElementRef | None:
    """Return the forward result that belongs to an element of a backward pass."""
    frame, node = ref.frame, ref.node
    assert node
    for outer, holder, _ in holders(frame):
        if holder.phase == "backward":
            frame, node = outer, holder
    forward = (x for x in reversed(frame.body.nodes) if x.id < node.id and x.phase == "forward")
    for candidate in forward:
        if values := [x for x in candidate.outputs if x.has_gradient and not candidate.role]:
            return ref.before(frame, min(values, key=lambda x: len(x.shape)), ())
    return None
