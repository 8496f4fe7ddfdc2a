"""Lays out and draws many scenes at once, each distinct one only once."""

from collections.abc import Callable
from dataclasses import dataclass
from operator import attrgetter

from . import mirror, svg
from .geometry import Problem, problem_of
from .layout import lay_out
from .scene import Scene

_ITEM_WORDS = attrgetter("label", "caption", "style", "frame")
_FRAME_WORDS = attrgetter("box.label", "parent")


@dataclass(frozen=True)
class Drawing:
    markup: str
    width: float
    height: float


class Drawings:
    """Gathers scenes, and keeps only the distinct ones.

    Scenes that differ only in their items' words share a drawing, which has the first one's words.
    """

    def __init__(self) -> None:
        self._distinct: list[tuple[Scene, Problem]] = []
        self._by_shape: dict[object, int] = {}
        self._by_words: dict[object, int] = {}  # Most equal an earlier one, and need no measuring.

    def add(self, scene: Scene) -> int:
        """The index that the scene's drawing will have."""
        lines = tuple(scene.edges), tuple(scene.twins)
        words = (*map(_ITEM_WORDS, scene.items), *map(_FRAME_WORDS, scene.frames), lines)
        number = self._by_words.get(words)
        if number is None:
            problem, styles = problem_of(scene), tuple([item.style for item in scene.items])
            number = self._by_shape.setdefault((problem, styles, lines), len(self._distinct))
            self._by_words[words] = number
            if number == len(self._distinct):
                self._distinct.append((scene, problem))
        return number

    def draw(self, meanwhile: Callable[[], object] | None = None) -> list[Drawing]:
        """`meanwhile` is work that may be done while another process lays them out."""
        problems = list(dict.fromkeys(problem for _, problem in self._distinct))
        layouts = dict(zip(problems, lay_out(problems, meanwhile), strict=True))
        return [
            Drawing(*(mirror if scene.twins else svg).draw(scene, layouts[problem]))
            for scene, problem in self._distinct
        ]


def draw(scene: Scene) -> Drawing:
    drawings = Drawings()
    drawings.add(scene)
    return drawings.draw()[0]
