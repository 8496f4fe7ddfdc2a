"""Finds what a forward pass saves for its backward pass, and what each equation of it is for."""

from collections import Counter
from collections.abc import Callable, Iterator
from itertools import zip_longest

from ..model import Body, Call, Node, Residual, Value


def find_residuals(
    root: Body, nodes: list[Node], differentiated: set[int], seeds: set[Value], in_rules: set[int]
) -> list[Residual]:
    """Every array that a backward pass reads but did not make, other than its cotangent.

    The constants of `in_rules`, the nodes of custom backward rules, are the backward pass's own.
    """
    residuals = []
    primals = {nodes[node.primal].call for node in nodes if node.primal is not None}
    for body in nested_bodies(root):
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
    """The zero tangents that JAX saves, as for a `select`, though no transpose reads them."""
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


def nested_bodies(body: Body) -> Iterator[Body]:
    yield body
    for node in body.nodes:
        for inner in node.bodies:
            yield from nested_bodies(inner)


def mark_residual_work(
    body: Body, call_of: Callable[[Node], object], only_saved: frozenset[Value] = frozenset()
) -> None:
    """Find the forward equations that only compute something for the backward pass to use."""
    results = set(body.outputs) - only_saved
    saved = set(only_saved)
    for node, earlier in zip_longest(body.nodes[::-1], body.nodes[-2::-1]):
        # A call's first equation is the function's own, even if only the gradient needs it.
        is_extra = earlier and call_of(earlier) is call_of(node) and earlier.phase != "backward"
        is_forward = node.phase != "backward"
        is_saving = not saved.isdisjoint(node.outputs) and results.isdisjoint(node.outputs)
        if is_forward and is_extra and is_saving:
            node.role = "residual"
        (results if is_forward and node.role != "residual" else saved).update(node.inputs)
        for inner in node.bodies:
            pairs = zip(inner.outputs, node.outputs, strict=False)
            unused = [x for x, outer in pairs if outer in saved and outer not in results]
            unused = unused if len(unused) < len(inner.outputs) else []
            mark_residual_work(inner, call_of, frozenset(unused))


def mark_accumulations(root: Body, nodes: list[Node]) -> None:
    """Tie each sum of cotangents to the forward value that was used more than once."""
    uses: Counter[Value] = Counter()
    for body in nested_bodies(root):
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
