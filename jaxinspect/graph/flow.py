"""Which forward values a gradient flows through."""

from collections import defaultdict
from collections.abc import Hashable

from ..model import Body, Node, Value
from ..model.primitives import CALLS, LOOPS, passed_into

# The cotangent of these passes through unchanged, so they leave no backward equation.
_PASSING = {"add", "add_any", "sub", "convert_element_type", "copy", "name", "reduce_precision"}


def mark_flow(
    root: Body, nodes: list[Node], differentiated: set[int], wrt: set[Value] | None
) -> None:
    """Set `has_gradient`. If `wrt`, the differentiated inputs, is None, they are inferred."""
    derivatives: dict[int | None, list[Node]] = defaultdict(list)
    for node in nodes:
        if node.phase == "backward" and node.role != "recomputed":
            derivatives[node.primal].append(node)

    arguments, wanted = set(root.inputs), _gradient_shapes(root, nodes) if wrt is None else set()

    def visit(body: Body, are_sources_known: bool) -> None:
        for node in body.nodes:
            if node.phase == "backward" or not (node.bodies or node.id in differentiated):
                continue
            own = derivatives.get(node.id, [])
            if own and node.role == "residual":
                node.role = ""
            for index, value in enumerate(() if node.bodies else node.inputs):
                if value.has_gradient or value.literal is not None:
                    continue
                is_source = (
                    nodes[value.producer].phase == "backward"  # Of a gradient within the function.
                    if value.producer is not None and value.producer in differentiated
                    else not are_sources_known
                )
                # Data that is added to an activation would get a cotangent too, if it were wanted.
                is_data = node.op in _PASSING and value in arguments and value.shape not in wanted
                if is_source and not is_data and _gets_cotangent(node, index, own):
                    value.has_gradient = True
            for inner in node.bodies:
                passed = passed_into(node, inner)
                for outer, value in passed:
                    value.has_gradient = outer.has_gradient
                    if outer in arguments and node.op in CALLS:
                        arguments.add(value)
                # A loop's carry can start without a gradient, and gain one.
                visit(inner, are_sources_known and node.op not in LOOPS)
                for outer, value in passed if not are_sources_known else ():
                    outer.has_gradient |= (
                        value.has_gradient and outer.producer not in differentiated
                    )
            is_passing = node.op in _PASSING and node.role != "residual"
            if own or ((is_passing or node.bodies) and any(x.has_gradient for x in node.inputs)):
                for index, value in enumerate(node.outputs):
                    value.has_gradient = value.type.is_inexact and _varies_inside(
                        node, index, bool(own)
                    )

    for value in wrt or ():
        value.has_gradient = True
    visit(root, wrt is not None)
    if wrt is None:
        _match_results(root, nodes)
        # Data that is added to a parameter looks like one too. A constant is taken for data.
        for value in root.constants if any(x.has_gradient for x in root.inputs) else ():
            value.has_gradient = False


def _gradient_shapes(root: Body, nodes: list[Node]) -> set[Hashable]:
    """The shapes of the backward results that are returned, or read by forward nodes."""
    made = {x for node in nodes if node.phase == "backward" for x in node.outputs}
    inner = {x for node in nodes if node.phase == "backward" for x in node.inputs}
    used = {x for node in nodes if node.phase != "backward" for x in node.inputs}
    used.update(root.outputs, *(body.outputs for node in nodes for body in node.bodies))
    return {value.shape for value in made if value in used or value not in inner}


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


def _varies_inside(node: Node, index: int, has_derivative: bool) -> bool:
    """Of an equation with a body, whether this output has a gradient there."""
    bodies = [body for body in node.bodies if len(body.outputs) == len(node.outputs)]
    if any(value.has_gradient for body in bodies for value in body.outputs):
        return any(body.outputs[index].has_gradient for body in bodies)
    return has_derivative or not node.bodies  # A custom rule's derivative is not its body's.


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
    return any(x.shape == value.shape for derivative in derivatives for x in derivative.outputs)
