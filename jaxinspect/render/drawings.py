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
    indices = []
    for scene in scenes:
        problem = problem_of(scene)
        styles = tuple([item.style for item in scene.items])
        number = numbers.setdefault(
            (problem, styles, tuple(scene.edges), tuple(scene.twins)), len(distinct)
        )
        if number == len(distinct):
            distinct.append((scene, problem))
        indices.append(number)
    problems = list(dict.fromkeys(problem for _, problem in distinct))
    layouts = dict(zip(problems, lay_out(problems), strict=True))
    drawn = [(scene, layouts[problem]) for scene, problem in distinct]
    return [
        Drawing(*(mirror if scene.twins else svg).draw(scene, x)) for scene, x in drawn
    ], indices
