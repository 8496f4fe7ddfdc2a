"""Groups a graph's equations into boxes: by Python call, by named scope, and by nested jaxpr."""

import sys
import weakref
from collections import defaultdict
from collections.abc import Iterable, Sequence
from itertools import groupby, takewhile
from operator import attrgetter

from ..model import Body, Call, Graph, Node, Value
from ..model.graph import Phase
from ..model.paths import short_name
from ..model.primitives import CONTROL_FLOW
from . import libraries
from .box import Box, Kind, enclose
from .calls import call_labels, callback_in, is_circuit
from .folding import fold
from .passes import forward_part, name_passes, pass_box, runs_of

_Row = tuple[tuple[Call, ...], list[Box]]
"""The calls around some neighbouring boxes, outermost first, and those boxes."""
_OUTPUT = sys.maxsize
_SHAPE_AND_DTYPE = attrgetter("type.shape", "type.dtype")
_JAX_SCOPES = {"rematted_computation", "checkpoint"}
_grouped: "weakref.WeakKeyDictionary[Graph, Box]" = weakref.WeakKeyDictionary()


def group(graph: Graph) -> Box:
    """The box of a whole graph."""
    if graph not in _grouped:
        _grouped[graph] = _group(graph)
    return _grouped[graph]


def _group(graph: Graph) -> Box:
    grouper = _Grouper()
    root = grouper.body_box(graph.body, graph.name, first=0)
    while True:
        if forward := forward_part(root):
            root = grouper.forward_box(forward, graph.name)
        if len(root.children) != 1 or not _is_whole_of(root.children[0], graph):
            root.constants = graph.body.constants
            return root
        root = root.children[0]


def _is_whole_of(box: Box, graph: Graph) -> bool:
    """Whether a box is the graph's own function, and so needs no level above it."""
    is_call = box.node.op == "jit" if box.node else box.kind in ("function", "module")
    return is_call and bool(box.children) and _is_named(box, graph.name.rpartition(" ")[2])


class _Grouper:
    def __init__(self) -> None:
        self._last_use: dict[Value, int] = defaultdict(int)

    def body_box(self, body: Body, label: str, first: int) -> Box:
        boxes = self._calls_in(body)
        holds_users_code = any(box.holds_users_code for box in boxes)
        children = self._children(body, boxes, label)
        last = children[-1].last if children else first - 1
        phase: Phase = "backward" if {x.phase for x in children} == {"backward"} else "forward"
        location = next((child.location for child in children), None)
        box = Box(label, "body", first, last, location, phase, children, body=body)
        box.inputs, box.outputs = body.inputs + body.constants, body.outputs
        box.constants, box.holds_users_code = body.constants, holds_users_code
        box.structure = hash(tuple([child.structure for child in children]))
        box.signature = hash(tuple([child.signature for child in children]))
        return box

    def forward_box(self, children: Sequence[Box], label: str) -> Box:
        return enclose(label, "body", children, self._last_use)

    def _calls_in(self, body: Body) -> list[Box]:
        self._note_uses(body)
        has_calls = not is_circuit(body)
        rows: list[_Row] = []
        for is_pass, nodes in runs_of(body):
            if is_pass:
                # It stands beside its forward box: under the calls that both are in.
                before = rows[-1][0] if rows else ()
                shared = takewhile(before.__contains__, _path_of(nodes[0].call.parent))
                rows.append((tuple(shared), [pass_box(nodes, self._last_use)]))
            elif has_calls:
                for caller, run in groupby(nodes, attrgetter("call.parent")):
                    rows.append((_path_of(caller), self._operations_in(run)))
            else:
                rows.append(((), [*map(self._leaf, nodes)]))
        return self._nest(rows, 0)

    def _children(self, body: Body, boxes: Sequence[Box], label: str) -> Sequence[Box]:
        if is_circuit(body):
            return fold(boxes, self._last_use)
        # The function that was traced needs no second box inside its own.
        if len(boxes) == 1:
            [only] = boxes
            if only.kind == "library" or (only.kind == "function" and _is_named(only, label)):
                boxes = only.children
        return self._arrange(boxes, 0)

    def _note_uses(self, body: Body) -> None:
        """Record the last forward node that reads each value.

        A value that only the backward pass reads is no result of its forward box.
        """
        last_use = self._last_use
        pass_start = None
        for node in body.nodes:
            if node.phase != "backward":
                pass_start = None
            elif pass_start is None:
                pass_start = node.id
            for value in node.inputs:
                if pass_start is None or value.producer is None or value.producer >= pass_start:
                    last_use[value] = node.id
        last_use.update(dict.fromkeys(body.outputs, _OUTPUT))

    def _leaf(self, node: Node) -> Box:
        box = Box(node.op, "equation", node.id, node.id, node.location, node.phase, node=node)
        box.inputs, box.outputs = _without_literals(node.inputs), node.outputs
        box.scopes = tuple([x for x in node.scopes if x not in _JAX_SCOPES]) if node.scopes else ()
        box.structure = hash((node.op, node.location))
        box.signature = hash((box.structure, *map(_SHAPE_AND_DTYPE, node.inputs + node.outputs)))
        if node.bodies:
            self._add_bodies(box, node.bodies)
        if node.title or node.bodies:
            box.label, box.caption = call_labels(node)
            if node.op == "scan":
                box.label = libraries.loop_label(box)
        box.calls_out = callback_in(node) is not None
        return box

    def _add_bodies(self, box: Box, bodies: tuple[Body, ...]) -> None:
        for body in bodies:
            inner = self.body_box(body, body.name, box.last + 1)
            box.children = [*box.children, inner]
            box.last = inner.last
            box.holds_users_code |= inner.holds_users_code
            box.structure = hash((box.structure, inner.structure))
            box.signature = hash((box.signature, inner.structure, inner.signature))
        if len(bodies) == 1:
            box.children, box.body, box.constants = inner.children, inner.body, inner.constants

    def _nest(self, rows: list[_Row], depth: int) -> list[Box]:
        boxes = []
        for calls, run in groupby(rows, lambda row: row[0][depth : depth + 1]):
            if calls:
                boxes += self._function(calls[0], self._nest(list(run), depth + 1))
            else:
                boxes += [box for _, members in run for box in members]
        return boxes

    def _operations_in(self, nodes: Iterable[Node]) -> list[Box]:
        """One box for each call into JAX, except that a loop or a branch stands on its own."""
        boxes = []
        for call, members in groupby(nodes, attrgetter("call")):
            runs = [[*map(self._leaf, run)] for _, run in groupby(members, _control_flow)]
            for leaves in runs:
                name = call.name if len(runs) == 1 else f"for {call.name}"
                boxes.append(self._operation(name, leaves))
        return boxes

    def _operation(self, name: str, leaves: list[Box]) -> Box:
        if len(leaves) > 1:
            return enclose(name, "operation", leaves, self._last_use)
        box = leaves[0]
        assert box.node
        if (not box.node.title and not box.children) or (
            box.node.op == "jit" and box.label.lstrip("_") == name.lstrip("_")
        ):
            box.label = name
        box.kind = "operation"
        return box

    def _function(self, call: Call, children: list[Box]) -> list[Box]:
        kind: Kind = "library" if call.is_library and call.kind == "function" else call.kind
        if call.is_library and libraries.only_passes_on(call, children):
            return children
        if kind == "library":
            children = libraries.without_helpers(call, children)
            children = libraries.around_users_code(children, self._last_use)
        box = enclose(call.name, kind, children, self._last_use)
        box.location = call.location or box.location
        box.holds_users_code |= not call.is_library
        box.path = call.path
        if call.path and kind == "module":  # Only now: equal layers must have equal hashes.
            box.label, box.stem, box.caption = short_name(call.path), call.name, call.name
        return [box]

    def _arrange(self, boxes: Sequence[Box], depth: int) -> Sequence[Box]:
        """Apply the named scopes below `depth`, then fold, from here all the way down."""
        name_passes(boxes)
        arranged = []
        for name, run in groupby(boxes, lambda box: box.scopes[depth : depth + 1]):
            members = list(run)
            if name and len(members) > 1:
                members = [enclose(name[0], "scope", members, self._last_use)]
                members[0].scopes = members[0].scopes[: depth + 1]
            elif name and members[0].kind != "pass":
                _name_after_scope(members[0], depth)
            arranged += members
        for box in arranged:
            if box.node is None and box.children:
                is_open = box.kind != "operation"
                box.children = (
                    self._arrange(box.children, len(box.scopes))
                    if is_open
                    else fold(box.children, self._last_use)
                )
        return fold(arranged, self._last_use)


def _without_literals(values: tuple[Value, ...]) -> Sequence[Value]:
    arrays = [value for value in values if value.literal is None]
    return arrays if len(arrays) < len(values) else values


def _is_named(box: Box, name: str) -> bool:
    return (box.stem or box.label).rpartition(".")[2] == name.replace("<lambda>", "lambda")


def _path_of(call: Call | None) -> tuple[Call, ...]:
    path = []
    while call is not None:
        path.append(call)
        call = call.parent
    return tuple(reversed(path))


def _control_flow(node: Node) -> Node | None:
    return node if node.op in CONTROL_FLOW else None


def _name_after_scope(box: Box, depth: int) -> None:
    """Name a call after the scope around it, as Flax's `Dense_0` names a `Dense`."""
    if box.kind == "module" and box.holds_users_code:  # Any further scope is its only layer's.
        box.scopes = box.scopes[: depth + 1]
    scope = box.scopes[-1]
    if box.kind == "operation" and (box.caption or not scope.isidentifier()):
        box.caption = box.caption or scope
    elif scope.rpartition(".")[2] != box.label.rpartition(".")[2]:
        box.stem = box.caption = box.stem or box.label
        box.label = scope
