"""How an equation that holds a jaxpr, or calls back, is labelled and styled."""

import re
from functools import cache

from ..model import Body, Node
from ..model.primitives import CONTROL_FLOW

CATALYST_CALLS = ("python_callback", "quantum_kernel", "grad", "value_and_grad", "func")
"""These say more than the frames of Catalyst's that bind them."""
_CALLBACKS = ("callback", "debug_print")
_OP_NAMES = {
    "remat2": "checkpoint",
    "custom_jvp_call": "custom_jvp",
    "custom_vjp_call": "custom_vjp",
    "quantum_kernel": "QNode",
    "qinst": "gate",
    "namedobs": "observable",
}


@cache
def _leaves_program(op: str) -> bool:
    return op.endswith(_CALLBACKS) or op == "accelerate"


def callback_in(node: Node) -> Node | None:
    """The callback that `node` is, or that it only wraps to give it derivative rules."""
    if _leaves_program(node.op):
        return node
    if not node.bodies:
        return None
    inner = node
    while inner.op.startswith("custom_") or (inner.op == "scan" and inner is not node):
        if len(inner.bodies) != 1 or len(inner.bodies[0].nodes) != 1:
            return None
        inner = inner.bodies[0].nodes[0]  # Under vmap, a loop lies between.
    return inner if inner.op.endswith(_CALLBACKS) and inner.title == node.title else None


def is_circuit(body: Body) -> bool:
    """Whether a node is a Catalyst circuit.

    Catalyst writes a circuit's equations after its function returns, so no call is theirs.
    """
    return any(node.op in ("qalloc", "qinst") for node in body.nodes)


def call_styles(node: Node) -> list[str]:
    if callback := callback_in(node):
        return ["callback", "subcall"] if _param(callback, "device") else ["callback"]
    return ["control"] if node.op in CONTROL_FLOW else []


def call_labels(node: Node) -> tuple[str, str]:
    """The label and caption of an equation that holds a jaxpr or calls back."""
    op = _OP_NAMES.get(node.op, node.op)
    if node.op == "scan" and (length := _param(node, "length")):
        op = f"scan, {length} steps"
    if node.op == "cond":
        return "cond", f"{len(node.bodies)} branches"
    if callback := callback_in(node):
        op = _callback_caption(callback)
    title = "lambda" if node.title == "<lambda>" else node.title
    return (title, op) if title and title != "<unknown>" else (op, "")


def device_of(node: Node) -> str:
    """Where a subcall runs."""
    return _param(node, "device")


def backward_caption(node: Node) -> str:
    """What stands under the backward twin of a subcall: where its derivative runs."""
    device = node.op == "accelerate" and _param(node, "device")
    return f"on {device}" if device else ""


def _callback_caption(node: Node) -> str:
    if device := _param(node, "device"):
        return f"{_param(node, 'pass')} on {device}".strip()
    if forward := _param(node, "fwd"):
        return f"fwd {forward} · bwd {_param(node, 'bwd')}"
    return "pure_callback" if node.op == "python_callback" else node.op


def _param(node: Node, name: str) -> str:
    found = re.search(rf"(?:^| ){name}=(\S+)", node.params)
    return found[1] if found else ""
