"""What is on screen when one box is open: its children, their ports, and the edges between."""

import os
import re
from bisect import bisect_right
from collections import defaultdict
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field
from typing import NamedTuple

from ..model import Value
from . import units
from .box import Box
from .calls import call_styles

_ROOM = 18
_DOMINANT = 0.55
_MOST_PORTS = 12
_PREFIXES = {"forward": "", "backward": "∂ ", "tangent": "δ "}
_COMPACT_PATH = 13

# A value at the edge of a scene, its name, and the items that read or make it.
_Row = tuple[Value, str, tuple[int | None, ...]]


@dataclass(eq=False, slots=True)
class Item:
    """A box, or a port: values that enter or leave the scene."""

    label: str
    caption: str
    style: str
    """CSS classes. The first is the kind."""
    box: Box | None = None
    values: Sequence[Value] = ()
    frame: int | None = None


class Edge(NamedTuple):
    tail: int
    head: int
    label: str
    style: str = ""
    has_gradient: bool = False


@dataclass(eq=False, slots=True)
class Frame:
    """A box that is drawn open, around its children."""

    box: Box
    parent: int | None


class Twin(NamedTuple):
    """What stands opposite an item."""

    caption: str
    style: str
    saved: str


@dataclass(eq=False, slots=True)
class Scene:
    box: Box
    items: list[Item] = field(default_factory=list)
    edges: list[Edge] = field(default_factory=list)
    frames: list[Frame] = field(default_factory=list)
    twins: list[Twin] = field(default_factory=list)
    """In the mirrored view, what stands opposite each item."""


def scene_of(box: Box, is_compact: bool = False) -> Scene:
    """A compact scene has shorter words, to leave room for its mirror image."""
    scene = Scene(box)
    placed = _open_dominant(scene)
    scene.items = [item_of(child, frame) for child, frame in placed]
    starts = [child.first for child, _ in placed]

    def source_of(value: Value) -> int | None:
        if value.producer is None or not starts or value.producer < starts[0]:
            return None
        return bisect_right(starts, value.producer) - 1

    flows: dict[tuple[int, int], list[Value]] = defaultdict(list)
    readers: dict[Value, list[int]] = defaultdict(list)
    for head, (child, _) in enumerate(placed):
        for value in dict.fromkeys(child.inputs):
            if (tail := source_of(value)) is None:
                readers[value].append(head)
            else:
                flows[tail, head].append(value)
    for (tail, head), values in flows.items():
        is_saved = placed[head][0].phase == "backward" and placed[tail][0].phase != "backward"
        scene.edges.append(
            Edge(
                tail,
                head,
                describe(values, is_compact),
                "saved" if is_saved else "",
                _flows(values),
            )
        )

    _add_ports(scene, "input", [(x, x.name, tuple(heads)) for x, heads in readers.items()])
    results = _results(box)
    if is_compact:  # The rest is only saved, and crosses the gap.
        results = [pair for pair in results if pair[0].has_gradient] or results
    _add_ports(scene, "output", [(x, name, (source_of(x),)) for x, name in results])
    for item in scene.items if is_compact else ():
        if item.box is None:
            item.label, item.caption = _last_steps(item.label), describe(item.values, True)
    return scene


def _flows(values: Sequence[Value]) -> bool:
    return any(value.has_gradient for value in values)


def _last_steps(path: str) -> str:
    """The end of a long pytree path, from the start of a step."""
    if len(path) <= _COMPACT_PATH:
        return path
    starts = [found.start() for found in re.finditer(r"[\[.]", path)]
    start = next((x for x in starts if len(path) - x < _COMPACT_PATH), starts[-1] if starts else 0)
    return "…" + path[start:] if start else path


def _open_dominant(scene: Scene) -> list[tuple[Box, int | None]]:
    """A child that is most of the scene is drawn open, so that no level is a mere wrapper."""
    placed: list[tuple[Box, int | None]] = [(child, None) for child in scene.box.children]
    while placed:
        index = max(range(len(placed)), key=lambda i: placed[i][0].size)
        child, frame = placed[index]
        is_plain = child.node is None and child.kind in ("function", "module", "library", "scope")
        fits = len(placed) + len(child.children) <= _ROOM
        if not (
            is_plain
            and fits
            and child.phase != "backward"
            and child.size >= _DOMINANT * scene.box.size
        ):
            break
        scene.frames.append(Frame(child, frame))
        placed[index : index + 1] = [(inner, len(scene.frames) - 1) for inner in child.children]
    return placed


def item_of(box: Box, frame: int | None = None) -> Item:
    style: list[str] = [box.kind, box.phase]
    if box.children or box.twin:
        style.append("openable")
    if box.node:
        style += call_styles(box.node)
    elif box.calls_out:
        style.append("calls-out")
    return Item(label_of(box), caption_of(box), " ".join(style), box, frame=frame)


def label_of(box: Box) -> str:
    return f"{_PREFIXES[box.phase]}{box.label}" if box.kind != "equation" else box.label


def caption_of(box: Box) -> str:
    if box.caption or box.kind in ("operation", "equation"):
        return box.caption
    return units.count(box.size, "op")


def describe(values: Sequence[Value], is_compact: bool = False) -> str:
    if len(values) == 1:
        return str(values[0].type)
    if is_compact:
        return f"{len(values)} arrays"
    if len(values) == 2:
        return f"{values[0].type}, {values[1].type}"
    return f"{len(values)} arrays, {units.size(sum(value.nbytes for value in values))}"


def _results(box: Box) -> list[tuple[Value, str]]:
    if box.body:
        names = box.body.output_names or [""] * len(box.body.outputs)
        return [
            pair for pair in zip(box.body.outputs, names, strict=True) if pair[0].literal is None
        ]
    if box.node:  # Branches, or a loop's test and body.
        return [
            (value, "")
            for child in box.children
            for value in child.outputs
            if value.literal is None
        ]
    return [(value, "") for value in box.outputs]


def _add_ports(scene: Scene, side: str, rows: list[_Row]) -> None:
    """One port for the values of an argument that go to the same boxes."""
    groups = _grouped(rows, by_neighbours=True)
    if len(groups) > _MOST_PORTS:
        groups = _grouped(rows, by_neighbours=False)
    if len(groups) > 2 * _MOST_PORTS:
        groups = [rows]
    by_label: dict[object, list[_Row]] = defaultdict(list)
    for group in groups:  # Two ports with one name would only puzzle.
        by_label[_common_path(name for _, name, _ in group) or len(by_label)] += group
    for group in by_label.values():
        neighbours = dict.fromkeys(x for _, _, heads in group for x in heads if x is not None)
        if not neighbours and scene.box.children:
            continue
        values = [value for value, _, _ in group]
        label = _common_path(name for _, name, _ in group) or _unnamed(scene.box, side, values)
        port = len(scene.items)
        frames = {scene.items[other].frame for other in neighbours}
        frame = frames.pop() if len(frames) == 1 and side == "input" else None
        scene.items.append(Item(label, describe(values), side, values=values, frame=frame))
        ends = [(port, x) if side == "input" else (x, port) for x in neighbours]
        scene.edges += [Edge(tail, head, "", "port", _flows(values)) for tail, head in ends]


def _grouped(rows: list[_Row], by_neighbours: bool) -> list[list[_Row]]:
    groups = defaultdict(list)
    for row in rows:
        groups[row[1].partition("[")[0].partition(".")[0], by_neighbours and row[2]].append(row)
    return list(groups.values())


def _unnamed(box: Box, side: str, values: Sequence[Value]) -> str:
    is_constant = side == "input" and box.body is not None and values[0] in box.body.constants
    return "constant" if is_constant else side


def _common_path(paths: Iterable[str]) -> str:
    distinct = list(dict.fromkeys(paths))
    if len(distinct) == 1:
        return distinct[0]
    prefix = os.path.commonprefix(distinct)
    if all(path[len(prefix) :].startswith(("[", ".")) for path in distinct):
        return prefix
    return re.sub(r"[\[.][^\[.]*$", "", prefix) if re.search(r"[\[.]", prefix) else ""
