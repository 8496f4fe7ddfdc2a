"""What each equation of a gradient is for."""

from collections import Counter
from collections.abc import Iterator
from itertools import groupby

from ..model import Body, Node, Value


def bodies_in(body: Body) -> Iterator[Body]:
    yield body
    for node in body.nodes:
        for inner in node.bodies:
            yield from bodies_in(inner)


def mark_residual_work(body: Body, only_saved: frozenset[Value] = frozenset()) -> None:
    """Find the forward equations that only compute something for the backward pass to use."""
    results = set(body.outputs) - only_saved
    saved = set(only_saved)
    for _, run in groupby(reversed(body.nodes), lambda node: (node.call, node.phase == "backward")):
        nodes = list(run)
        for node in nodes:
            is_saving = any(x in saved for x in node.outputs) and results.isdisjoint(node.outputs)
            # A call's first equation is the function's own, even if only the gradient needs it.
            if node.phase != "backward" and is_saving and node is not nodes[-1]:
                node.role = "residual"
            is_for_backward = node.phase == "backward" or node.role == "residual"
            (saved if is_for_backward else results).update(node.inputs)
            for inner in node.bodies:
                pairs = zip(inner.outputs, node.outputs, strict=False)
                unused = [x for x, outer in pairs if outer in saved and outer not in results]
                mark_residual_work(
                    inner, frozenset(unused if len(unused) < len(inner.outputs) else ())
                )


def mark_accumulations(root: Body, nodes: list[Node]) -> None:
    """Tie each sum of cotangents to the forward value that was used more than once."""
    uses: Counter[Value] = Counter()
    for body in bodies_in(root):
        forward = [x for x in body.nodes if x.phase != "backward" and x.role != "residual"]
        uses.update(value for node in forward for value in node.inputs)
        uses.update(body.outputs)
    readers = {node.id: node.primal for node in nodes}
    sums: Counter[tuple[int, Value]] = Counter()
    for node in nodes:
        if node.op != "add_any" or node.phase != "backward" or node.primal is None or node.role:
            continue
        reader, total = nodes[node.primal], node.outputs[0]
        fanned = [
            value
            for value in dict.fromkeys(reader.inputs)
            if uses[value] > 1 and (value.shape, value.dtype) == (total.shape, total.dtype)
        ]
        if not fanned:
            continue  # A sum within one derivative's formula.
        earlier = node.inputs[0].producer
        evidence: tuple[Value | None, ...] = ()
        if earlier is not None and (other := readers[earlier]) is not None:
            evidence = (
                (nodes[earlier].accumulates,) if nodes[earlier].accumulates else nodes[other].inputs
            )
        value = max(fanned, key=lambda x: (x in evidence, -sums[reader.id, x]))
        sums[reader.id, value] += 1
        node.role, node.accumulates = "accumulation", value
    for node in nodes:
        if node.accumulates and node.accumulates.producer is not None:
            node.primal = node.accumulates.producer
            node.location = nodes[node.primal].location
