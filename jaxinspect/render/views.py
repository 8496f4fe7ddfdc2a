"""The view of every box that opens. Those inside a repeated layer are copied from its first."""

import re
from collections import Counter
from collections.abc import Hashable, Iterable, Sequence
from itertools import chain, count
from operator import attrgetter
from typing import NamedTuple, TypeVar

from ..model import Graph, Value
from .backward import backward_of
from .box import Box
from .drawings import Drawings
from .grouping import group
from .mirror import view_of
from .ports import last_steps

T = TypeVar("T", bound=Hashable)

_DIGITS = re.compile(r"([0-9]+)")
_WORDS = attrgetter("label", "caption", "kind", "phase", "calls_out", "holds_users_code")


class Port(NamedTuple):
    label: str
    caption: str
    style: str
    values: Sequence[Value]
    path_length: int
    """How much of its values' names the label stands for. 0 if it is not made from them."""


class View(NamedTuple):
    """A scene, with boxes by their numbers. The drawing has its boxes first, then its ports."""

    drawing: int
    is_mirrored: bool
    boxes: list[int]
    frames: list[int]
    ports: list[Port]


class Views:
    """A graph's boxes, each before those inside it, and the views of those that open."""

    def __init__(self, graph: Graph, drawings: Drawings) -> None:
        self._nodes, self._backward, self._drawings = graph.nodes, backward_of(graph), drawings
        self.boxes: list[Box] = []
        pending = [group(graph)]
        while pending:
            self.boxes.append(box := pending.pop())
            pending += box.children[::-1]
        self.numbers = dict(zip(self.boxes, count()))
        self.by_number: dict[int, View] = {}
        self._signatures = Counter(box.signature for box in self.boxes if box.children)
        self._originals: dict[Hashable, tuple[int, list[Value]]] = {}
        number = 0
        while number < len(self.boxes):
            number = self._add(number)

    def _add(self, number: int) -> int:
        """Add the view of a box, or of all within it. Returns the number of the next box to do."""
        box = self.boxes[number]
        if box.children and self._signatures[box.signature] > 1:
            end = self._end_of(box)
            key, values = self._key_of(self.boxes[number:end])
            original, its_values = self._originals.setdefault(key, (number, values))
            if original < number:
                counterparts = dict(zip(its_values, values, strict=True))
                for source, target in enumerate(range(number, end), original):
                    if view := self.by_number.get(source):
                        self.by_number[target] = _moved(view, number - original, counterparts)
                return end
        # Opening a repeat shows one of its instances, so it needs no scene.
        if (box.children or number == 0) and box.kind != "repeat":
            self.by_number[number] = self._view(box)
        return number + 1

    def _end_of(self, box: Box) -> int:
        while box.children:
            box = box.children[-1]
        return self.numbers[box] + 1

    def _view(self, box: Box) -> View:
        scene = view_of(box, self._backward)
        return View(
            self._drawings.add(scene),
            bool(scene.twins),
            [self.numbers[item.box] for item in scene.items if item.box],
            [self.numbers[frame.box] for frame in scene.frames],
            [
                Port(x.label, x.caption, x.style, x.values, len(x.input_path))
                for x in scene.items
                if not x.box
            ],
        )

    def _key_of(self, boxes: list[Box]) -> tuple[Hashable, list[Value]]:
        """All that `view_of` reads of a box and those inside it, and their distinct values."""
        outer, given = boxes[0], self._backward.given
        first, end = outer.first, outer.last + 1
        lists: list[Sequence[Value]] = [x.inputs for x in boxes] + [x.outputs for x in boxes]
        bodies = [(x.body, x.constants) for x in boxes if x.body]
        lists += [values for body, constants in bodies for values in (body.outputs, constants)]
        values, wiring = _numbered([*chain.from_iterable(lists)])
        shapes = [
            (x.first - first, x.last - first, len(x.children), not x.node, not x.body, not x.twin)
            for x in boxes
        ]
        traits = [
            (
                id(x.type),  # Equal types are mostly one object, and are slow to hash.
                None if x.producer is None or x.producer < first else x.producer - first,
                x.has_gradient,
                x.literal is None,
                x in given,
            )
            for x in values
        ]
        key = (
            outer.kind,
            *map(_WORDS, boxes[1:]),
            *shapes,
            *traits,
            *[body.output_names for body, _ in bodies],
            *[(x.op, x.params) for x in self._nodes[first:end] if x.title or x.bodies],
            tuple(map(len, lists)),
            wiring,
            _pattern_of(x.name for x in values),
            self._backward.per_node(first, end),
        )
        return key, values


def _numbered(items: list[T]) -> tuple[list[T], tuple[int, ...]]:
    """The distinct items, and each item's position among those."""
    positions = dict(zip(dict.fromkeys(items), count()))
    return [*positions], tuple(map(positions.__getitem__, items))


def _pattern_of(names: Iterable[str]) -> Hashable:
    """Equal for the paths of `blocks[3]` and those of `blocks[4]`, which make the same ports."""
    parts = _DIGITS.split("\0".join(names))
    numbers, positions = _numbered(parts[1::2])
    return tuple(parts[::2]), positions, tuple(map(len, numbers))


def _moved(view: View, distance: int, counterparts: dict[Value, Value]) -> View:
    ports = []
    for label, caption, style, originals, path_length in view.ports:
        values = [counterparts[x] for x in originals]
        if path_length:
            path = values[0].name[:path_length]
            label = last_steps(path) if view.is_mirrored else path
        ports.append(Port(label, caption, style, values, path_length))
    boxes, frames = [x + distance for x in view.boxes], [x + distance for x in view.frames]
    return View(view.drawing, view.is_mirrored, boxes, frames, ports)
