"""An equation's parameters, and the name of what it calls, as short text."""

import re
from enum import Enum
from typing import Any, NamedTuple

import numpy as np

from .._jax import sharding_impls
from ..jaxpr import jaxprs
from ..jaxpr.digests import short_hash
from ..jaxpr.host_callbacks import DeclaredCallback, callback_of
from ..jaxpr.jaxprs import JAXPR_TYPES, Equation
from ..model import Node
from ..pysource.functions import name_of
from ..runtime.devices import label_of
from .exact import ADDRESS, exact_function, exact_param

_PER_OPERAND = {"linear", "donated_invars", "in_shardings", "out_shardings"}
_NAMES = {"name", "device", "pass", "callback", "fwd", "bwd", "impl"}
"""The parameters that name a function or a device."""
_NAME = re.compile(r"[\w.]+|<\w+>|\w+:\d+")
_NUMPY_INTEGER = re.compile(r"np\.u?int\d+\((-?\d+)\)")
_MAX_LENGTH = 120
# These repeat the outputs' types, or are JAX's bookkeeping.
_NOISE = {
    "ctx_mesh",
    "result_avals",
    "in_tree",
    "ft_in",
    "ft_out",
    "np_printoptions",
    "out_trees",
    "logging_record",
    "compiler_options_kvs",
    "rtd_lib",  # The path of a Catalyst device's runtime.
}
# The parameter that names each of Catalyst's equations.
_QUANTUM = {"quantum_kernel": "qnode", "qinst": "op", "namedobs": "kind"}


class Params(NamedTuple):
    """As the fields `params`, `safe_params` and `digest` of a `Node`."""

    text: str
    safe_text: str
    digest: str


def describe_params(op: str, params: dict[str, Any], is_call: bool) -> Params:
    """Describe an equation's parameters. `is_call` says that it computes only its jaxprs."""
    shown, safe, lost = [], [], []
    for name, value in _in_users_words(params).items():
        if name in _NOISE or not (text := _describe(value)):
            continue
        is_incidental = (
            name in _PER_OPERAND or _is_function(value) if is_call else name == "callback"
        )
        if not is_incidental and _is_lossy(value, text):
            lost.append(exact_param(value))
        text = text if len(text) <= _MAX_LENGTH else text[: _MAX_LENGTH - 1] + "…"
        shown.append(f"{name}={text}")
        is_name = (name in _NAMES or _is_function(value)) and _NAME.fullmatch(text)
        safe.append(shown[-1] if is_name or _is_plain(value) else f"{name}=…")
    if not is_call and params.get("result_avals") and (host := callback_of(op, params)):
        lost.append((exact_function(host.function), ADDRESS.sub("", str(host.layout.static))))
    text, safe_text = " ".join(shown), " ".join(safe)
    digest = short_hash(ascii(lost).encode()) if lost else ""
    return Params(text, text if safe_text == text else safe_text, digest)


def _is_function(value: Any) -> bool:
    return callable(value) or hasattr(value, "call_wrapped")


def _is_lossy(value: Any, text: str) -> bool:
    """Whether another value could have the same text."""
    return len(text) > _MAX_LENGTH or not (_is_plain(value) or type(value) is str or _is_jax(value))


def _is_jax(value: Any) -> bool:
    return type(value).__module__.partition(".")[0] in ("jax", "jaxlib")


def _is_plain(value: Any) -> bool:
    """Whether it is made only of numbers, dtypes and JAX's own words."""
    if isinstance(value, Enum):
        return _is_jax(value)
    if isinstance(value, tuple | list):
        return (type(value) in (tuple, list) or _is_jax(value)) and all(map(_is_plain, value))
    is_number = isinstance(value, int | float | np.number | np.bool_)
    return is_number or value is None or (isinstance(value, np.dtype) and not value.names)


def _in_users_words(params: dict[str, Any]) -> dict[str, Any]:
    """Replace the internal parameters of a callback with its function, device and rules."""
    if {"subcall", "site"} <= params.keys():
        subcall = params["subcall"]
        return {"name": subcall.name, "device": label_of(subcall.device), "pass": subcall.role}
    if "custom_grad" in params and (host := callback_of("python_callback", params)):
        device = host.device and label_of(host.device)
        return {"callback": host.name, "device": device, **host.rules}
    declared = getattr(params.get("callback"), "callback_func", None)
    if isinstance(declared, DeclaredCallback):
        return {**params, "callback": declared.name, **declared.rules}
    return params


def _describe(value: Any) -> str:
    """A parameter's text. Empty for a default, and for a jaxpr, which is shown on its own."""
    if _is_silent(value) or (isinstance(value, tuple) and value and all(map(_is_silent, value))):
        return ""
    if isinstance(value, np.dtype):
        return value.name
    if _is_function(value):
        return name_of(getattr(value, "callback_func", value))
    return " ".join(ADDRESS.sub("", _NUMPY_INTEGER.sub(r"\1", str(value))).split())


def _is_silent(value: Any) -> bool:
    is_unspecified = isinstance(value, sharding_impls.UnspecifiedValue)
    return value is None or value is False or is_unspecified or isinstance(value, JAXPR_TYPES)


def title_of(eqn: Equation, bodies: list[tuple[str, Any]]) -> str:
    """The name of the function that an equation calls or calls back, if it has one."""
    if host := callback_of(eqn.primitive.name, eqn.params):
        return host.name
    if (subject := eqn.params.get(_QUANTUM.get(eqn.primitive.name, ""))) is not None:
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
