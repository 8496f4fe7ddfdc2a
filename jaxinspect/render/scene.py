"""What is on screen when one box is open: its children, their ports, and the edges between."""

from bisect import bisect_right
from collections import defaultdict
from collections.abc import Sequence
from dataclasses import dataclass, field
from operator import attrgetter
from typing import NamedTuple

from ..model import Value
from . import units
from .box import Box
from .calls import call_styles
from .ports import Row, last_steps, ports_of

_ROOM = 18
_DOMINANT = 0.55
_PREFIXES = {"forward": "", "backward": "∂ ", "tangent": "δ "}
_has_gradient = attrgetter("has_gradient")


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
    input_path: str = ""
    """For an input port, the path that its label is made from. It begins each value's name."""


class Edge(NamedTuple):
    tail: int
    head: int
    label: str
    style: str = ""
    has_gradient: bool = False


@dataclass(eq=False, slots=True)
class OpenBox:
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
    frames: list[OpenBox] = field(default_factory=list)
    twins: list[Twin] = field(default_factory=list)
    """In the mirrored view, what stands opposite each item."""


def scene_of(box: Box, is_compact: bool = False) -> Scene:
    """The inside of a box.

    A compact scene has shorter words, to leave room for its mirror image.
    """
    scene = Scene(box)
    placed = _open_dominant(scene)
    scene.items = [item_of(child, frame) for child, frame in placed]
    starts = [child.first for child, _ in placed]

    def source_of(value: Value) -> int | None:
        after = 0 if value.producer is None else bisect_right(starts, value.producer)
        return after - 1 if after else None

    passed: dict[tuple[int, int], list[Value]] = defaultdict(list)
    readers: dict[Value, tuple[int, ...]] = {}
    for head, (child, _) in enumerate(placed):
        for value in dict.fromkeys(child.inputs):
            if (tail := source_of(value)) is None:
                readers[value] = (*readers.get(value, ()), head)
            else:
                passed[tail, head].append(value)
    for (tail, head), values in passed.items():
        is_saved = placed[head][0].phase == "backward" and placed[tail][0].phase != "backward"
        label, style = describe(values, is_compact), "saved" if is_saved else ""
        scene.edges.append(Edge(tail, head, label, style, flows(values)))

    _add_ports(scene, "input", [(x, x.name, heads) for x, heads in readers.items()], is_compact)
    results = _results(box)
    if is_compact:  # The rest is only saved, and crosses the gap.
        results = [pair for pair in results if pair[0].has_gradient] or results
    _add_ports(scene, "output", [(x, name, (source_of(x),)) for x, name in results], is_compact)
    return scene


def flows(values: Sequence[Value]) -> bool:
    return any(map(_has_gradient, values))


def _open_dominant(scene: Scene) -> list[tuple[Box, int | None]]:
    """Draw some children open, so that no level is a mere wrapper."""
    placed: list[tuple[Box, int | None]] = [(child, None) for child in scene.box.children]
    while (index := _dominant([child for child, _ in placed], scene.box.size)) is not None:
        child, frame = placed[index]
        scene.frames.append(OpenBox(child, frame))
        placed[index : index + 1] = [(inner, len(scene.frames) - 1) for inner in child.children]
    return placed


def _dominant(boxes: list[Box], size: int) -> int | None:
    """Which to open: most of the scene, or the one library call that hides the user's code."""
    if all(box.node for box in boxes):
        return None
    holders = [index for index, box in enumerate(boxes) if box.holds_users_code]
    is_hidden = len(holders) == 1 and boxes[holders[0]].kind == "library"
    sizes = [box.last - box.first for box in boxes]
    box = boxes[index := holders[0] if is_hidden else sizes.index(max(sizes))]
    if box.node or box.phase == "backward" or len(boxes) + len(box.children) > _ROOM:
        return None
    if box.kind == "library":
        return index if is_hidden or len(boxes) == 1 else None
    is_most = box.size >= _DOMINANT * size
    return index if is_most and box.kind in ("function", "module", "scope") else None


def item_of(box: Box, frame: int | None = None) -> Item:
    style: list[str] = [box.kind, box.phase]
    if box.children or box.twin:
        style.append("openable")
    if box.node and (box.calls_out or box.node.bodies):
        style += call_styles(box.node)
    elif box.calls_out:
        style.append("calls-out")
    return Item(label_of(box), caption_of(box), " ".join(style), box, (), frame)


def label_of(box: Box) -> str:
    return f"{_PREFIXES[box.phase]}{box.label}" if box.kind != "equation" else box.label


def caption_of(box: Box) -> str:
    if box.caption or box.kind in ("operation", "equation"):
        return box.caption
    return units.count(box.size, "op")


def describe(values: Sequence[Value], is_compact: bool = False) -> str:
    if len(values) == 1:
        return values[0].type.sharded_text
    if is_compact:
        return f"{len(values)} arrays"
    if len(values) == 2:
        return f"{values[0].type.sharded_text}, {values[1].type.sharded_text}"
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


def _add_ports(scene: Scene, side: str, rows: list[Row], is_compact: bool) -> None:
    for path, group in ports_of(rows):
        values, neighbours = [], {}
        for value, _, ends in group:
            values.append(value)
            for end in ends:
                if end is not None:
                    neighbours[end] = True
        if not neighbours and scene.box.children:
            continue
        label = path or _unnamed(scene.box, side, values)
        label = last_steps(label) if is_compact else label
        port, has_gradient = len(scene.items), flows(values)
        frames = {scene.items[x].frame for x in neighbours} if scene.frames else set()
        frame = frames.pop() if len(frames) == 1 and side == "input" else None
        caption, input_path = describe(values, is_compact), path if side == "input" else ""
        scene.items.append(Item(label, caption, side, None, values, frame, input_path))
        for other in neighbours:
            tail, head = (port, other) if side == "input" else (other, port)
            scene.edges.append(Edge(tail, head, "", "port", has_gradient))


def _unnamed(box: Box, side: str, values: Sequence[Value]) -> str:
    return "constant" if side == "input" and values[0] in box.constants else side
