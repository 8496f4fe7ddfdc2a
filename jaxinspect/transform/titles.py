"""The names of what an equation calls."""

from typing import Any

from ..compat import jaxprs
from ..compat.callbacks import host_of
from ..compat.jaxprs import Equation
from ..model import Node


def title_of(eqn: Equation, bodies: list[tuple[str, Any]]) -> str:
    if bodies and isinstance(eqn.params.get("name"), str):
        return str(eqn.params["name"])
    if len(bodies) == 1:
        return jaxprs.function_of(bodies[0][1])[0]
    host = host_of(eqn.primitive.name, eqn.params)
    return host.name if host else ""


def body_name(node: Node, key: str, index: int) -> str:
    if key == "branches":
        return f"branch {index}"
    if node.op == "while":
        return "condition" if key == "cond_jaxpr" else "body"
    return node.title or key
