"""The lines that take saved values across the mirror. Each touches its own box and no other."""

from collections.abc import Mapping, Sequence

from . import svg
from .geometry import Layout, Point, Rect

_CLEARANCE = 4
_LANE = 4
_BEST_DISTANCE = 8
_FURTHEST = 60
_DOT = 3
_CORNER = 14
_LABEL_HEIGHT = 12
_BEND = 8


def draw(saved: Mapping[int, str], layout: Layout, width: float) -> list[str]:
    """Draw the lines that carry saved values from the forward side to the backward side.

    `saved` has a size for each item that saves something. `width` is that of both sides.
    """
    starts: dict[int, list[Point]] = {}
    # The boxes nearest to the gap take the nearest lanes, so that lines need not cross.
    for index in sorted(saved, key=lambda x: -layout.items[x].x - layout.items[x].width):
        others = [*layout.items[:index], *layout.items[index + 1 :]]
        taken = [points[-1][1] for points in starts.values()]
        if points := _way_out(layout.items[index], others, taken):
            starts[index] = points
    routed = sorted(starts, key=lambda x: starts[x][-1][1])
    heights = _spread([starts[x][-1][1] for x in routed])
    parts = {
        index: _line([*starts[index], (layout.width, starts[index][-1][1])], height, width)
        + svg.text(saved[index], "type", (width / 2, height + 3))
        for index, height in zip(routed, heights, strict=True)
    }
    for index in saved.keys() - starts.keys():  # With no free lane, the size goes on the box.
        at = layout.items[index]
        parts[index] = svg.text(saved[index], "type", (at.x + at.width / 2, at.y - 2))
    return [f'<g class="edge crossing" data-ends="{x}">{parts[x]}</g>' for x in sorted(parts)]


def _way_out(box: Rect, others: Sequence[Rect], taken: Sequence[float]) -> list[Point] | None:
    """From the box to the start of a free lane: straight on, else below or above its neighbours."""
    right, bottom, middle = box.x + box.width, box.y + box.height, box.y + box.height / 2
    corner = right - _CORNER
    near = [x for x in others if x.x + x.width > corner - _CLEARANCE]
    near = [x for x in near if box.y - 2 * _FURTHEST < x.y < bottom + 2 * _FURTHEST]
    ways = [[(right + _DOT, middle)]]
    for distance in sorted(range(_CLEARANCE + 1, _FURTHEST), key=lambda x: abs(x - _BEST_DISTANCE)):
        ways.append([(corner, bottom + 1), (corner, bottom + distance)])
        ways.append([(corner, box.y - 1), (corner, box.y - distance)])

    def is_free(way: list[Point]) -> bool:
        (x, start), lane = way[0], way[-1][1]
        low, high = sorted((start, lane))
        return all(abs(lane - y) >= _LANE for y in taken) and not any(
            _spans(other, lane, lane) or (other.x < x + _CLEARANCE and _spans(other, low, high))
            for other in near
        )

    return next(filter(is_free, ways), None)


def _spans(rect: Rect, low: float, high: float) -> bool:
    """Whether it comes too near to these heights. A stack's shadow is within the clearance."""
    return rect.y - _CLEARANCE < high and low < rect.y + rect.height + _CLEARANCE


def _spread(lanes: Sequence[float]) -> list[float]:
    """A height for each lane's label, in order, so that none overlap."""
    heights: list[float] = []
    for lane in lanes:
        heights.append(max(lane, heights[-1] + _LABEL_HEIGHT) if heights else lane)
    return heights


def _line(points: list[Point], height: float, width: float) -> str:
    left = [*points, (points[-1][0] + _BEND, height)]
    both = [*left, *((width - x, y) for x, y in reversed(left))]
    dots = (f'<circle cx="{x:.0f}" cy="{y:.0f}" r="{_DOT}"/>' for x, y in (both[0], both[-1]))
    return f'<path d="M{"L".join(f"{x:.0f} {y:.0f}" for x, y in both)}"/>{"".join(dots)}'
