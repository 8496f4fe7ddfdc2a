"""Sizes going into a layout engine, and positions coming out. Units are pixels, y downwards."""

from dataclasses import dataclass
from functools import lru_cache
from itertools import zip_longest

from . import units
from .scene import Item, Scene, Twin

LABEL_LENGTH = 36
LABEL_ADVANCE = 7.3
CAPTION_ADVANCE = 6.1
EDGE_LABEL_HEIGHT = 12
FRAME_HEADER = 18

Point = tuple[float, float]


@dataclass(frozen=True)
class Problem:
    """A scene without its words, so that equal boxes are laid out once."""

    sizes: tuple[tuple[int, int], ...]
    item_frames: tuple[int | None, ...]
    frames: tuple[tuple[int | None, int], ...]
    """Each frame's parent, and the width of its label."""
    edges: tuple[tuple[int, int, int], ...]
    """Each edge's tail and head, and the width of its label."""


@dataclass(frozen=True)
class Rect:
    x: float
    y: float
    width: float
    height: float


@dataclass(frozen=True)
class Route:
    points: tuple[Point, ...]
    """A start, then three points for each cubic curve."""
    tip: Point
    label: Point | None


@dataclass(frozen=True)
class Layout:
    width: float
    height: float
    items: tuple[Rect, ...]
    frames: tuple[Rect, ...]
    routes: tuple[Route, ...]


def problem_of(scene: Scene) -> Problem:
    return Problem(
        tuple([_size_of(*pair) for pair in zip_longest(scene.items, scene.twins)]),
        tuple([item.frame for item in scene.items]),
        tuple([(frame.parent, _width(frame.box.label, LABEL_ADVANCE)) for frame in scene.frames]),
        tuple(
            [(edge.tail, edge.head, _width(edge.label, CAPTION_ADVANCE)) for edge in scene.edges]
        ),
    )


@lru_cache(maxsize=4096)
def _width(text: str, advance: float) -> int:
    return round(min(units.columns(text), LABEL_LENGTH * (1 if text.isascii() else 2)) * advance)


def _size_of(item: Item, twin: Twin | None) -> tuple[int, int]:
    """The width and height of an item.

    An item's twin has the same size, and a box's has a `∂` before its label.
    """
    caption = max(item.caption, twin.caption if twin else "", key=len)
    text = max(
        _width(item.label, LABEL_ADVANCE) + 14 * bool(twin and item.box),
        _width(caption, CAPTION_ADVANCE),
    )
    margin = (36 if "openable" in item.style else 18) - 6 * bool(twin)
    # Rounded up, so that `blocks[9]` and `blocks[10]` mostly share a layout.
    return -(-(text + margin) // 12) * 12, 38 if caption else 26
