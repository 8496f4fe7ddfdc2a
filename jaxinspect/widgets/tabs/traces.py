"""The Traces tab: the tree of traces."""

from ...model import Trace
from ...render import tables, units
from ..catalog import Catalog, Json
from . import Report, Tab, for_recordings


def _data(report: Report) -> Json:
    log = report.subject.log
    traces = tables.in_tree_order(sorted(log.traces + log.internal_traces, key=lambda x: x.start))
    return {"traces": [_trace(trace, report.catalog) for trace in traces]}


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
        "arguments": catalog.types_by_path(trace.arguments),
        "error": trace.error,
        "errorAt": catalog.place(trace.error_location),
        "note": trace.note,
        "hasGraph": trace.has_graph,
    }


TAB = Tab("Traces", 40, _data, for_recordings)
