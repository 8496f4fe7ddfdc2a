"""How the program of a cache entry differs from that of the entry before it."""

from collections.abc import Callable
from dataclasses import asdict

from ..compare import pictures
from ..compare.comparison import Comparison
from ..compare.result import effects_text
from ..model import CacheEntry, Graph
from ..model.progress import Progress
from ..render.subject import Subject
from .catalog import Json

_MOST_CHANGES = 12
# Without a kernel to ask, the first few small ones come along.
_MOST_ENTRIES = 8
_MOST_EQUATIONS = 5_000


def _graphs_of(entry: CacheEntry) -> tuple[Graph, Graph] | None:
    before, after = entry.previous and entry.previous.trace, entry.trace
    if before and after and before.graph and after.graph:
        return before.graph, after.graph
    return None


def _is_comparable(entry: CacheEntry) -> bool:
    """This builds no graph."""
    before, after = entry.previous and entry.previous.trace, entry.trace
    has_graphs = bool(before and after and before.has_graph and after.has_graph)
    return has_graphs and before is not after and not entry.reuse


def _compare(before: Graph, after: Graph) -> Json:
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


REQUESTS: dict[str, Callable[[Subject, Json, Progress], Json]] = {"entryDiff": _entry_diff}


def data(subject: Subject) -> Json:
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
    return {"entryDiffs": diffs}
