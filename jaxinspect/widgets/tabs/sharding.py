"""The Sharding tab: a compiled program's mesh, layouts and collectives."""

from collections.abc import Iterator
from dataclasses import replace

from ...model import Graph
from ...model.collectives import Layout, PlacedArray, ShardingReport
from ...model.progress import Progress
from ...render import units
from ...render.collectives import TransferGroup, grouped, summary
from ...render.subject import Subject
from ..catalog import Catalog, Json
from ..sessions import trace_of
from . import Report, Tab

_LARGEST_GRAPH = 20_000
"""No graph above this is built only to see whether it has a mesh."""
_MOST_TRACES = 20


def _data(report: Report) -> Json:
    saved = report.subject.log.section(ShardingReport)
    return {"sharding": {x.trace.id: sharding_data(x) for x in saved if x.trace and x.mesh}}


def _is_shown(report: Report, data: Json) -> bool:
    subject = report.subject
    if data["sharding"] or not report.can_replay or subject.debugger:
        return bool(data["sharding"])
    outermost = [x for x in subject.log.traces if x.parent is None and not subject.is_program]
    small = [x for x in outermost if x.size <= _LARGEST_GRAPH][:_MOST_TRACES]
    return any(x.graph and x.graph._names_a_mesh for x in (*report.drawn, *small))


def sharding_data(report: ShardingReport) -> Json:
    catalog, layouts = Catalog(), dict[Layout, int]()

    def array(x: PlacedArray) -> Json:
        return {
            "id": 0,
            "name": x.name,
            "short": units.shorten(x.name, 32),
            "type": str(x.type),
            "shape": x.type.shape,
            "layout": x.layout and layouts.setdefault(x.layout, len(layouts)),
            "size": units.size(x.nbytes),
            "whole": units.size(x.type.nbytes),
        }

    def row(x: TransferGroup) -> Json:
        first = x.first
        split = max(first.before, key=lambda y: bool(y.layout and y.layout.axes), default=None)
        return {
            "id": 0,
            "kind": x.kind,
            "axes": x.collective.axes,
            "size": units.size(x.total_bytes),
            "times": x.times,
            "phase": first.phase,
            "node": first.node,
            "at": catalog.place(first.location),
            "text": units.shorten(first.location.text, 90) if first.location else "",
            "names": x.names,
            "change": x.change,
            "before": split and array(split),
            "after": array(first.after[0]) if first.after else None,
        }

    graph = report.trace and report.trace.graph
    return {
        "summary": summary(report),
        "notes": report.notes,
        "mesh": [*report.mesh.items()],
        "devices": report.devices,
        "arguments": [*map(array, sorted(report.arguments, key=lambda x: -x.nbytes))],
        "results": [*map(array, sorted(report.results, key=lambda x: -x.nbytes))],
        "collectives": [*map(row, grouped(report.collectives))],
        "marks": [*_marks(report, graph)] if graph else [],
        "layouts": [
            {"text": x.text, "parts": x.parts, "blocks": x.blocks, "isReplicated": x.is_replicated}
            for x in layouts
        ],
        **catalog.tables(),
    }


def _marks(report: ShardingReport, graph: Graph) -> Iterator[Json]:
    for collective in report.collectives:
        for x in collective.transfers:
            if x.node is not None and x.node < len(graph.nodes):
                yield {
                    "node": x.node,
                    "source": x.source,
                    "name": x.name,
                    "isAfter": x.source == x.node or (x.source is None and not x.name),
                    "kind": collective.kind,
                    "bytes": x.nbytes * collective.count,
                }


def _compile(subject: Subject, params: Json, progress: Progress) -> Json:
    from ...compiled.collectives import sharding_report
    from ...execute.runs import NotReplayableError

    assert subject.kernel is not None
    trace = trace_of(subject, params["trace"])
    progress(f"Compiling {trace.name}", None)
    try:
        report = sharding_report(subject.kernel.compiled_of(trace, params.get("call")))
    except (NotReplayableError, ValueError) as error:
        return {"unavailable": str(error)}
    return sharding_data(replace(report, trace=trace))


TAB = Tab("Sharding", 75, _data, _is_shown, {"sharding": _compile})
