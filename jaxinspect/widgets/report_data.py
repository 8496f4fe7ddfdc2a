"""A recording as the data that the panel lists: traces, cache entries and callbacks."""

import base64
import gzip
import json
from collections.abc import Mapping, Sequence
from itertools import islice

from ..model import CacheEntry, Callback, Log, Tensor, Trace
from ..render import tables, units
from .catalog import Catalog, Json
from .graph_data import graphs_data

_MOST_ARGUMENTS = 64
_MOST_STATIC = 16


def report_data(log: Log, drawn: Sequence[Trace], summary: str | None = None) -> Json:
    """The graphs of `drawn` are included. The first is the one to show."""
    catalog = Catalog()
    traces = tables.in_tree_order(sorted(log.traces + log.internal_traces, key=lambda x: x.start))
    entries = sorted(log.cache_entries + log.internal_cache_entries, key=lambda x: x.start)
    data = {
        "title": drawn[0].name if drawn else "",
        "summary": tables.summary(log) if summary is None else summary,
        "main": drawn[0].id if drawn else None,
        "traces": [_trace(trace, catalog) for trace in traces],
        "entries": [_entry(entry, catalog) for entry in entries],
        "callbacks": [_callback(callback, catalog) for callback in log.callbacks],
    }
    return data | catalog.tables() | drawn_graphs(drawn)


def drawn_graphs(traces: Sequence[Trace]) -> Json:
    graphs = {trace.id: graph for trace in traces if (graph := trace.graph)}
    data, drawings = graphs_data(list(graphs.values()))
    return {"graphs": dict(zip(graphs, data, strict=True)), "drawings": drawings}


def pack(data: Json) -> str:
    """Compressed, and in an alphabet that is safe anywhere in a page."""
    text = json.dumps(data, separators=(",", ":"), check_circular=False)
    return base64.b64encode(gzip.compress(text.encode(), compresslevel=3, mtime=0)).decode()


def _tensors(tensors: Mapping[str, Tensor], catalog: Catalog) -> Json:
    shown = islice(tensors.items(), _MOST_ARGUMENTS)
    return {"count": len(tensors), "shown": [[path, catalog.type(x)] for path, x in shown]}


def _trace(trace: Trace, catalog: Catalog) -> Json:
    return {
        "id": trace.id,
        "name": trace.name,
        "kind": trace.kind,
        "parent": trace.parent and trace.parent.id,
        "depth": trace.depth,
        "at": catalog.place(trace.location),
        "start": trace.start,
        "seconds": trace.seconds,
        "time": "warm" if trace.warm else units.duration(trace.seconds),
        "thread": trace.thread,
        "signature": tables.signature(trace.arguments),
        "arguments": _tensors(trace.arguments, catalog),
        "error": trace.error,
        "errorAt": catalog.place(trace.error_location),
        "note": trace.note,
        "hasGraph": trace.has_graph,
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
        "isRepeatMiss": entry.miss_reason is not None,
        "previous": entry.previous and entry.previous.id,
        "arguments": _tensors(entry.key.arguments, catalog),
        "static": [[path, units.shorten(text, 200)] for path, text in static],
    }


def _callback(callback: Callback, catalog: Catalog) -> Json:
    return {
        "id": callback.id,
        "name": callback.name,
        "kind": callback.kind,
        "trace": callback.trace and callback.trace.id,
        "at": catalog.place(callback.location),
        "bindings": callback.bindings,
        "calls": callback.calls,
        "time": units.duration(callback.seconds),
        "signature": tables.callback_signature(callback),
        "arguments": _tensors({f"args[{i}]": x for i, x in enumerate(callback.arguments)}, catalog),
        "results": _tensors({f"result[{i}]": x for i, x in enumerate(callback.results)}, catalog),
    }
