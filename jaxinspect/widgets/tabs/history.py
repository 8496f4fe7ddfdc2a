"""The History tab's curves and layers, and the steps that the step picker offers."""

from contextlib import suppress

import numpy as np

from ...model import Trace
from ...model.history import Curves, Layer
from ...model.progress import Progress
from ...render.numbers import json_number
from ...render.subject import RecordingKernel, Subject
from ..catalog import Json
from ..curves import bucket_width, buckets
from ..sessions import trace_of
from . import Report, Tab

_MOST_HISTORIES = 12
_MOST_CURVES = 32
_LARGEST_GRAPH = 20_000
"""No graph above this is built only to link curves to their boxes."""


def _data(report: Report) -> Json:
    subject = report.subject
    kernel = subject.kernel if isinstance(subject.kernel, RecordingKernel) else None
    every = kernel.curves() if kernel else subject.log.section(Curves)
    shown = [x for x in every if x.count > 1 and (x.results or x.layers)]
    shown.sort(key=lambda x: (x.trace is not subject.main, -x.count))
    histories = [_history(x, subject) for x in shown[:_MOST_HISTORIES]]
    if kernel:
        return {"histories": histories, "series": _series(subject, kernel)}
    series = {x.trace.id: {"id": x.trace.id, "count": x.count, "first": x.count - 1} for x in shown}
    return {"histories": histories, "series": series}


def _series(subject: Subject, kernel: RecordingKernel) -> dict[int, Json]:
    """For each trace of a function that ran more than once: its steps, and which to show first.

    A function has a trace for each set of shapes. Those share an `id`, and count steps together.
    """
    from ...execute.runs import NotReplayableError

    found: dict[int, Json] = {}
    ids: dict[object, int] = {}
    with kernel.runs.frozen():
        for trace in subject.log.traces:
            series = None if trace.parent else kernel.runs.series_of(trace)
            if series and series.count > 1:
                first = None
                with suppress(NotReplayableError):  # Then each request says why.
                    first = kernel.runs.entry_of(trace).number
                number = ids.setdefault(series, trace.id)
                found[trace.id] = {"id": number, "count": series.count, "first": first}
    return found


def _history(curves: Curves, subject: Subject) -> Json:
    trace, nodes = curves.trace, {}
    if (trace is subject.main or trace.size <= _LARGEST_GRAPH) and (graph := trace.graph):
        named = zip(graph.body.output_names, graph.outputs, strict=False)
        nodes = {name: value.producer for name, value in named}
    paths = sorted(curves.results, key=lambda x: _place_of(curves.results[x]))
    width = bucket_width(curves.count)
    return {
        "trace": trace.id,
        "name": trace.name,
        "count": curves.count,
        "bucket": width,
        "curves": [
            {
                "path": x,
                "node": nodes.get(x),
                **buckets(curves.results[x], curves.gaps.get(x), width),
            }
            for x in paths[:_MOST_CURVES]
        ],
        "omitted": len(paths[_MOST_CURVES:]),
        "layers": [*map(_layer, curves.layers)],
    }


def _place_of(values: np.ndarray) -> tuple[bool, bool]:
    """Losses come first, then counters and flags, and last what was never finite."""
    return not np.isfinite(values).any(), values.dtype.kind in "iub"


def _layer(layer: Layer) -> Json:
    sizes = {"activation": layer.activation, "gradient": layer.gradient, "update": layer.update}
    numbers = {name: None if x is None else json_number(x) for name, x in sizes.items()}
    return {"step": layer.step, "path": layer.path, "node": layer.node, **numbers}


def _layers(subject: Subject, params: Json, progress: Progress) -> Json:
    from ...execute.runs import NotReplayableError

    assert isinstance(subject.kernel, RecordingKernel)
    trace = trace_of(subject, params["trace"])
    progress("Replaying", None)
    try:
        rows = subject.kernel.layers(trace, params.get("calls"), progress)
    except NotReplayableError as error:
        return {"unavailable": str(error)}
    if not rows:
        return {"unavailable": f"No parameter of `{trace.name}` is trained by a gradient."}
    return {
        "trace": trace.id,
        "layers": [*map(_layer, rows)],
        "caveat": subject.kernel.runs.caveat(),
    }


def _trace_at(subject: Subject, params: Json, _progress: Progress) -> Json:
    """Which of a function's traces a step ran. It takes no replay."""
    from ...execute.runs import NotReplayableError

    assert isinstance(subject.kernel, RecordingKernel)
    trace: Trace = trace_of(subject, params["trace"])
    with suppress(NotReplayableError):
        trace = subject.kernel.runs.entry_of(trace, params["call"]).trace or trace
    return {"trace": trace.id}


TAB = Tab(
    "History",
    30,
    _data,
    lambda _, data: bool(data["histories"]),
    {"layers": _layers, "traceAt": _trace_at},
)
