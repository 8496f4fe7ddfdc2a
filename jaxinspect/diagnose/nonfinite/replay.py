"""Hunts a bad result through its own run, and through the earlier ones that fed it."""

from collections.abc import Iterator
from contextlib import suppress
from dataclasses import replace
from typing import Any

import numpy as np

from ...execute.frames import Frame, UnavailableError
from ...execute.runs import NotReplayableError, Run, Runs
from ...model import Location, Trace
from ...model.progress import Progress
from ...recorder.entries import Entry
from . import elements, places
from .hunt import Source, Spot, hunt, is_nonfinite
from .restoring import Restorer
from .results import BadResult
from .verdicts import Trail


class Replay:
    """The runs that a hunt can pass through."""

    def __init__(self, runs: Runs, progress: Progress) -> None:
        self._runs = runs
        entries = runs.journal.entries()
        self._order = {entry: number for number, entry in enumerate(entries)}
        self._makers: dict[int, Entry] = {}
        for entry in entries:
            taken: set[int] = set()
            for operation in entry.operations:
                taken.update(map(id, operation.args))
                made = entry.results() if entry.is_call else operation.results
                for array in made:
                    if id(array) not in taken:
                        self._makers.setdefault(id(array), entry)
        self._restorer = Restorer(runs, self._makers, progress)
        self._frames: dict[Entry, tuple[Run, Frame]] = {}
        self._entries: dict[Run, Entry] = {}

    def entry_of(self, trace: Trace, origin: Run, result: BadResult) -> Entry | None:
        return next((x for x in (self._entries[origin], result.entry) if x.trace is trace), None)

    def _open(self, entry: Entry) -> tuple[Run, Frame]:
        if entry not in self._frames:
            run = self._restorer.restored(self._runs.run_of(entry))
            self._frames[entry], self._entries[run] = (run, run.frame()), entry
        return self._frames[entry]

    def trail_of(self, result: BadResult, lanes: places.Lanes) -> Trail:
        """It raises `NotReplayableError`."""
        run, frame = self._open(result.entry)
        try:
            source, is_backward = self._source_of(_start(run, frame, result))
        except UnavailableError as error:
            remedy = (
                "Diagnose the part after it by hand: `jaxinspect.inspect(f, *args).diagnose()`."
            )
            reason = f"the result depends on {error.cause}"
            raise NotReplayableError(run.name, reason, remedy) from None
        entry = self._entries[source.spot.outermost.run]
        calls = entry.series.count if entry.trace else 1
        return Trail(source, result.name, is_backward, lanes, calls)

    def _source_of(self, start: Spot) -> tuple[Source, bool]:
        """A bad gradient is the forward pass's fault whenever the loss is bad too."""
        source = self._hunt(start)
        backward = (
            x
            for x in source.spot.onward()
            if x.node and x.node.phase == "backward" and not x.holder
        )
        if (first := next(backward, None)) is None:
            return source, False
        loss = _loss_before(first)
        if loss and (index := elements.first_index(is_nonfinite(loss.array))) is not None:
            return self._hunt(replace(loss, index=index, after=first)), False
        return source, source.kind != "argument"

    def _hunt(self, start: Spot) -> Source:
        """A NaN in the user's function stalls a solver, which then makes one of its own."""
        source = hunt(start, self._earlier)
        for stalled in _stalled_before(source.spot) if source.kind == "made" else ():
            with suppress(UnavailableError):
                cause = hunt(stalled, self._earlier)
                if cause.kind == "made" and _line_of(cause.spot) != _line_of(source.spot):
                    return cause
        return source

    def _earlier(self, later: Run, array: Any) -> Spot | None:
        given = zip(later.inputs, self._runs.run_of(self._entries[later]).inputs, strict=True)
        array = next((original for x, original in given if x is array), array)
        entry = self._makers.get(id(array))
        if entry is None or self._order[entry] >= self._order[self._entries[later]]:
            return None
        try:
            run, frame = self._open(entry)
        except NotReplayableError:
            return None
        value = run.value_of(array)
        return Spot(run, frame, value, ()) if value else None


def _start(run: Run, frame: Frame, result: BadResult) -> Spot:
    spot = Spot(run, frame, result.value, result.index)
    if is_nonfinite(spot.number):
        return spot
    if (index := elements.first_index(is_nonfinite(spot.array))) is not None:
        return replace(spot, index=index)
    raise NotReplayableError(
        run.name,
        "one operation at a time, it does not reproduce the fault, and gives finite values",
        "Compiled as a whole, it rounds differently. Look for values at the very edge of a "
        "function's domain, and clip them.",
    )


def _line_of(spot: Spot) -> Location | None:
    return spot.node.location if spot.node else None


def _stalled_before(spot: Spot) -> Iterator[Spot]:
    """The NaNs left by earlier while loops of the same call into JAX or a library."""
    frame, node = spot.frame, spot.node
    assert node
    for loop in frame.body.nodes[: frame.body.nodes.index(node)]:
        if loop.op == "while" and loop.location == node.location:
            for value in loop.outputs:
                left = spot.before(frame, value, ())
                if (
                    value.type.is_inexact
                    and (at := elements.first_index(np.isnan(left.array))) is not None
                ):
                    yield replace(left, index=at)


def _loss_before(spot: Spot) -> Spot | None:
    """The result of the forward pass that goes with a spot of a backward one."""
    frame, node = spot.frame, spot.node
    assert node
    for outer, holder, _ in places.holders(frame):
        if holder.phase == "backward":
            frame, node = outer, holder
    forward = (x for x in reversed(frame.body.nodes) if x.id < node.id and x.phase == "forward")
    for candidate in forward:
        if values := [x for x in candidate.outputs if x.has_gradient and not candidate.role]:
            return Spot(spot.run, frame, min(values, key=lambda x: len(x.shape)), ())
    return None
