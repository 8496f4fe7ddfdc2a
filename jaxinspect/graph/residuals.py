"""Finds what a forward pass saves for its backward pass."""

from ..model import Body, Call, Node, Residual, Value
from .roles import bodies_in


def find_residuals(
    root: Body, nodes: list[Node], differentiated: set[int], seeds: set[Value], in_rules: set[int]
) -> list[Residual]:
    """Every array that a backward pass reads but did not make, other than its cotangent.

    The constants of `in_rules`, the nodes of custom backward rules, are the backward pass's own.
    """
    residuals = []
    primals = {nodes[node.primal].call for node in nodes if node.primal is not None}
    for body in bodies_in(root):
        forward = [
            node for node in body.nodes if node.id in differentiated and node.phase != "backward"
        ]
        if not forward:
            continue
        readers = {value: node for node in reversed(forward) for value in node.inputs}
        inputs = set(body.inputs)
        read = {x: node for node in body.nodes if node.phase == "backward" for x in node.inputs}
        for value, reader in read.items():
            if value.literal is not None or value in seeds:
                continue
            if value.producer in differentiated and nodes[value.producer].phase != "backward":
                residuals.append(computed_residual(value, nodes))
            elif (
                value in readers
                or value in inputs
                or (value.producer is None and reader.id not in in_rules)
            ):
                residuals.append(Residual(value, None, readers.get(value, reader).location))
        for node in _unread_zeros(body, forward, primals):
            residuals.append(Residual(node.outputs[0], node.id, node.location))
    return sorted(residuals, key=lambda residual: residual.value.id)


def computed_residual(value: Value, nodes: list[Node]) -> Residual:
    maker = _maker_of(value, nodes)
    return Residual(value, maker.id, maker.location)


def _unread_zeros(body: Body, forward: list[Node], primals: set[Call]) -> list[Node]:
    """JAX saves the zero tangent of an operand, as of a `select`, though no transpose reads it."""
    read = {value for node in body.nodes for value in node.inputs}.union(body.outputs)
    broadcasts = (
        node for node in forward if node.op == "broadcast_in_dim" and node.call in primals
    )
    return [x for x in broadcasts if x.outputs[0] not in read and not x.outputs[0].has_gradient]


def _maker_of(value: Value, nodes: list[Node]) -> Node:
    """The innermost equation that computes it. A loop stacks what its body makes."""
    assert value.producer is not None
    node = nodes[value.producer]
    # A checkpoint passes what it saves through this, so that XLA keeps its precision.
    if node.op == "reduce_precision" and node.inputs[0].producer is not None:
        return _maker_of(node.inputs[0], nodes)
    made = [
        body.outputs[node.outputs.index(value)]
        for body in node.bodies
        if len(body.outputs) == len(node.outputs)
    ]
    # The branches that do not need a residual fill it with zeros.
    made = [
        x
        for x in made
        if x.producer is not None and any(y.literal is None for y in nodes[x.producer].inputs)
    ]
    return _maker_of(made[0], nodes) if made else node
