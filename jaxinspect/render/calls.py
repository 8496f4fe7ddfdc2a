"""How an equation that holds a jaxpr, or calls back, is labelled and styled."""

import re

from ..model import Node

CONTROL_FLOW = ("scan", "while", "cond")
_CALLBACKS = ("callback", "debug_print")
_OP_NAMES = {
    "remat2": "checkpoint",
    "custom_jvp_call": "custom_jvp",
    "custom_vjp_call": "custom_vjp",
}


def call_styles(node: Node) -> list[str]:
    if node.op.endswith(_CALLBACKS):
        return ["callback"]
    return ["control"] if node.op in CONTROL_FLOW else []


def call_labels(node: Node) -> tuple[str, str]:
    """The label and caption of an equation that holds a jaxpr or calls back."""
    op = _OP_NAMES.get(node.op, node.op)
    if node.op == "scan" and (length := re.search(r"\blength=(\d+)", node.params)):
        op = f"scan, {length[1]} steps"
    if node.op == "cond":
        return "cond", f"{len(node.bodies)} branches"
    title = "lambda" if node.title == "<lambda>" else node.title
    return (title, op) if title and title != "<unknown>" else (op, "")
