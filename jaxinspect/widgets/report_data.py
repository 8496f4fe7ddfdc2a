"""A recording as the data that the panel lists: traces, cache entries and callbacks."""

import base64
import gzip
import json
from collections.abc import Mapping, Sequence
from itertools import islice

from ..model import CacheEntry, Callback, Log, Sample, Tensor, Trace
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
    values = [entry for group in tables.by_scope(entries).values() for entry in group]
    entries = values + [entry for entry in entries if not entry.reuse]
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
    text = json.dumps(data, separators=(",", ":"), check_circular=False, allow_nan=False)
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
        "isRepeatMiss": bool(entry.miss_reason or entry.note),
        "reuse": entry.reuse,
        "scope": entry.reuse and tables.scope_of(entry),
        "value": entry.value,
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
        "arguments": _tensors(_by_path(callback.argument_paths, callback.arguments), catalog),
        "results": _tensors(_by_path(callback.result_paths, callback.results), catalog),
        "operands": [*map(str, callback.arguments)],
        "callsText": tables.calls_of(callback),
        "device": callback.device,
        "inlined": callback.inlined,
        "compiled": callback.compile_seconds and units.duration(callback.compile_seconds),
        "moved": _moved(callback),
        "rules": callback.rules,
        "passes": callback.passes,
        "errors": callback.errors,
        "samples": list(map(_sample, callback.samples)),
    }


def _by_path(paths: Sequence[str], tensors: Sequence[Tensor]) -> dict[str, Tensor]:
    return dict(zip(paths, tensors, strict=False))


def _moved(subject: Callback | Sample) -> str:
    if not (subject.bytes_in or subject.bytes_out):
        return ""
    return f"{units.size(subject.bytes_in)} in, {units.size(subject.bytes_out)} out"


def _sample(sample: Sample) -> Json:
    return {
        "call": sample.call,
        "role": sample.role,
        "time": units.duration(sample.seconds),
        "moved": _moved(sample),
        "arguments": list(sample.arguments.items()),
        "results": list(sample.results.items()),
        "error": sample.error,
    }
