"""Two graphs side by side. A sign and a kind of outline say what each colour says."""

import re
from bisect import bisect_left, bisect_right
from collections import Counter
from collections.abc import Iterator, Sequence
from functools import cache
from html import escape
from importlib import resources
from itertools import islice

from ..render import svg, units
from ..render.box import Box
from ..render.drawings import Drawing
from ..render.geometry import problem_of
from ..render.layout import lay_out
from ..render.scene import Item, Scene, scene_of
from .changes import Kind
from .comparison import BoxPair, Comparison
from .outlines import BoxedGraph

_SIGNS = {"added": "+", "removed": "−", "changed": "~"}
_MOST_LEVELS = 6
_GAP = 48
_HEADING = 52
_NARROWEST = 170


@cache
def _stylesheet() -> str:
    return resources.files(__package__).joinpath("marks.css").read_text(encoding="utf-8")


@cache
def _dark_colours() -> str:
    """A style element with the dark theme's colours.

    An image cannot inherit the panel's colours, but it does learn its page's colour scheme.
    """
    colours = re.findall(r"(--ji-[\w-]+): light-dark\(#\w+, (#\w+)\)", svg.theme())
    variables = "".join(f"{name}:{colour};" for name, colour in colours)
    return f"<style>@media (prefers-color-scheme: dark) {{.ji-drawing {{{variables}}}}}</style>"


def to_svg(comparisons: Sequence[Comparison], follows_theme: bool = False) -> str:
    drawing = draw(comparisons)
    markup = (_dark_colours() if follows_theme else "") + drawing.markup
    return svg.document(markup, drawing.width, drawing.height, "Before and after")


def draw(comparisons: Sequence[Comparison]) -> Drawing:
    views = (view for comparison in comparisons for view in _views(comparison))
    shown = list(islice(views, _MOST_LEVELS))
    scenes = [scene for _, before, after in shown for scene in (before, after)]
    layouts = lay_out(list(map(problem_of, scenes)))
    drawings = [Drawing(*svg.draw(*pair)) for pair in zip(scenes, layouts, strict=True)]
    column = max(_NARROWEST, *(drawing.width for drawing in drawings))
    parts, top = [f"<style>{_stylesheet()}</style>"], 0.0
    for row, (title, *_) in enumerate(shown):
        pair = drawings[2 * row : 2 * row + 2]
        parts.append(f'<path class="divider" d="M0 {top + 20:.0f}H{2 * column + _GAP:.0f}"/>')
        parts.append(_heading(title, top + 12))
        for side, (name, drawing) in enumerate(zip(("before", "after"), pair, strict=True)):
            centre = side * (column + _GAP) + column / 2
            shift = f"translate({centre - drawing.width / 2:.0f} {top + _HEADING:.0f})"
            parts.append(svg.text(name, "heading", (centre, top + 38)))
            parts.append(f'<g class="compared" transform="{shift}">{drawing.markup}</g>')
        top += _HEADING + max(drawing.height for drawing in pair) + 24
    legend = "   ".join(f"{sign} {kind}" for kind, sign in _SIGNS.items())
    legend = ("More levels differ.   " if next(views, None) is not None else "") + legend
    parts.append(f'<text class="legend" x="0" y="{top:.0f}">{legend}</text>')
    return Drawing("".join(parts), 2 * column + _GAP, top + 4)


def _heading(title: str, y: float) -> str:
    return f'<text class="level" x="0" y="{y:.0f}">{escape(units.shorten(title, 52))}</text>'


def _views(comparison: Comparison) -> Iterator[tuple[str, Scene, Scene]]:
    """The top level, then each level with a change that is not yet in sight."""
    markers = _Marker(comparison, comparison.before), _Marker(comparison, comparison.after)
    seen: set[Box] = set()
    levels: dict[BoxPair, list[Box]] = {comparison.top: []} | comparison.levels
    for level, boxes in levels.items():
        if level is comparison.top or not seen.issuperset(boxes):
            before, after = markers[0].scene(level.before), markers[1].scene(level.after)
            seen.update(box for x in (*before.items, *after.items) for box in _instances(x.box))
            yield " › ".join([comparison.after.graph.name, *level.path]), before, after


def _instances(box: Box | None) -> Iterator[Box]:
    if box:
        yield box
        for child in box.children if box.kind in ("repeat", "part") else ():
            yield from _instances(child)


class _Marker:
    def __init__(self, comparison: Comparison, outline: BoxedGraph) -> None:
        self._marks = dict(comparison.marks)
        for box in _walk(outline.root):  # What is inside an added box is added too.
            if self._marks.get(box, "changed") != "changed":
                self._marks |= dict.fromkeys(box.children, self._marks[box])
        self._starts = sorted(box.first for box in _walk(outline.root) if box in self._marks)

    def scene(self, box: Box) -> Scene:
        scene = scene_of(box)
        for item in scene.items:
            kind = self._mark_box(item, item.box) if item.box else self._mark_port(item)
            item.style = item.style.replace(" openable", "") + f" {kind or 'same'}"
            item.label = f"{_SIGNS[kind]} {item.label}" if kind else item.label
        return scene

    def _mark_port(self, item: Item) -> Kind | None:
        kinds = {self._marks.get(x) for x in item.values}
        return kinds.pop() if len(kinds) == 1 else "changed"

    def _mark_box(self, item: Item, box: Box) -> Kind | None:
        if box in self._marks:
            return self._marks[box]
        if bisect_left(self._starts, box.first) == bisect_right(self._starts, box.last):
            return None
        if box.kind == "repeat":
            turns = Counter(self._mark_turn(turn) for turn in box.children)
            whole: Kind
            for whole in ("added", "removed"):
                if turns[whole]:
                    item.caption = f"{turns[whole]:,} of them {whole}"
                    return whole
        item.caption = "differs inside"
        return "changed"

    def _mark_turn(self, turn: Box) -> Kind | None:
        """Mark one repetition of a folded box.

        A turn of several boxes may begin in the middle of what was inserted.
        """
        return self._marks.get(turn.children[0] if turn.kind == "part" else turn)


def _walk(box: Box) -> Iterator[Box]:
    yield box
    for child in box.children:
        yield from _walk(child)
