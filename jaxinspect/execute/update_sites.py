"""The node, and the user's line, that give a parameter its next value."""

from collections.abc import Sequence

from ..model import Location, Node, Value
from ..model.primitives import PLACEMENTS
from ..model.progress import Progress
from .runs import Runs


def updating_node(nodes: Sequence[Node], value: Value) -> Node | None:
    """The innermost node that computes a value."""
    node = None
    while value.producer is not None:
        node = nodes[value.producer]
        body = node.bodies[-1] if node.bodies else None
        # JAX adds some of its own, such as the axis that pmap puts back.
        is_added = body is None and node.location is None and len(node.inputs) == 1
        if is_added or node.op in PLACEMENTS:
            value = node.inputs[node.outputs.index(value) if node.op in PLACEMENTS else 0]
            continue
        if body is None or len(body.outputs) != len(node.outputs) or not body.nodes:
            break
        if all(x.location in (node.location, None) for x in body.nodes):
            break
        value = body.outputs[node.outputs.index(value)]
    return node


def site_of_value(runs: Runs, value: int, progress: Progress) -> Location | None:
    """The user's line that made a value of the log."""
    if (made := runs.steps.maker_of(value, progress)) is None:
        return None
    entry, operation, position = made
    run = runs.run_of(entry)
    found = (
        run.graph.outputs[position]
        if entry.is_call
        else run.value_of(entry.operations[operation].results[position])
    )
    node = found and updating_node(run.graph.nodes, found)
    return (node.location if node else None) or entry.location
