"""Which forward values a gradient flows through."""

from collections import Counter, defaultdict
from collections.abc import Hashable
from functools import cached_property

from ..model import Body, Node, Value
from ..model.primitives import LOOPS, passed_into
from ..model.tensor import squeezed
from .residuals import nested_bodies

# The cotangent of these passes through unchanged, so they leave no backward equation.
_PASSING = {"add", "add_any", "sub", "convert_element_type", "copy", "name", "reduce_precision"}
_Pairs = list[tuple[Value, Value]]


def mark_flow(
    root: Body, nodes: list[Node], differentiated: set[int], wrt: set[Value] | None
) -> None:
    """Set `has_gradient`. If `wrt`, the differentiated inputs, is None, they are inferred."""
    for value in wrt or ():
        value.has_gradient = True
    _Flow(root, nodes, differentiated, are_sources_known=wrt is not None).visit(root)
    if wrt is None:
        _match_results(root, nodes)
        # Data that is added to a parameter looks like one too. A constant is taken for data.
        for value in root.constants if any(x.has_gradient for x in root.inputs) else ():
            value.has_gradient = False


class _Flow:
    def __init__(
        self, root: Body, nodes: list[Node], differentiated: set[int], are_sources_known: bool
    ) -> None:
        self._root, self._nodes, self._differentiated = root, nodes, differentiated
        self._are_sources_known = are_sources_known
        self._derivatives: dict[int | None, list[Node]] = defaultdict(list)
        for node in nodes:
            if node.phase == "backward" and node.role != "recomputed":
                self._derivatives[node.primal].append(node)
        self._data: set[Value] = set()
        """Inputs for which to be added to an activation is no evidence of a gradient."""
        self._wanted = set() if are_sources_known else _gradient_shapes(root, nodes)
        if not are_sources_known:
            self._data = {value for value in root.inputs if value.shape not in self._wanted}

    def visit(self, body: Body) -> None:
        for node in body.nodes:
            if node.phase == "backward" or not (node.bodies or node.id in self._differentiated):
                continue
            own = self._derivatives.get(node.id, [])
            if own and node.role == "residual":
                node.role = ""
            if not node.bodies:
                self._mark_sources(node, own)
            for inner in node.bodies:
                self._enter(node, inner, own)
            is_passing = (node.op in _PASSING or _only_adds_axes(node)) and node.role != "residual"
            if own or ((is_passing or node.bodies) and any(x.has_gradient for x in node.inputs)):
                for index, value in enumerate(node.outputs):
                    value.has_gradient = value.type.is_inexact and (
                        not node.bodies or _varies_inside(node, index, bool(own))
                    )

    def _mark_sources(self, node: Node, own: list[Node]) -> None:
        for index, value in enumerate(node.inputs):
            if value.has_gradient or value.literal is not None:
                continue
            *batched, source = self._unbatched(value)
            if not self._may_be_source(source):
                continue
            if batched and node.op in _PASSING:
                shape = node.outputs[0].shape
                is_reached = shape in self._wanted and shape[1:] == source.shape
                is_reached &= source.type.is_inexact and node.role != "residual"
            else:
                is_data = node.op in _PASSING and value in self._data
                is_reached = not is_data and _gets_cotangent(node, index, own)
            for each in (*batched, source) if is_reached else ():
                each.has_gradient = True

    def _may_be_source(self, value: Value) -> bool:
        if value.producer is not None and value.producer in self._differentiated:
            return self._nodes[value.producer].phase == "backward"  # Of a gradient in the function.
        return not self._are_sources_known and value.literal is None

    def _unbatched(self, value: Value) -> list[Value]:
        """The value, and what it was before a `vmap` around the gradient gave it an axis."""
        if value.producer is None or value.producer not in self._differentiated:
            return [value]
        maker = self._nodes[value.producer]
        is_batching = maker.phase == "forward" and maker.id not in self._derivatives
        return [value, maker.inputs[0]] if is_batching and _only_adds_axes(maker) else [value]

    def _enter(self, node: Node, body: Body, own: list[Node]) -> None:
        passed = passed_into(node, body)
        for outer, value in passed:
            value.has_gradient = outer.has_gradient
        if node.op in LOOPS:
            passed = self._visit_loop(node, body, passed, [x for x in own if x.op == node.op])
        else:
            self._data.update([value for outer, value in passed if outer in self._data])
            self.visit(body)
        for outer, value in () if self._are_sources_known else passed:
            outer.has_gradient |= value.has_gradient and outer.producer not in self._differentiated

    def _visit_loop(self, loop: Node, body: Body, passed: _Pairs, transposes: list[Node]) -> _Pairs:
        """Returns those of `passed` whose gradient in the body, if any, goes on to the operand.

        The transposed loop has a result for each such operand. Only if it has one to spare can an
        operand that is merely added, or the first value of a carry, have a gradient.
        """
        if self._are_sources_known or not transposes:
            self._visit_until_stable(body)
            return passed
        self._data.update(body.inputs)
        self._visit_until_stable(body)
        carried = {value for _, value in body.carries}
        spare = Counter(_type_of(x) for y in transposes for x in y.outputs if x in self._read)
        for outer, value in passed:
            is_hoisted = (
                outer.producer is not None and self._nodes[outer.producer].call is loop.call
            )
            if not is_hoisted and (outer if value in carried else value).has_gradient:
                spare[_type_of(outer)] -= 1
        if possible := {value for outer, value in passed if spare[_type_of(outer)] > 0}:
            self._data -= {x for inner in nested_bodies(body) for x in inner.inputs}
            self._data.update(set(body.inputs) - possible)
            self._visit_until_stable(body)
        return [(outer, x) for outer, x in passed if x in possible or x not in carried]

    def _visit_until_stable(self, body: Body) -> None:
        """A loop's carry can start without a gradient, and gain one."""
        self.visit(body)
        while gained := [x for last, x in body.carries if last.has_gradient and not x.has_gradient]:
            for value in gained:
                value.has_gradient = True
            self.visit(body)

    @cached_property
    def _read(self) -> set[Value]:
        read = {value for node in self._nodes for value in node.inputs}
        return read.union(*[body.outputs for body in nested_bodies(self._root)])


def _gradient_shapes(root: Body, nodes: list[Node]) -> set[Hashable]:
    """The shapes of the backward results that are returned, or read by forward nodes."""
    backward = [node for node in nodes if node.phase == "backward"]
    inner = {x for node in backward for x in node.inputs}
    used = {x for node in nodes if node.phase != "backward" for x in node.inputs}
    used.update(root.outputs, *(body.outputs for node in nodes for body in node.bodies))
    return {x.shape for node in backward for x in node.outputs if x in used or x not in inner}


def _match_results(root: Body, nodes: list[Node]) -> None:
    """Mark an input of a custom rule if a returned gradient has its type, and no other's."""
    made = [(x, nodes[x.producer]) for x in root.outputs if x.producer is not None]
    gradients = {_type_of(value) for value, node in made if node.phase == "backward"}
    opaque = {
        x for node in root.nodes if node.bodies and node.phase != "backward" for x in node.inputs
    }
    for kind in gradients - {_type_of(x) for x in root.inputs if x.has_gradient}:
        arguments = [x for x in root.inputs if x in opaque and _type_of(x) == kind]
        if len(arguments) == 1 and arguments[0].type.is_inexact:
            _mark_inward(root, arguments[0])


def _mark_inward(body: Body, value: Value) -> None:
    value.has_gradient = True
    for node in body.nodes:
        for inner in node.bodies if node.phase != "backward" and value in node.inputs else ():
            for outer, passed in passed_into(node, inner):
                if outer is value:
                    _mark_inward(inner, passed)


def _type_of(value: Value) -> Hashable:
    return value.shape, value.dtype


def _only_adds_axes(node: Node) -> bool:
    """As `vmap` does to an operand that is not mapped, after the gradient was taken."""
    is_broadcast = node.op == "broadcast_in_dim"
    return is_broadcast and squeezed(node.inputs[0].shape) == squeezed(node.outputs[0].shape)


def _varies_inside(node: Node, index: int, has_derivative: bool) -> bool:
    """Of an equation with a body, whether this output has a gradient there."""
    bodies = [body for body in node.bodies if len(body.outputs) == len(node.outputs)]
    if any(value.has_gradient for body in bodies for value in body.outputs):
        return any(body.outputs[index].has_gradient for body in bodies)
    return has_derivative  # A custom rule's derivative is not its body's.


def _gets_cotangent(node: Node, index: int, derivatives: list[Node]) -> bool:
    value = node.inputs[index]
    if not value.type.is_inexact or node.role == "residual":
        return False
    if node.op in ("mul", "dot_general", "conv_general_dilated"):
        other = node.inputs[1 - index]
        is_other_read = any(other in x.inputs or other.literal for x in derivatives)
        is_self_read = any(value in x.inputs for x in derivatives)
        if is_other_read or is_self_read:
            return is_other_read
    if node.op == "sub" and index == 1:
        return any(x.op == "neg" for x in derivatives)
    if node.op in _PASSING and value.shape == node.outputs[0].shape:
        return True
    if len(node.inputs) == 1 and derivatives:  # Under `vmap` its cotangent may have more axes.
        return True
    return any(x.shape == value.shape for derivative in derivatives for x in derivative.outputs)
