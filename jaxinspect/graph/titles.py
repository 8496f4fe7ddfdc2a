"""The names of what an equation calls."""

from typing import Any

from ..jaxpr import jaxprs
from ..jaxpr.host_callbacks import host_of
from ..jaxpr.jaxprs import Equation
from ..model import Node
from ..pysource.functions import name_of

# The parameter that names each of Catalyst's equations.
_QUANTUM = {"quantum_kernel": "qnode", "qinst": "op", "namedobs": "kind"}


def title_of(eqn: Equation, bodies: list[tuple[str, Any]]) -> str:
    if host := host_of(eqn.primitive.name, eqn.params):
        return host.name
    if (subject := eqn.params.get(_QUANTUM.get(eqn.primitive.name))) is not None:
        return subject if isinstance(subject, str) else name_of(subject)
    if bodies and isinstance(eqn.params.get("name"), str):
        return str(eqn.params["name"])
    return jaxprs.function_of(bodies[0][1])[0] if len(bodies) == 1 else ""


def body_name(node: Node, key: str, index: int) -> str:
    if key == "branches":
        return f"branch {index}"
    if node.op == "while":
        return "condition" if key == "cond_jaxpr" else "body"
    return node.title or key
