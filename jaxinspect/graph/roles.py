"""What each equation of a gradient is for."""

from collections import Counter
from collections.abc import Iterator
from itertools import zip_longest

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
    for node, earlier in zip_longest(body.nodes[::-1], body.nodes[-2::-1]):
        # A call's first equation is the function's own, even if only the gradient needs it.
        is_extra = earlier and earlier.call is node.call and earlier.phase != "backward"
        is_forward = node.phase != "backward"
        is_saving = not saved.isdisjoint(node.outputs) and results.isdisjoint(node.outputs)
        if is_forward and is_extra and is_saving:
            node.role = "residual"
        (results if is_forward and node.role != "residual" else saved).update(node.inputs)
        for inner in node.bodies:
            pairs = zip(inner.outputs, node.outputs, strict=False)
            unused = [x for x, outer in pairs if outer in saved and outer not in results]
            mark_residual_work(inner, frozenset(unused if len(unused) < len(inner.outputs) else ()))


def mark_accumulations(root: Body, nodes: list[Node]) -> None:
    """Tie each sum of cotangents to the forward value that was used more than once."""
    uses: Counter[Value] = Counter()
    for body in bodies_in(root):
        forward = [x for x in body.nodes if x.phase != "backward" and x.role != "residual"]
        uses.update([value for node in forward for value in node.inputs])
        uses.update(body.outputs)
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
        if earlier is not None and (other := nodes[earlier].primal) is not None:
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
