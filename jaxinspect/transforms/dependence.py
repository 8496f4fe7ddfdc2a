"""Which values and equations depend on certain inputs."""

from ..model import Body, Graph, Node, Value


def spread(body: Body, marked: set[Value]) -> None:
    """Add to `marked` every value of `body`, nested ones too, that depends on one in it."""
    for node in body.nodes:
        if marked.isdisjoint(node.inputs):
            continue
        if node.op not in ("jit", "scan", "while", "cond", "remat2", "shard_map", "closed_call"):
            marked.update(node.outputs)
            for inner in node.bodies:
                marked.update(inner.inputs)
                spread(inner, marked)
            continue
        if node.op == "cond" and node.inputs[0] in marked:
            marked.update(node.outputs)
        for inner in reversed(node.bodies) if node.op == "while" else node.bodies:
            _spread_inside(node, inner, marked)


def spread_from_within(graph: Graph, marked: set[Value]) -> None:
    """As `spread`, where some of the marked values lie inside calls, loops or branches."""
    for node in reversed(graph.nodes):  # Inner ones first.
        for body in node.bodies:
            if any(not marked.isdisjoint(inner.outputs) for inner in body.nodes):
                if len(body.outputs) == len(node.outputs):
                    _spread_inside(node, body, marked)
                else:
                    spread(body, marked)
    spread(graph.body, marked)


def _spread_inside(node: Node, body: Body, marked: set[Value]) -> None:
    operands, is_test = node.inputs, node.op == "while" and body.name == "condition"
    if is_test:  # It has constants of its own, ahead of those of the loop's body.
        carried = len(node.outputs)
        operands = operands[: len(body.inputs) - carried] + operands[len(operands) - carried :]
    passed = zip(reversed(operands), reversed(body.inputs), strict=False)
    marked.update(inner for outer, inner in passed if outer in marked)
    spread(body, marked)
    while fresh := [start for end, start in body.carries if end in marked and start not in marked]:
        marked.update(fresh)
        spread(body, marked)
    if not is_test:
        marked.update(
            outer
            for outer, inner in zip(node.outputs, body.outputs, strict=True)
            if inner in marked
        )
        marked.update(
            outer
            for outer, (_, start) in zip(node.outputs, body.carries, strict=False)
            if start in marked
        )


def mark_tangents(body: Body, nodes: list[Node], seeds: set[Value]) -> None:
    """Give the tangent phase to each equation whose every result depends on the seeds."""
    marked = set(seeds)
    spread(body, marked)
    for node in nodes:
        if node.outputs and marked.issuperset(node.outputs):
            node.phase = "tangent"
