"""The types of a jaxpr, and the parts of it that differ between releases of JAX."""

import inspect
from collections.abc import Mapping, Sequence
from typing import TYPE_CHECKING, Any

from jax.interpreters import mlir

from . import core

if TYPE_CHECKING:
    from jax._src.core import JaxprEqn as Equation
    from jax._src.core import Literal, Var
else:
    Equation, Literal, Var = core.JaxprEqn, core.Literal, core.Var

Atom = Var | Literal
Jaxpr = Any
ClosedJaxpr: Any = getattr(core, "ClosedJaxpr", core.Jaxpr)
JAXPR_TYPES = (core.Jaxpr, ClosedJaxpr)
TOKENLESS = dict.fromkeys(
    {"returns_token"} & {*inspect.signature(mlir.emit_python_callback).parameters}, False
)
"""The keywords that make `emit_python_callback` return no token."""


def open_jaxpr(jaxpr: Jaxpr) -> Jaxpr:
    """The jaxpr inside a closed one. From JAX 0.12 the two are one class."""
    return getattr(jaxpr, "jaxpr", jaxpr)


def consts_of(jaxpr: Jaxpr) -> Sequence[Any]:
    """The arrays that a jaxpr captures. An open one has none."""
    return getattr(jaxpr, "consts", ())


def replace_jaxpr(jaxpr: Jaxpr, **changes: Any) -> Jaxpr:
    """A copy with other equations, effects or debug info, which is closed if the original is."""
    inner = open_jaxpr(jaxpr)
    copy = inner.replace(**changes)
    return copy if inner is jaxpr else jaxpr.replace(jaxpr=copy)


def scan_layout(params: Mapping[str, Any]) -> tuple[int, int]:
    """How many of a scan's operands are constants, and how many after them are carried."""
    if "ft_in" in params:
        consts, carry, _ = params["ft_in"].unpack()
        return len(consts), len(carry)
    return params["num_consts"], params["num_carry"]


def manual_axes(eqn: Equation) -> frozenset[Any]:
    """The mesh axes that a `shard_map` maps over."""
    return frozenset(eqn.params.get("newly_manual_axes", eqn.params.get("manual_axes", ())))


def bind_arguments(primitive: Any, params: dict[str, Any]) -> tuple[Sequence[Any], dict[str, Any]]:
    """What `primitive.bind` takes before the operands, and as keywords, to repeat an equation."""
    bound = primitive.get_bind_params(params)
    return bound if isinstance(bound, tuple) else ((), bound)


def is_callback_effect(effect: Any) -> bool:
    return type(effect).__module__ in ("jax._src.debugging", "jax._src.callback")
