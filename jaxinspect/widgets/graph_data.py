"""A graph as the data that the panel browses: every box, and a view of each that opens."""

from collections.abc import Sequence
from dataclasses import asdict
from itertools import repeat

from ..model import Graph, Value
from ..render.backward import backward_of
from ..render.box import Box
from ..render.calls import callback_in
from ..render.drawings import Drawings
from ..render.grouping import group
from ..render.mirror import view_of
from ..render.picture import graph_notes
from ..render.rows import scope_of_sizes
from ..render.scene import Item, Scene, caption_of, label_of
from .catalog import Catalog, Json

_MOST_VALUES = 16
_MOST_IN_PORT = 64


def graphs_data(graphs: Sequence[Graph]) -> tuple[list[Json], list[Json]]:
    """Each graph's data, and the drawings that they share."""
    drawings = Drawings()
    data = [_Encoder(graph).encode(drawings) for graph in graphs]
    return data, [asdict(drawing) for drawing in drawings.draw()]


class _Encoder:
    def __init__(self, graph: Graph) -> None:
        self._graph = graph
        self._catalog = Catalog()
        self._backward = backward_of(graph)
        self._values: dict[Value, int] = {}
        self._parents: dict[Box, Box | None] = {}
        pending: list[tuple[Box, Box | None]] = [(group(graph), None)]
        while pending:
            box, parent = pending.pop()
            self._parents[box] = parent
            pending += zip(reversed(box.children), repeat(box))
        self._numbers = {box: number for number, box in enumerate(self._parents)}

    def encode(self, drawings: Drawings) -> Json:
        boxes = [self._box(box, parent) for box, parent in self._parents.items()]
        for data, (box, parent) in zip(boxes, self._parents.items(), strict=True):
            # Opening a repeat shows one of its instances, so it needs no scene.
            if (box.children or parent is None) and box.kind != "repeat":
                scene = view_of(box, self._backward)
                data["view"] = self._view(scene, drawings.add(scene))
        gradient = self._gradient()
        values = [(str(value), self._catalog.type(value.type), value.id) for value in self._values]
        return {
            "name": self._graph.name,
            "boxes": boxes,
            "values": values,
            "equations": [str(node) for node in self._graph.nodes],
            "notes": graph_notes(self._graph),
            **gradient,
            **self._catalog.tables(),
        }

    def _gradient(self) -> Json:
        """Each backward node's primal and role, and each residual's node, bytes and line."""
        graph, place = self._graph, self._catalog.place
        backward = [node for node in graph.nodes if node.primal is not None]
        sums = [node for node in backward if node.accumulates]
        return {
            "backward": [node.id for node in backward],
            "primals": [node.primal for node in backward],
            "recomputed": [node.id for node in backward if node.role == "recomputed"],
            "sums": {node.id: str(node.accumulates) for node in sums},
            "sumsUpTo": self._backward.sums_up_to,
            "residuals": [
                (x.node, x.nbytes, place(x.location), self._listing([x.value], 1)[1])
                for x in graph.residuals
            ],
            "residualScope": scope_of_sizes(graph.residuals, graph._names_a_mesh),
            "inferred": graph.inferred,
        }

    def _box(self, box: Box, parent: Box | None) -> Json:
        data: Json = {
            "label": label_of(box),
            "caption": caption_of(box),
            "kind": box.kind,
            "parent": parent and self._numbers[parent],
            "at": self._catalog.place(box.location),
            "first": box.first,
            "size": box.size,
            "inputs": self._listing(box.inputs, _MOST_VALUES),
            "outputs": self._listing(box.outputs, _MOST_VALUES),
        }
        if box.node:
            data["op"] = box.node.op
            if callback := callback_in(box.node):
                data["callback"] = callback.title
                data["operands"] = [str(x.type) for x in callback.inputs]
        if box.path:
            data["path"] = box.path
        if box.twin:
            data["twin"] = self._numbers.get(box.twin)
        return data

    def _view(self, scene: Scene, drawing: int) -> Json:
        return {
            "drawing": drawing,
            "items": tuple(map(self._item, scene.items)),
            "frames": tuple([self._numbers[frame.box] for frame in scene.frames]),
            "isMirrored": bool(scene.twins),
        }

    def _item(self, item: Item) -> int | Json:
        if item.box:
            return self._numbers[item.box]
        values = self._listing(item.values, _MOST_IN_PORT)
        return {"label": item.label, "caption": item.caption, "kind": item.style, "values": values}

    def _listing(self, values: Sequence[Value], most: int) -> tuple[int, ...]:
        """How many values there are, then the indices of the first few."""
        known, listing = self._values, [len(values)]
        for value in values[:most]:
            listing.append(known.setdefault(value, len(known)))
        return tuple(listing)
