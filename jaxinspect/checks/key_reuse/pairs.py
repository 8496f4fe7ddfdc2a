"""One random choice for two arrays that belong together, as an image and its labels do."""

import math

from ...execute.runs import Run
from ...model import Graph, Value
from .draws import drawn_by, made_from
from .uses import Use


def are_paired(first: Use, second: Use, run: Run) -> bool:
    """Whether equal draws only flip, crop or index unrelated arrays with one leading axis.

    Arrays of one type are more likely two samples, each of which should have had its own choice.
    """
    if (first.action, first.shape, first.steps) != (second.action, second.shape, second.steps):
        return False
    ours, theirs = drawn_by(first, run), drawn_by(second, run)
    if ours is None or theirs is None:
        return False
    earlier, later = (made_from(x, run.graph.body) for x in (ours, theirs))
    one, other = _steered(ours, earlier, run.graph), _steered(theirs, later, run.graph)
    if one is None or other is None or other in earlier:
        return False
    return one.shape[0] == other.shape[0] and (one.shape, one.dtype) != (other.shape, other.dtype)


def _steered(drawn: Value, marked: set[Value], graph: Graph) -> Value | None:
    """The first larger array that the draw meets, if it meets it as a test or an index."""
    for node in graph.nodes:
        if marked.isdisjoint(node.inputs) or (node.bodies and node.op != "cond"):
            continue
        arrays = [x for x in node.inputs if x not in marked and _size(x) > _size(drawn)]
        if not arrays:
            continue
        is_test = node.op in ("select_n", "cond") and node.inputs[0] in marked
        is_index = node.op in ("gather", "dynamic_slice") and node.inputs[0] not in marked
        return arrays[0] if is_test or is_index else None
    return None


def _size(value: Value) -> int:
    return math.prod(map(int, value.shape))
