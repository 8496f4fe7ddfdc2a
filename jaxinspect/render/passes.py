"""Puts one box in place of each backward pass. Its inside is the mirror of its forward box."""

from collections import Counter
from collections.abc import Iterator, Sequence
from itertools import groupby, pairwise

from ..model import Body, Node, Value
from .box import Box, last_inside


def runs_of(body: Body) -> Iterator[tuple[bool, list[Node]]]:
    """The runs of a body's nodes, each with whether it is a backward pass that can be mirrored."""
    has_forward = any(node.phase != "backward" for node in body.nodes)
    runs = [list(run) for _, run in groupby(body.nodes, lambda node: node.phase == "backward")]
    are_passes = [has_forward and _is_paired(nodes) for nodes in runs]
    for (before, nodes), is_pass in zip(pairwise(runs), are_passes[1:], strict=True):
        while is_pass and len(before) > 1 and _is_seed(before[-1]):
            nodes.insert(0, before.pop())
    return zip(are_passes, runs, strict=True)


def _is_paired(nodes: list[Node]) -> bool:
    return nodes[0].phase == "backward" and any(node.primal is not None for node in nodes)


def _is_seed(node: Node) -> bool:
    """Whether a node only places the 1 that a backward pass starts from on a mesh."""
    return [x.literal for x in node.inputs] == ["1.0"] and not node.outputs[0].shape


def pass_box(nodes: list[Node], last_use: dict[Value, int]) -> Box:
    first, last = nodes[0], last_inside(nodes[-1])
    box = Box("pass", "pass", first.id, last, first.location, "backward", primals=_primals(nodes))
    read = {x: None for node in nodes for x in node.inputs if x.literal is None}
    box.inputs = [x for x in read if x.producer is None or x.producer < box.first]
    box.outputs = [x for node in nodes for x in node.outputs if last_use[x] > box.last]
    box.structure = box.signature = hash(tuple([node.op for node in nodes]))
    return box


def _primals(nodes: list[Node]) -> tuple[int, ...]:
    """A sample of the forward nodes that a backward pass belongs to."""
    primals = [node.primal for node in nodes if node.primal is not None]
    return tuple(primals[:: len(primals) // 32 + 1])


def name_passes(boxes: Sequence[Box]) -> None:
    """Name each pass among these siblings after the one that holds most of its forward nodes."""
    for box in boxes:
        if box.kind == "pass":
            votes = Counter(
                x for x in boxes for primal in box.primals if x.first <= primal <= x.last
            )
            if votes:
                box.twin = votes.most_common(1)[0][0]
                box.label, box.location, box.scopes = (
                    box.twin.label,
                    box.twin.location,
                    box.twin.scopes,
                )


def forward_part(root: Box) -> Sequence[Box]:
    """The boxes of the forward pass, when the graph is that and its backward pass, and no more."""
    passes = [index for index, box in enumerate(root.children) if box.kind == "pass"]
    if not passes:
        return []
    made = {
        value for box in root.children[passes[0] :] if box.kind == "pass" for value in box.outputs
    }
    later = [box for box in root.children[passes[0] :] if box.kind != "pass"]
    return (
        [] if any(not made.isdisjoint(box.inputs) for box in later) else root.children[: passes[0]]
    )
