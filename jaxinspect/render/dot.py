"""A scene as DOT source, for Graphviz and the tools that read it."""

import graphviz

from ..model.text import printable
from .scene import Scene, label_of

_FILLS = {
    "backward": "#fdeee0",
    "callback": "#f4e6fa",
    "control": "#e1f4ec",
    "input": "#f3f5f9",
    "output": "#f3f5f9",
}


def dot_source(scene: Scene) -> str:
    font = {"fontname": "monospace", "fontsize": "10"}
    graph = graphviz.Digraph(
        node_attr={"shape": "box", "style": "rounded,filled", **font}, edge_attr=font
    )
    graph.attr(label=_label(label_of(scene.box)), labelloc="t", **font)
    _add_members(graph, scene, None)
    for index, twin in enumerate(scene.twins):
        if "dim" not in twin.style:
            graph.node(
                f"b{index}",
                _label(f"∂ {scene.items[index].label}", twin.caption),
                fillcolor=_FILLS["backward"],
            )
        if twin.saved and "dim" not in twin.style:
            graph.edge(f"n{index}", f"b{index}", twin.saved, style="dotted", constraint="false")
    for edge in scene.edges:
        if "flowing" in edge.style:
            graph.edge(f"b{edge.tail}", f"b{edge.head}", dir="back")
        style = "dotted" if edge.style == "saved" else None
        graph.edge(f"n{edge.tail}", f"n{edge.head}", _label(edge.label) or None, style=style)
    return str(graph.source)


def _add_members(graph: graphviz.Digraph, scene: Scene, frame: int | None) -> None:
    for index, item in enumerate(scene.items):
        if item.frame == frame:
            fill = next((_FILLS[x] for x in reversed(item.style.split()) if x in _FILLS), "#e3edfc")
            graph.node(f"n{index}", _label(item.label, item.caption), fillcolor=fill)
    for index, inner in enumerate(scene.frames):
        if inner.parent == frame:
            cluster = graphviz.Digraph(f"cluster{index}")
            cluster.attr(label=_label(label_of(inner.box)), labeljust="l", style="rounded")
            _add_members(cluster, scene, index)
            graph.subgraph(cluster)


def _label(*lines: str) -> str:
    """Escape text for a DOT label.

    Graphviz reads backslashes, entities and `<...>` in a label. None of the user's may count.
    """
    literal = (graphviz.escape(printable(line).replace("&", "&amp;")) for line in lines if line)
    label: str = graphviz.nohtml("\\n".join(literal))
    return label
