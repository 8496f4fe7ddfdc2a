"""What each node reads, seen through calls, and a hash of what it computes."""

from collections import Counter
from collections.abc import Hashable, Sequence
from functools import cached_property

from ..model import Body, Graph, Node, Value
from ..model.primitives import BRANCHES, CALLS, CONTROL_FLOW, LOOPS, passed_into
from .settings import literal_text, settings_of

_EFFECTS = ("io_callback", "debug_callback", "debug_print", "get", "swap", "addupdate")


class Dataflow:
    """What each node of a graph reads, followed through calls.

    A call takes what it closes over in the order of first use, so its operands say little.
    """

    def __init__(self, graph: Graph, with_digests: bool) -> None:
        self.graph, self._with_digests = graph, with_digests
        self.constants = set(graph.body.constants)
        self._passed: dict[Value, Value] = {}
        for node in graph.nodes:
            if node.bodies:
                self._open(node)

    def _open(self, node: Node) -> None:
        for body in node.bodies:
            self.constants.update(body.constants)
        if not _is_open(node):
            return
        carried, main = carried_by(node), node.bodies[-1]
        for body in node.bodies:
            self._passed.update((inner, outer) for outer, inner in passed_into(node, body))
        for test in node.bodies[:-1] if node.op in LOOPS else ():  # It reads the carry of the step.
            self._passed.update(zip(reversed(test.inputs), reversed(carried), strict=False))
        for value in carried:
            self._passed.pop(value, None)
        if node.op in CALLS:
            self._passed.update(zip(node.outputs, main.outputs, strict=False))

    def source(self, value: Value) -> Value:
        for _ in range(len(self._passed)):  # Bounded, since a damaged file may hold a cycle.
            if value not in self._passed:
                break
            value = self._passed[value]
        return value

    def reads(self, node: Node) -> list[Value]:
        """Its operands, then the results of its bodies."""
        if node.op in CALLS and node.bodies:
            return []
        returned = [value for body in node.bodies for value in body.outputs]
        return [*map(self.source, (*_operands(node), *returned))]

    @cached_property
    def results(self) -> list[Value]:
        return [*map(self.source, self.graph.outputs)]

    @cached_property
    def _hasher(self) -> "_Hasher":
        return _Hasher(self, self._with_digests)

    def computes_as(self, other: "Dataflow") -> bool:
        """Whether it is the same program, but for names and the order of independent steps."""
        if len(self.graph.nodes) != len(other.graph.nodes):
            return False
        ours, theirs = self._hasher, other._hasher
        is_same_work = Counter(ours.nodes.values()) == Counter(theirs.nodes.values())
        return is_same_work and ours.results == theirs.results

    def first_not_in(self, other: "Dataflow") -> Node | None:
        """The first node that computes something that `other` does not."""
        known = set(other._hasher.nodes.values())
        return next((x for x, number in self._hasher.nodes.items() if number not in known), None)


def carried_by(node: Node) -> list[Value]:
    """The inputs of a loop's body that change from step to step."""
    return [value for _, value in node.bodies[-1].carries]


def made_by(node: Node) -> list[Value]:
    """The inputs of its bodies that stand for no value outside."""
    if _is_open(node):
        return carried_by(node)
    return [value for body in node.bodies for value in body.inputs]


def _is_open(node: Node) -> bool:
    return bool(node.bodies) and (node.op in CALLS or node.op in CONTROL_FLOW)


def _operands(node: Node) -> Sequence[Value]:
    """The operands that do not simply pass into a body: a branch's index, or a loop's start."""
    if not _is_open(node):
        return node.inputs
    if node.op in BRANCHES:
        return node.inputs[:1]
    given = {inner: outer for outer, inner in passed_into(node, node.bodies[-1])}
    return [given[value] for value in carried_by(node) if value in given]


class _Hasher:
    """A value's hash is made of its operation, and of the hashes of that one's operands."""

    def __init__(self, flow: Dataflow, with_digests: bool) -> None:
        self._flow, self._with_digests = flow, with_digests
        self._values: dict[Value, Hashable] = {x: n for n, x in enumerate(flow.graph.inputs)}
        self._last_effect = 0
        self.nodes: dict[Node, int] = {}
        self._visit(flow.graph.body, 0)
        self.results = [*map(self._of, flow.results)]

    def _of(self, value: Value) -> Hashable:
        if value.literal:
            return literal_text(value, self._with_digests), value.dtype
        digest = value.digest if self._with_digests else ""
        return self._values.get(value, digest), value.shape, value.dtype

    def _visit(self, body: Body, context: int) -> None:
        for node in body.nodes:
            own: Hashable = node.op, settings_of(node, self._with_digests), context
            if node.bodies:
                starts = tuple(self._of(self._flow.source(x)) for x in _operands(node))
                for place, value in enumerate(made_by(node)):
                    self._values[value] = hash((own, starts, place))
                for place, inner in enumerate(node.bodies):
                    self._visit(inner, context if node.op in CALLS else hash((own, starts, place)))
            has_effect = node.op in _EFFECTS or not node.outputs
            reads = tuple(map(self._of, self._flow.reads(node)))
            number = self.nodes[node] = hash((own, reads, has_effect and self._last_effect))
            if has_effect:
                self._last_effect = number
            for place, value in enumerate(node.outputs):
                self._values[value] = hash((number, place))
