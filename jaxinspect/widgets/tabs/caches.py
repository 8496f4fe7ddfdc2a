"""The Caches tab: each entry, and how its program differs from that of the entry before it."""

from dataclasses import asdict
from itertools import islice

from ...model import CacheEntry, Graph
from ...model.progress import Progress
from ...render import tables, units
from ...render.subject import Subject
from ..catalog import Catalog, Json
from . import Report, Tab, for_recordings

_MOST_STATIC = 16
_MOST_CHANGES = 12
# Without a kernel to ask, the first few small ones come along.
_MOST_ENTRIES = 8
_MOST_EQUATIONS = 5_000


def _data(report: Report) -> Json:
    log = report.subject.log
    entries = sorted(log.cache_entries + log.internal_cache_entries, key=lambda x: x.start)
    values = [entry for group in tables.by_scope(entries).values() for entry in group]
    entries = values + [entry for entry in entries if not entry.reuse]
    return {
        "entries": [_entry(entry, report.catalog) for entry in entries],
        "entryDiffs": _diffs(report.subject),
    }


def _entry(entry: CacheEntry, catalog: Catalog) -> Json:
    static = islice(entry.key.static.items(), _MOST_STATIC)
    return {
        "id": entry.id,
        "cache": entry.cache,
        "name": entry.name,
        "trace": entry.trace and entry.trace.id,
        "at": catalog.place(entry.location),
        "start": entry.start,
        "seconds": entry.seconds,
        "time": "warm" if entry.warm else units.duration(entry.seconds),
        "hits": entry.hits,
        "reason": tables.reason_of(entry),
        "isRepeatMiss": bool(entry.miss_reason or entry.note),
        "reuse": entry.reuse,
        "scope": entry.reuse and tables.scope_of(entry),
        "value": entry.value,
        "previous": entry.previous and entry.previous.id,
        "arguments": catalog.types_by_path(entry.key.arguments),
        "static": [[path, units.shorten(text, 200)] for path, text in static],
    }


def _graphs_of(entry: CacheEntry) -> tuple[Graph, Graph] | None:
    before, after = entry.previous and entry.previous.trace, entry.trace
    if before and after and before.graph and after.graph:
        return before.graph, after.graph
    return None


def _is_comparable(entry: CacheEntry) -> bool:
    """Whether an entry and the one before it both have a graph. It builds neither."""
    before, after = entry.previous and entry.previous.trace, entry.trace
    has_graphs = bool(before and after and before.has_graph and after.has_graph)
    return has_graphs and before is not after and not entry.reuse


def _compare(before: Graph, after: Graph) -> Json:
    from ...compare import pictures  # Few pages compare graphs, so the others need not load these.
    from ...compare.comparison import Comparison
    from ...compare.result import effects_text

    comparison = Comparison(before, after)
    changes = comparison.changes
    return {
        "changes": [[x.kind, str(x)] for x in changes[:_MOST_CHANGES]],
        "more": max(len(changes) - _MOST_CHANGES, 0),
        "effects": effects_text(comparison),
        "drawing": asdict(pictures.draw([comparison])) if changes else None,
    }


def _entry_diff(subject: Subject, params: Json, _: Progress) -> Json:
    entry = next(x for x in subject.log.cache_entries if x.id == params["entry"])
    graphs = _graphs_of(entry)
    assert graphs
    return _compare(*graphs)


def _diffs(subject: Subject) -> dict[int, Json | None]:
    """Under each entry that can be compared: its comparison, or null if that must be asked for."""
    entries = list(filter(_is_comparable, subject.log.cache_entries))
    diffs: dict[int, Json | None] = {entry.id: None for entry in entries}
    done: dict[tuple[Graph, Graph], Json] = {}  # A trace entry and a compile entry share one.
    room = _MOST_EQUATIONS
    for entry in entries if subject.kernel is None else ():
        graphs = _graphs_of(entry)
        if graphs and graphs not in done:
            room -= sum(len(graph.nodes) for graph in graphs)
            if room < 0 or len(done) == _MOST_ENTRIES:
                break
            done[graphs] = _compare(*graphs)
        diffs[entry.id] = graphs and done[graphs]
    return diffs


TAB = Tab("Caches", 50, _data, for_recordings, {"entryDiff": _entry_diff})
