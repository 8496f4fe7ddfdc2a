"""Layout by graphlay, a layered engine that comes as a wheel, for machines without Graphviz."""

from itertools import pairwise
from typing import Any

import graphlay

from .geometry import EDGE_LABEL_HEIGHT, FRAME_HEADER, Layout, Point, Problem, Rect, Route

_ARROW = 6
_OPTIONS = {
    "direction": "topbottom",
    "spacing": {
        "layer_gap": 36,
        "node_gap": 22,
        "dummy_gap": 16,
        "stub": 10,
        "edge_label_margin": 8,
        "compound_padding": 12,
        "compound_header": FRAME_HEADER,
    },
}


def lay_out(problem: Problem) -> Layout:
    if not problem.sizes:
        return Layout(0, 0, (), (), ())
    graph, offset = graphlay.Graph(), len(problem.frames)
    for parent, width in problem.frames:
        graph.node(width=width + 24, height=FRAME_HEADER, parent=parent)
    for (width, height), frame in zip(problem.sizes, problem.item_frames, strict=True):
        graph.node(width=width, height=height, parent=frame)
    for tail, head, width in problem.edges:
        label: Any = (
            {"label_size": {"width": width + 4, "height": EDGE_LABEL_HEIGHT}} if width else {}
        )
        graph.edge(tail + offset, head + offset, **label)
    result = graphlay.layout(graph, options=_OPTIONS).raw
    low, high = result["bounds"]["min"], result["bounds"]["max"]

    def point(at: Any) -> Point:
        return at["x"] - low["x"], at["y"] - low["y"]

    def rect(node: Any) -> Rect:
        (x, y), size = point(node["center"]), node["size"]
        return Rect(x - size["width"] / 2, y - size["height"] / 2, size["width"], size["height"])

    rects = tuple(map(rect, result["nodes"]))
    routes = (
        _route(
            [point(x) for x in edge["points"]], edge["label_anchor"] and point(edge["label_anchor"])
        )
        for edge in result["edges"]
    )
    return Layout(*point(high), rects[offset:], rects[:offset], tuple(routes))


def _route(corners: list[Point], label: Point | None) -> Route:
    """A polyline as straight curves, stopped short of its arrowhead."""
    (x0, y0), (x1, y1) = corners[-2:]
    share = min(_ARROW / (max(abs(x1 - x0), abs(y1 - y0)) or 1), 1)
    corners[-1] = x1 - (x1 - x0) * share, y1 - (y1 - y0) * share
    curves = [point for start, end in pairwise(corners) for point in (start, end, end)]
    return Route((corners[0], *curves), (x1, y1), label)
