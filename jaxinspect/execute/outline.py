"""A graph as its author reads it: functions, their lines, and what each line reads and gives."""

import re
from collections import defaultdict
from collections.abc import Sequence
from typing import NamedTuple

from ..model import Body, Graph, Location, Node, Value
from ..model.graph import Call
from ..model.primitives import passed_into
from ..render.backward import backward_of

_ASSIGNMENT = re.compile(r"(\w+)\s*(?::[^=]+|[-+*/])?=(?!=)")


class StackLevel(NamedTuple):
    """One frame of a node's Python stack: a function of the user's, and its current line."""

    call: Call | None
    """None for work that a library does on its own."""
    line: Location | None


class Outline:
    """Indexes a graph by Python function and line, and names its values."""

    def __init__(self, graph: Graph) -> None:
        self.graph = graph
        self.holder: dict[Node, Node | None] = {}
        self.body: dict[Node, Body] = {}
        self.index: dict[Node, int] = {}
        self.levels: dict[Node, tuple[StackLevel, ...]] = {}
        """Each node's stack within its own body, outermost first."""
        self.with_lines: set[Node] = set()
        """The nodes that hold the user's lines."""
        self.with_python: set[Node] = set()
        """The nodes that hold Python lines of the user's or of a library's."""
        self.owner: dict[Value, tuple[Body, Node | None]] = {}
        """Each value's body, and the node that holds that."""
        self._readers: dict[Value, list[Node]] = defaultdict(list)
        self._forward_nodes: dict[Call, list[Node]] = defaultdict(list)
        self._result_nodes: dict[Call, Node] = {}
        self._last_sum: dict[Value, Node] = {}
        self._add(graph.body, None)
        self._has_lines = any(levels[0].call for levels in self.levels.values())

    def _add(self, body: Body, holder: Node | None) -> None:
        self.owner.update(dict.fromkeys((*body.inputs, *body.constants), (body, holder)))
        previous: tuple[StackLevel, ...] = ()
        for index, node in enumerate(body.nodes):
            self.holder[node], self.body[node], self.index[node] = holder, body, index
            self.owner.update(dict.fromkeys(node.outputs, (body, holder)))
            for value in node.inputs:
                self._readers[value].append(node)
            if node.phase == "forward" and node.role != "residual":
                self._forward_nodes[node.call].append(node)
            if node.accumulates:
                self._last_sum[node.accumulates] = node
            for inner in node.bodies:
                self._add(inner, node)
            calls = _functions_around(node)
            own = [call for call in calls if not call.is_library]
            line = node.call.location or node.location
            lines = [*(call.location for call in own[1:]), line]
            if own:
                previous = tuple(map(StackLevel, own, lines))
            elif calls:  # Only what JAX adds belongs to the line before.
                previous = ()
            self.levels[node] = previous or (StackLevel(None, line),)
            if holder and (own or node in self.with_lines):
                self.with_lines.add(holder)
            if holder and (calls or node in self.with_python):
                self.with_python.add(holder)

    def is_on_a_line(self, node: Node) -> bool:
        """Whether a node is on a line of the user's, or the program has no such lines at all."""
        return self.levels[node][0].call is not None or not self._has_lines

    def holders(self, node: Node | None) -> list[Node]:
        """The nodes that enclose `node`, outermost first, then `node` itself."""
        return [*self.holders(self.holder[node]), node] if node else []

    def after(self, node: Node) -> Node | None:
        nodes, index = self.body[node].nodes, self.index[node] + 1
        return nodes[index] if index < len(nodes) else None

    def statement(self, first: Node, depth: int) -> list[Node]:
        """The rest of a line, from `first` on, with the functions that the line calls."""
        level, nodes = self.levels[first][depth], [first]
        while (node := self.after(nodes[-1])) and self.levels[node][depth : depth + 1] == (level,):
            nodes.append(node)
        return nodes

    def begins_line(self, node: Node, depth: int) -> bool:
        index = self.index[node]
        earlier = self.levels[self.body[node].nodes[index - 1]] if index else ()
        return earlier[depth : depth + 1] != (self.levels[node][depth],)

    def reads(self, nodes: Sequence[Node]) -> list[Value]:
        """The values that these nodes read but do not compute."""
        outer = self._outermost(nodes)
        made = {value for node in outer for value in node.outputs}
        taken = (x for node in outer for x in node.inputs if x not in made and x.literal is None)
        return list(dict.fromkeys(taken))

    def gives(self, nodes: Sequence[Node], last: int | None = None) -> list[Value]:
        """The results of these nodes that others read, last first, without mere residuals.

        In a backward pass their own contributions come first, then any sum that includes others'.
        `last` is the last forward node that they stand for.
        """
        if last is None:
            last = max((x.primal for x in nodes if x.primal is not None), default=-1)
        sums_up_to, outer = backward_of(self.graph).sums_up_to, self._outermost(nodes)
        sums = [x for x in outer if sums_up_to.get(x.id, -1) > last]
        shared = set(sums)
        own = self._gives([x for x in nodes if x not in shared])
        return own + [x for node in reversed(sums) for x in node.outputs]

    def _gives(self, nodes: Sequence[Node]) -> list[Value]:
        outer, inside = self._outermost(nodes), set(nodes)
        own = [node for node in outer if node.role not in ("residual", "recomputed")] or outer

        given = [x for node in reversed(own) for x in node.outputs if self._leaves(x, node, inside)]
        return given or [value for node in own[-1:] for value in node.outputs]

    def _leaves(self, value: Value, node: Node, inside: set[Node]) -> bool:
        if any(x not in inside and not _only_saves(x, node) for x in self._readers[value]):
            return True
        results, holder = self.body[node].outputs, self.holder[node]
        if holder is None or len(holder.outputs) != len(results):
            return value in results
        outer = (
            self._readers[y] for x, y in zip(results, holder.outputs, strict=True) if x is value
        )
        return any(
            not readers or not all(_only_saves(x, holder) for x in readers) for readers in outer
        )

    def _outermost(self, nodes: Sequence[Node]) -> list[Node]:
        inside = set(nodes)
        return [node for node in nodes if self.holder[node] not in inside]

    def name_of(self, value: Value) -> str:
        """A value's pytree path, else the variable that it is assigned to, else its operation."""
        if value.producer is None:
            return self._input_name(value)
        node = self.graph.nodes[value.producer]
        if node.phase == "forward" and (variable := self._variable_of(value, node)):
            return variable
        results = zip(self.graph.outputs, self.graph.body.output_names, strict=False)
        is_derivative = node.phase != "forward"
        result = next((f" → {name}" for x, name in results if x is value and name), "")
        return self._operation_name(value, node) + (result if is_derivative else "")

    def _operation_name(self, value: Value, node: Node) -> str:
        """Name a value after its operation, and say so if it is only an intermediate."""
        name = node.call.name
        if node.role == "recomputed":
            return f"recomputed for ∂ {name} ({node.op})"
        if self.only_saves(node):
            return f"saved for ∂ {name} ({node.op})"
        if node.op == "add_any" and node.phase == "backward":
            if node.accumulates is None:
                return "sum of gradients"
            uses = "all uses" if self._last_sum[node.accumulates] is node else "uses so far"
            return f"∂ {self.name_of(node.accumulates)}, sum of {uses}"
        own = [x for x in node.outputs if not self.is_extra_result(x, node)]
        if value not in own:
            return f"saved for ∂ {name} (result {node.outputs.index(value)})"
        place = f"[{own.index(value)}]" if len(own) > 1 else ""
        if node.phase == "forward" and self._result_node(node.call) is not node:
            readers = (x for x in self._readers[value] if not _only_saves(x, node))
            if value not in self.body[node].outputs and all(x.call is node.call for x in readers):
                return f"{node.op}{place} in {name}"
        sign = {"forward": "", "backward": "∂ ", "tangent": "δ "}[node.phase]
        return f"{sign}{name}{place}"

    def only_saves(self, node: Node) -> bool:
        """Whether it is forward work for a derivative, such as a custom rule does afterwards."""
        if node.role or node.phase != "forward":
            return node.role == "residual"
        return node.id > self._result_node(node.call).id

    def _result_node(self, call: Call) -> Node:
        """The last node of a call into JAX that the rest of the forward pass reads."""

        def is_read_outside(node: Node) -> bool:
            readers = (x for value in node.outputs for x in self._readers[value])
            is_read = any(x.call is not call and not _only_saves(x, node) for x in readers)
            return is_read or any(x in self.body[node].outputs for x in node.outputs)

        if call not in self._result_nodes:
            nodes = self._forward_nodes[call]
            self._result_nodes[call] = next(filter(is_read_outside, reversed(nodes)), nodes[-1])
        return self._result_nodes[call]

    def is_extra_result(self, value: Value, node: Node) -> bool:
        """Whether it is a residual, which differentiation appends to the results of a body."""
        if value is node.outputs[0] or not node.bodies or node.phase != "forward":
            return False
        readers = self._readers[value]
        if value in self.body[node].outputs:
            return False
        return bool(readers) and all(_only_saves(x, node) for x in readers)

    def _input_name(self, value: Value) -> str:
        body, holder = self.owner[value]
        if any(value is x for _, x in body.carries):
            return f"{value.name}, carried" if value.name else "carry"
        for outer, inner in passed_into(holder, body) if holder else ():
            if inner is value and outer.literal is None:
                return (value.name or self.name_of(outer)) + "[step]" * (outer.shape != value.shape)
        return value.name or "constant"

    def _variable_of(self, value: Value, node: Node) -> str | None:
        nodes = self.body[node].nodes
        for depth, (call, line) in reversed([*enumerate(self.levels[node])]):
            if call and line and (assignment := _ASSIGNMENT.match(line.text)):
                first = node
                while not self.begins_line(first, depth):
                    first = nodes[self.index[first] - 1]
                if self.gives(self.statement(first, depth)) == [value]:
                    return assignment[1]
        return None


def _only_saves(reader: Node, maker: Node) -> bool:
    return reader.role == "residual" or (reader.phase == "backward" and maker.phase != "backward")


def _functions_around(node: Node) -> list[Call]:
    calls, call = [], node.call.parent
    while call:
        calls.append(call)
        call = call.parent
    return calls[::-1]
