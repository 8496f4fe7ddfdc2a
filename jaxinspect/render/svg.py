"""Draws a laid-out scene. The panel, the exported page and `to_svg` all show this markup."""

import math
from functools import cache
from html import escape
from importlib import resources

from ..model.text import printable
from . import units
from .geometry import LABEL_LENGTH, Layout, Point, Rect, Route
from .scene import Edge, Item, Scene, label_of

MARGIN = 12


@cache
def stylesheet() -> str:
    return resources.files(__package__).joinpath("drawing.css").read_text(encoding="utf-8")


@cache
def theme() -> str:
    """The colours, light and dark, as CSS variables."""
    return resources.files(__package__).joinpath("theme.css").read_text(encoding="utf-8")


def document(markup: str, width: float, height: float, title: str) -> str:
    """A drawing as an SVG file of its own."""
    width, height = math.ceil(width) + 2 * MARGIN, math.ceil(height) + 2 * MARGIN
    return (
        f'<svg xmlns="http://www.w3.org/2000/svg" class="ji-drawing" role="img" width="{width}" '
        f'height="{height}" viewBox="{-MARGIN} {-MARGIN} {width} {height}">'
        f"<title>{escape(printable(title))}</title><style>{stylesheet()}</style>"
        f'<rect class="paper" x="{-MARGIN}" y="{-MARGIN}" width="{width}" height="{height}"/>'
        f"{markup}</svg>"
    )


def draw(scene: Scene, layout: Layout) -> tuple[str, float, float]:
    """The markup, its width and its height. Items and frames carry their index in the scene."""
    parts = frames(scene, layout)
    parts += [edge(*pair) for pair in zip(scene.edges, layout.routes, strict=True)]
    parts += [
        item(index, *pair) for index, pair in enumerate(zip(scene.items, layout.items, strict=True))
    ]
    return "".join(parts), layout.width, layout.height


def frames(scene: Scene, layout: Layout) -> list[str]:
    pairs = enumerate(zip(scene.frames, layout.frames, strict=True))
    return [frame(index, label_of(opened.box), rect) for index, (opened, rect) in pairs]


def frame(index: int, label: str, rect: Rect, style: str = "") -> str:
    words = text(label, "label", (rect.x + 10, rect.y + 14))
    return f'<g class="frame {style}" data-frame="{index}">{_rect(rect, 8)}{words}</g>'


def text(words: str, role: str, at: Point) -> str:
    content = escape(units.shorten(words, LABEL_LENGTH))
    return f'<text class="{role}" x="{at[0]:.0f}" y="{at[1]:.0f}">{content}</text>'


def _rect(rect: Rect, radius: float, shift: float = 0, role: str = "shape") -> str:
    position = f'x="{rect.x + shift:.0f}" y="{rect.y + shift:.0f}"'
    size = f'width="{rect.width:.0f}" height="{rect.height:.0f}"'
    return f'<rect class="{role}" {position} {size} rx="{radius:g}"/>'


def item(index: int, item: Item, rect: Rect) -> str:
    kind, *traits = item.style.split()
    is_openable = "openable" in traits
    x, y = rect.x + rect.width / 2 - 8 * is_openable, rect.y + rect.height / 2
    parts = [_rect(rect, 5, 3, "shape stack")] if kind == "repeat" else []
    parts.append(_rect(rect, 13 if item.box is None else 5))
    parts.append(text(item.label, "label", (x, y - 2 if item.caption else y + 4)))
    if item.caption:
        parts.append(text(item.caption, "caption", (x, y + 12)))
    if is_openable:
        x = rect.x + rect.width - 14
        parts.append(
            f'<g class="opener"><circle cx="{x:.0f}" cy="{y:.0f}" r="8"/>'
            f'<path d="M{x - 4:.0f} {y:.0f}h8m-4 -4v8"/></g>'
        )
    return f'<g class="item {item.style}" data-item="{index}">{"".join(parts)}</g>'


def edge(edge: Edge, route: Route) -> str:
    start, *rest = (f"{x:.1f} {y:.1f}" for x, y in route.points)
    label = text(edge.label, "type", (route.label[0], route.label[1] + 3)) if route.label else ""
    return (
        f'<g class="edge {edge.style}" data-ends="{edge.tail} {edge.head}">'
        f'<path d="M{start}C{" ".join(rest)}"/>{_arrowhead(route.points[-1], route.tip)}{label}</g>'
    )


def _arrowhead(base: Point, tip: Point) -> str:
    (x, y), (dx, dy) = base, (tip[0] - base[0], tip[1] - base[1])
    corners = tip, (x - dy * 0.45, y + dx * 0.45), (x + dy * 0.45, y - dx * 0.45)
    return f'<polygon points="{" ".join(f"{x:.1f},{y:.1f}" for x, y in corners)}"/>'
