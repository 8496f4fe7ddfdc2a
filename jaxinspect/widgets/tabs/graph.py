"""The Graph tab: the drawn graphs, their values, and the debugger."""

from collections.abc import Sequence

from ...model import Trace
from .. import debugging, values
from ..catalog import Json
from ..graph_data import graphs_data
from . import Report, Tab


def drawn_graphs(traces: Sequence[Trace]) -> Json:
    graphs = {trace.id: graph for trace in traces if (graph := trace.graph)}
    data, drawings = graphs_data(list(graphs.values()))
    return {"graphs": dict(zip(graphs, data, strict=True)), "drawings": drawings}


def _data(report: Report) -> Json:
    debugger = report.subject.debugger
    return drawn_graphs(report.drawn) | (
        {"stop": debugging.stop_data(debugger)} if debugger else {}
    )


TAB = Tab("Graph", 20, _data, lambda *_: True, values.REQUESTS | debugging.REQUESTS)
