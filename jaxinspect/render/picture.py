"""One level of a graph, as SVG, DOT or text."""

from collections import deque
from collections.abc import Sequence

from ..model import Graph
from ..model.text import printable
from . import drawings, svg, units
from .backward import BackwardIndex, backward_of
from .box import Box
from .grouping import group
from .mirror import view_of
from .scene import Scene, caption_of, describe, label_of

_OUTLINE_ROWS = 40
_MOST_SPLIT = 3


def find(root: Box, name: str | None) -> Box:
    """The outermost box with this label that can be opened. `root` itself for None."""
    if name is None:
        return root
    queue = deque([root])
    names: dict[str, None] = {}
    while queue:
        box = queue.popleft()
        if box.twin and name == label_of(box):
            return box.twin
        if box.children and name in (label_of(box), box.stem):
            return box.children[0] if box.kind == "repeat" else box
        if box.children and box.kind != "repeat":
            names[label_of(box)] = None
        queue += box.children
    known = ", ".join(map(repr, list(names)[:12]))
    raise ValueError(f"There is no box named {name!r} to look inside. Choose among {known}.")


def _scene(graph: Graph, inside: str | None) -> Scene:
    return view_of(find(group(graph), inside), backward_of(graph))


def to_svg(graph: Graph, inside: str | None = None) -> str:
    scene = _scene(graph, inside)
    drawing = drawings.draw(scene)
    return svg.document(drawing.markup, drawing.width, drawing.height, label_of(scene.box))


def to_dot(graph: Graph, inside: str | None = None) -> str:
    from .dot import dot_source

    return dot_source(_scene(graph, inside))


def outline(graph: Graph) -> str:
    """The boxes as an indented list, opened level by level while it stays short."""
    root = group(graph)
    opened, level = {root}, [root]
    rows = len(root.children)
    while level := [x for box in level for x in _shown_inside(box) if _is_worth_opening(x)]:
        rows += sum(len(_shown_inside(box)) for box in level)
        if rows > _OUTLINE_ROWS:
            break
        opened.update(level)
    heading = f"{printable(graph.name)}: {units.count(len(graph.nodes), 'equation')}"
    return "\n".join(
        [
            heading + "".join(f". {x}" for x in graph_notes(graph)),
            *_split_arguments(graph),
            *_rows(root, opened, "", backward_of(graph)),
        ]
    )


def _split_arguments(graph: Graph) -> list[str]:
    split = [x for x in graph.inputs if x.type.sharding and x.type.sharding.parts]
    if not split:
        return []
    largest = sorted(split, key=lambda x: -x.nbytes)[:_MOST_SPLIT]
    listed = ", ".join(f"{units.shorten(str(x), 40)}: {x.type.sharded_text}" for x in largest)
    more = f" and {len(split) - _MOST_SPLIT:,} more" if len(split) > _MOST_SPLIT else ""
    mesh = str(largest[0].type.sharding).rpartition(" over ")[2]
    return [printable(f"Split over {mesh}: {listed}{more}")]


def graph_notes(graph: Graph) -> list[str]:
    notes = ["An error ended the trace here"] if graph.partial else []
    if graph.dropped:
        notes.append(
            f"{units.count(graph.dropped, 'more equation')} went unrecorded, past the limit"
        )
    return notes


def _shown_inside(box: Box) -> Sequence[Box]:
    return box.children[0].children if box.kind == "repeat" else box.children


def _is_worth_opening(box: Box) -> bool:
    inner = box.children[0] if box.kind == "repeat" else box
    is_jnp = inner.kind == "operation" and all(x.location == inner.location for x in inner.children)
    return bool(inner.children) and not is_jnp


def _backward_note(box: Box, backward: BackwardIndex) -> str:
    if not backward.is_mirrored(box):
        return ""
    derivative = backward.of(box)
    notes = [f"∂ {units.count(derivative.equations, 'op')}"]
    notes += [f"{derivative.recomputed:,} recomputed"] if derivative.recomputed else []
    notes += [f"saves {units.size(derivative.saved)}"] if derivative.saved else []
    return f" ⇄ {', '.join(notes)}"


def _rows(box: Box, opened: set[Box], indent: str, backward: BackwardIndex) -> list[str]:
    rows, children = [], _shown_inside(box)
    for child in children:
        is_last = child is children[-1]
        caption = f" ({caption_of(child)})" if caption_of(child) else ""
        result = f" → {describe(child.outputs)}" if child.outputs else ""
        result += _backward_note(child, backward)
        place = f"  {child.location}" if child.location else ""
        rows.append(
            printable(
                f"{indent}{'└' if is_last else '├'} {label_of(child)}{caption}{result}{place}"
            )
        )
        if child in opened:
            rows += _rows(child, opened, indent + ("  " if is_last else "│ "), backward)
    return rows
