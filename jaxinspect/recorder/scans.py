"""Looks for NaNs and infinities among the results of a run, as far as that is cheap."""

from collections.abc import Iterator, Sequence
from typing import Any

import numpy as np

from ..capture.scalars import NonfinitePattern
from ..runtime.arrays import host_view, send_to_host
from .entries import SMALL_BYTES, RunEntry, is_on_host, is_ready, nbytes, readable, strong
from .held_calls import CallEntry, Item

_MOST_SCANNED = 2**20


def scan(item: Item) -> NonfinitePattern:
    """Which results hold a NaN, and which only an infinity, of those that fit in a megabyte."""
    is_numbered = isinstance(item, CallEntry) or item.trace is not None
    results = [*map(strong, item.results)] if isinstance(item, CallEntry) else item.results()
    return frozenset(
        (index if is_numbered else 0, bool(np.isnan(values).any()))
        for index, values in host_views(results, is_loose=not is_numbered)
        if not np.isfinite(values).all()
    )


def are_finite(results: Sequence[Any], *, is_loose: bool = False) -> bool:
    """Whether `scan` would find nothing in them."""
    views = host_views(results, is_loose=is_loose)
    return all(np.isfinite(values).all() for _, values in views)


def count_partly_read(items: Sequence[Item]) -> None:
    """Count the runs outside jit that have a result which `scan` passes over."""
    for entry in (x for x in items if isinstance(x, RunEntry) and not x.is_too_large):
        results = entry.results()
        scanned = sum(is_ready(x) for _, x in _scanned(results, is_loose=entry.trace is None))
        entry.series.partly_read += scanned < len([*readable(results)])


def host_views(results: Sequence[Any], *, is_loose: bool = False) -> Iterator[tuple[int, Any]]:
    ready = [x for x in _scanned(results, is_loose=is_loose) if is_ready(x[1])]
    if ready and not is_on_host(ready[-1][1]):  # Or each read would wait for a round trip.
        send_to_host(array for _, array in ready)
    for index, array in ready:
        if (values := host_view(array)) is not None:
            yield index, values


def _scanned(results: Sequence[Any], *, is_loose: bool) -> Iterator[tuple[int, Any]]:
    """Loose operations have no scalar that would show a NaN, so an accelerator's are read too."""
    room = _MOST_SCANNED
    for index, array in readable(results):
        if array.shape:
            size = nbytes(array)
            if size > room or not (is_on_host(array) or (is_loose and size <= SMALL_BYTES)):
                continue
            room -= size
        yield index, array
