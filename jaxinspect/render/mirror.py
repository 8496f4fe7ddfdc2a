"""The mirrored view: the forward pass runs down on the left, the backward pass up on the right.

Only the forward side is laid out. Saved values cross the gap on level lines, which no layout
engine has to route.
"""

from dataclasses import replace
from functools import lru_cache
from operator import attrgetter

from . import crossings, svg, units
from .backward import BackwardIndex, Derivative
from .box import Box
from .calls import backward_caption
from .geometry import Layout, Point, Rect, Route
from .scene import Edge, Item, Scene, Twin, flows, scene_of

GAP = 64
HEADING = 24
_NBYTES = attrgetter("type.nbytes")


def view_of(box: Box, backward: BackwardIndex) -> Scene:
    """The scene of a box, mirrored if it has a backward side."""
    is_mirrored = backward.is_mirrored(box)
    scene = scene_of(box, is_compact=is_mirrored)
    if is_mirrored:
        _add_twins(scene, backward)
    return scene


def _add_twins(scene: Scene, backward: BackwardIndex) -> None:
    dimmed = set()
    for index, item in enumerate(scene.items):
        if box := item.box:
            place = backward_caption(box.node) if box.node and box.calls_out else ""
            twin = _box_twin(item.style, bool(item.caption), place, backward.of(box))
        else:
            twin = _port_twin(item, backward)
        scene.twins.append(twin)
        if "dim" in twin.style:
            item.style += " dim"
            dimmed.add(index)
    for index, (tail, head, label, style, has_gradient) in enumerate(scene.edges):
        if has_gradient and tail not in dimmed and head not in dimmed:
            scene.edges[index] = Edge(tail, head, label, f"{style} flowing", True)


def _port_twin(item: Item, backward: BackwardIndex) -> Twin:
    given = backward.given.intersection(item.values) if item.style == "input" else ()
    return _twin_of_port(item.style, flows(item.values), sum(map(_NBYTES, given)))


@lru_cache(maxsize=4096)
def _twin_of_port(style: str, has_flow: bool, saved: int) -> Twin:
    return Twin("", style if has_flow else f"{style} dim", units.size(saved) if saved else "")


@lru_cache(maxsize=4096)
def _box_twin(style: str, has_caption: bool, place: str, derivative: Derivative) -> Twin:
    is_single = style.startswith(("operation", "equation"))
    style = style.replace(" forward", " backward") if derivative.has_flow else f"{style} dim"
    notes = [place] if place and derivative.equations else []
    if derivative.recomputed:
        notes.append(f"↻{derivative.recomputed:,}")
        style += " recomputed"
    if derivative.sums and is_single:
        notes.append(f"Σ{derivative.sums}")
    if has_caption and derivative.equations and not notes:
        notes.append(units.count(derivative.equations, "op"))
    return Twin(" ".join(notes), style, units.size(derivative.saved) if derivative.saved else "")


def draw(scene: Scene, layout: Layout) -> tuple[str, float, float]:
    """The markup of both sides, and its width and height."""
    width = 2 * layout.width + GAP

    def point(at: Point) -> Point:
        return width - at[0], at[1]

    def rect(of: Rect) -> Rect:
        return replace(of, x=width - of.x - of.width)

    parts = [
        svg.frame(index, f"∂ {x.box.label}", rect(at), "twin")
        for index, (x, at) in enumerate(zip(scene.frames, layout.frames, strict=True))
    ]
    parts += svg.frames(scene, layout)
    saved = {index: twin.saved for index, twin in enumerate(scene.twins) if twin.saved}
    parts += crossings.draw(saved, layout, width)
    for edge, route in zip(scene.edges, layout.routes, strict=True):
        parts.append(svg.edge(edge, route))
        if "flowing" in edge.style:
            parts.append(
                svg.edge(
                    edge._replace(style="backward"),
                    _reversed([*map(point, (*route.points, route.tip))]),
                )
            )
    for index, (item, twin, at) in enumerate(
        zip(scene.items, scene.twins, layout.items, strict=True)
    ):
        opposite = Item(
            f"∂ {item.label}" if item.box else item.label,
            twin.caption,
            f"{twin.style} twin",
            item.box,
        )
        parts += [svg.item(index, item, at), svg.item(index, opposite, rect(at))]
    headings = [
        svg.text("forward ↓", "heading forward", (layout.width / 2, -12)),
        svg.text("saved", "heading", (width / 2, -12)),
        svg.text("backward ↑", "heading backward", (width - layout.width / 2, -12)),
    ]
    return (
        f'<g transform="translate(0 {HEADING})">{"".join(headings + parts)}</g>',
        width,
        layout.height + HEADING,
    )


def _reversed(points: list[Point]) -> Route:
    """The same curve from head to tail, with the arrowhead at its other end."""
    *curve, tip = points
    curve.reverse()
    (x, y), towards = curve[-1], next((p for p in reversed(curve) if p != curve[-1]), tip)
    length = max(abs(towards[0] - x), abs(towards[1] - y)) or 1
    base = x + (towards[0] - x) * 6 / length, y + (towards[1] - y) * 6 / length
    return Route((tip, *curve[1:-1], base), (x, y), None)
