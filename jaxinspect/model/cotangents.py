"""Finds the array in which the backward pass holds a forward value's gradient."""

from collections import defaultdict

from .graph import Graph, Node, Value


class Cotangents:
    """Only nodes are paired, so this follows values by their types, and never guesses."""

    def __init__(self, graph: Graph) -> None:
        self._readers: dict[Value, list[Node]] = defaultdict(list)
        self._twins: dict[int, list[Node]] = defaultdict(list)
        self._sums: dict[Value, Value] = {}
        for node in graph.nodes:
            if node.accumulates:
                self._sums[node.accumulates] = node.outputs[0]  # The last is the whole sum.
            elif node.phase == "forward" and any(x.has_gradient for x in node.outputs):
                for value in node.inputs:
                    self._readers[value].append(node)
            elif node.primal is not None and node.role not in ("residual", "recomputed"):
                self._twins[node.primal].append(node)

    def of(self, value: Value) -> Value | None:
        while value.has_gradient and value not in self._sums and len(self._readers[value]) == 1:
            (reader,) = self._readers[value]
            if reader.op != "add" or not _is_like(reader.outputs[0], value):
                return self._given_by(reader, value)
            value = reader.outputs[0]  # An addition passes its gradient on unchanged.
        return self._sums.get(value)

    def _given_by(self, reader: Node, value: Value) -> Value | None:
        """What the reader's twins give, unless it could belong to another operand."""
        if sum(x.has_gradient and _is_like(x, value) for x in reader.inputs) > 1:
            return None
        twins = self._twins[reader.id]
        used = {x for node in twins for x in node.inputs}
        given = [x for node in twins for x in node.outputs if x not in used and _is_like(x, value)]
        return given[0] if len(given) == 1 else None


def _is_like(a: Value, b: Value) -> bool:
    return (a.shape, a.dtype) == (b.shape, b.dtype)
