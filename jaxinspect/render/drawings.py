"""Lays out and draws many scenes at once, each distinct one only once."""

from collections.abc import Sequence
from dataclasses import dataclass

from . import mirror, svg
from .geometry import Problem, problem_of
from .layout import lay_out
from .scene import Scene


@dataclass(frozen=True)
class Drawing:
    markup: str
    width: float
    height: float


def draw_all(scenes: Sequence[Scene]) -> tuple[list[Drawing], list[int]]:
    """The distinct drawings, and each scene's index among them.

    Scenes that differ only in their items' words share a drawing, which has the first one's words.
    """
    numbers: dict[object, int] = {}
    distinct: list[tuple[Scene, Problem]] = []
    by_words: dict[object, int] = {}  # Most scenes equal an earlier one, and need no measuring.
    indices = []
    for scene in scenes:
        lines = tuple(scene.edges), tuple(scene.twins)
        words = (
            *[(x.label, x.caption, x.style, x.frame) for x in scene.items],
            *[(x.box.label, x.parent) for x in scene.frames],
            lines,
        )
        number = by_words.get(words)
        if number is None:
            problem, styles = problem_of(scene), tuple([item.style for item in scene.items])
            number = by_words[words] = numbers.setdefault((problem, styles, lines), len(distinct))
            if number == len(distinct):
                distinct.append((scene, problem))
        indices.append(number)
    problems = list(dict.fromkeys(problem for _, problem in distinct))
    layouts = dict(zip(problems, lay_out(problems), strict=True))
    drawn = [(scene, layouts[problem]) for scene, problem in distinct]
    return [
        Drawing(*(mirror if scene.twins else svg).draw(scene, x)) for scene, x in drawn
    ], indices
