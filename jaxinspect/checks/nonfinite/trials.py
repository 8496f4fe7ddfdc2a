"""Tells a point that a search only tried, and then rejected, from a fault."""

from collections.abc import Iterator, Sequence

import numpy as np

from ...execute.runs import Run
from ...model import Call, Location, Value
from ...recorder.entries import SMALL_BYTES, Entry, nbytes, readable, strong
from ..python.fates import fate_of
from .elements import is_finite

_MOST_TRIALS = 64
"""In a row, before one is finite."""


def is_rejected_call(entry: Entry, entries: Sequence[Entry]) -> bool:
    """Whether Python branched on its result, or stepped back from it, and then got a finite one."""
    calls = [x for x in entries if x.series is entry.series]
    position = calls.index(entry)
    after = next(filter(_is_good, calls[position + 1 : position + _MOST_TRIALS]), None)
    if after is None:
        return False
    if entry.location and fate_of([entry.location]).is_branched_on:
        return True
    before = next(filter(_is_good, reversed(calls[:position])), None)
    return before is not None and _lies_between(*map(_point_of, (before, after, entry)))


def is_rejected_line(run: Run, value: Value) -> bool:
    """The same for loose operations, which no function holds."""
    node = run.graph.nodes[value.producer or 0]
    seen = {run.values[var]: array for var, array in run.seen.items()}
    repeats = (x for x in run.graph.nodes[node.id :] if x.location == node.location)
    results = [seen.get(x.outputs[0]) for x in repeats if x.op == node.op]
    is_recovered = any(is_finite(x) for _, x in readable(results))
    return is_recovered and fate_of(_lines_to(node.call)).is_branched_on


def _lines_to(call: Call | None) -> Iterator[Location]:
    while call:
        yield from filter(None, [call.location])
        call = call.parent


def _is_good(entry: Entry) -> bool:
    results = [x for _, x in readable(entry.results())]
    return bool(results) and all(map(is_finite, results))


def _point_of(entry: Entry) -> np.ndarray:
    """Its small floating-point arguments, as one vector."""
    given = entry.operations[0].args if entry.is_call else entry.names.values()
    arrays = [np.float64(x) if type(x) is float else strong(x) for x in given]
    parts = [np.ravel(x) for _, x in readable(arrays) if nbytes(x) <= SMALL_BYTES]
    return np.concatenate([np.zeros(0), *parts]).real


def _lies_between(start: np.ndarray, middle: np.ndarray, end: np.ndarray) -> bool:
    """On a line, any three points may. So at least two numbers must have moved."""
    if not start.shape == middle.shape == end.shape or np.count_nonzero(end - start) < 2:
        return False
    whole, part = end - start, middle - start
    share = part @ whole / (whole @ whole)
    off_line = np.linalg.norm(part - share * whole)
    return bool(0 < share < 1 and off_line <= 1e-3 * np.linalg.norm(part))
