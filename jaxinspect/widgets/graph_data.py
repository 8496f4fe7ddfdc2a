"""A graph as the data that the panel browses: every box, and a view of each that opens.

Boxes, values and equations are tables, stored by column. Values are referred to by id.
"""

from collections.abc import Sequence
from dataclasses import asdict
from functools import cache
from itertools import chain, count

from ..graph.residuals import nested_bodies
from ..model import Graph, Node, Value
from ..model.text import printable
from ..render.backward import backward_of
from ..render.calls import callback_in
from ..render.drawings import Drawings
from ..render.picture import graph_notes
from ..render.rows import scope_of_sizes
from ..render.scene import caption_of, label_of
from ..render.views import View, Views
from .catalog import Catalog, Json

_MOST_IN_PORT = 64


def graphs_data(graphs: Sequence[Graph]) -> tuple[list[Json], list[Json]]:
    """Each graph's data, and the drawings that they share."""
    drawings = Drawings()
    views = [Views(graph, drawings) for graph in graphs]
    data = cache(lambda: [*map(_graph_data, graphs, views)])
    drawn = drawings.draw(meanwhile=data)
    return data(), [*map(asdict, drawn)]


def _graph_data(graph: Graph, views: Views) -> Json:
    catalog = Catalog()
    return {
        "name": graph.name,
        "boxes": _boxes(views, catalog),
        "views": [(number, *_view(view)) for number, view in views.by_number.items()],
        "values": _values(graph, catalog),
        "equations": _equations(graph.nodes),
        "notes": graph_notes(graph),
        **_gradient(graph, catalog),
        **catalog.tables(),
    }


def _boxes(views: Views, catalog: Catalog) -> Json:
    boxes, numbers = views.boxes, views.numbers
    callers = [(numbers[x], callback_in(x.node)) for x in boxes if x.calls_out and x.node]
    return {
        "label": [*map(label_of, boxes)],
        "caption": [*map(caption_of, boxes)],
        "kind": [box.kind for box in boxes],
        "op": [box.node and box.node.op for box in boxes],
        "path": [box.path for box in boxes],
        "childCount": [len(box.children) for box in boxes],
        "at": catalog.places([box.location for box in boxes]),
        "first": [box.first for box in boxes],
        "last": [box.last for box in boxes],
        "inputs": _lists([box.inputs for box in boxes]),
        "outputs": _lists([box.outputs for box in boxes]),
        "twins": [(numbers[box], numbers.get(box.twin)) for box in boxes if box.twin],
        "callbacks": [
            (number, callback.title, [str(x.type) for x in callback.inputs])
            for number, callback in callers
            if callback
        ],
    }


def _view(view: View) -> tuple[object, ...]:
    ports = [
        (label, caption, style, len(values), *[x.id for x in values[:_MOST_IN_PORT]])
        for label, caption, style, values, _ in view.ports
    ]
    return view.drawing, view.is_mirrored, view.boxes, view.frames, ports


def _values(graph: Graph, catalog: Catalog) -> Json:
    ends = [x.inputs + x.constants + x.outputs for x in nested_bodies(graph.body)]
    lists = chain(ends, [x.inputs for x in graph.nodes], [x.outputs for x in graph.nodes])
    values = dict.fromkeys(chain.from_iterable(lists))
    return {
        "id": [x.id for x in values],
        "type": catalog.types([x.type for x in values]),
        "names": {x.id: str(x) for x in values if x.literal or x.name},
    }


def _equations(nodes: list[Node]) -> Json:
    """The parts of each node's text, which the browser joins when it is shown."""
    texts = [f"{x.op}[{x.params}]" if x.params else x.op for x in nodes]
    numbers = dict(zip(dict.fromkeys(texts), count()))
    return {
        "operations": [*map(printable, numbers)],
        "operation": [numbers[text] for text in texts],
        "inputs": _lists([x.inputs for x in nodes]),
        "outputs": _lists([x.outputs for x in nodes]),
    }


def _gradient(graph: Graph, catalog: Catalog) -> Json:
    """Each backward node's primal and role, and each residual's node, bytes, line and value."""
    backward = [node for node in graph.nodes if node.primal is not None]
    return {
        "backward": [node.id for node in backward],
        "primals": [node.primal for node in backward],
        "recomputed": [node.id for node in backward if node.role == "recomputed"],
        "sums": {node.id: str(node.accumulates) for node in backward if node.accumulates},
        "sumsUpTo": backward_of(graph).sums_up_to,
        "residuals": [
            (x.node, x.nbytes, catalog.place(x.location), x.value.id) for x in graph.residuals
        ],
        "residualScope": scope_of_sizes(graph.residuals, graph._names_a_mesh),
        "inferred": graph.inferred,
    }


def _lists(lists: Sequence[Sequence[Value]]) -> Json:
    """A column with a list of values in each row: their lengths, and all their ids in a row."""
    return {"lengths": [*map(len, lists)], "ids": [x.id for values in lists for x in values]}
