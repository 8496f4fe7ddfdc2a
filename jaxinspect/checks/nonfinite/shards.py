"""Looks for a NaN in this rank's own shards of the results that lie on several ranks."""

from collections.abc import Iterator, Sequence
from typing import Any

import numpy as np

from ...execute.runs import NEEDS_ALL_RANKS, Runs
from ...model import Finding
from ...recorder.entries import key_of, readable, strong
from ...recorder.held_calls import CallEntry, Item, is_finished, series_of
from ...runtime.arrays import own_shards
from ...runtime.ranks import is_shared
from .elements import is_finite
from .results import is_guarded


def has_nan(array: Any) -> bool:
    """In the shards that this process holds. It starts no collective."""
    shards = (x for _, whole in readable([array]) for x in own_shards(whole))
    return any(not is_finite(x) and np.isnan(np.asarray(x)).any() for x in shards)


def first_nan_in_shards(runs: Runs) -> Iterator[Finding]:
    """Yield a finding for the first kept run with one. Later runs mostly inherit it."""
    items = [*filter(is_finished, runs.call_buffer.window.everything())]
    operations = (y for x in items if not isinstance(x, CallEntry) for y in x.operations)
    used = {id(x) for operation in operations for x in operation.args}
    for item in items:
        for position, array in enumerate(_results_of(item)):
            if is_shared(array) and id(array) not in used and has_nan(array):
                yield _finding(item, position, array)
                return


def _results_of(item: Item) -> Sequence[Any]:
    return [*map(strong, item.results)] if isinstance(item, CallEntry) else item.results()


def _finding(item: Item, position: int, array: Any) -> Finding:
    series, trace = series_of(item), item.function.trace if item.function else None
    graph = trace.graph if trace and isinstance(item, CallEntry) else None
    names = graph.body.output_names if graph else ()
    name = f"`{names[position]}`" if position < len(names) else "a result"
    name += f" of `{trace.name}`" if trace else " of operations outside jit"
    step = min(item.number, series.first_bad[0] if series.first_bad else item.number)
    message = f"There is a NaN in this rank's shards of {name}, whose shape is {array.shape}"
    message += f", first seen at step {step}." if trace and series.count > 1 else "."
    is_skipped = graph and series.last_good > item.number and is_guarded(graph)
    finding = Finding(
        "nonfinite",
        "note" if is_skipped else "error",
        item.location,
        f"NaN in {name}",
        message,
        NEEDS_ALL_RANKS,
    )
    finding.trace, finding.step = trace, step if trace else None
    finding.cause, finding.subject = "nan", trace.name if trace else ""
    key = key_of(item.function, position)
    finding.count, finding.is_lower_bound = max(series.seen[key, True], 1), True
    return finding
