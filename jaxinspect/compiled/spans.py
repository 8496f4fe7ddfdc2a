"""The last profiled run as a timeline."""

import itertools
from collections import defaultdict
from dataclasses import replace

from ..model import Graph
from ..model.timings import Span
from .attribution import Measured


def spans_of(measured: list[Measured], graph: Graph) -> list[Span]:
    """Each operation goes by the name of its slowest node."""
    origin = min((event.start_ns for x in measured for event in x.last_run), default=0.0)
    spans = []
    for each in measured:
        nodes = [graph.nodes[node] for node in each.operation.nodes[:1]]
        label = "".join(f"{node.op} at {node.location or 'no line'}" for node in nodes)
        spans += [
            Span(x.operation, x.track, (x.start_ns - origin) / 1e9, x.duration_ns / 1e9, label)
            for x in each.last_run
        ]
    return _nested(sorted(spans, key=lambda span: (span.start, -span.seconds)))


def _nested(spans: list[Span]) -> list[Span]:
    """A viewer needs a track's spans to nest. One that would straddle another gets a new lane."""
    open_ends: dict[str, list[float]] = defaultdict(list)
    placed = []
    for span in spans:
        end = span.start + span.seconds
        for lane in itertools.count(1):
            track = span.track if lane == 1 else f"{span.track}, lane {lane}"
            ends = open_ends[track]
            while ends and ends[-1] <= span.start:
                ends.pop()
            if not ends or end <= ends[-1]:
                break
        ends.append(end)
        placed.append(replace(span, track=track))
    return placed
