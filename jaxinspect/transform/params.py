"""An equation's parameters as short text."""

from typing import Any

import numpy as np

from ..compat.devices import label_of
from ..compat.functions import name_of
from ..compat.hosts import Declared, host_of
from ..compat.jaxprs import JAXPR_TYPES

_MAX_LENGTH = 120
# These repeat the outputs' types, or are JAX's bookkeeping.
_NOISE = {
    "ctx_mesh",
    "result_avals",
    "in_tree",
    "np_printoptions",
    "out_trees",
    "logging_record",
    "compiler_options_kvs",
    "rtd_lib",  # The path of a Catalyst device's runtime.
}


def describe_params(params: dict[str, Any]) -> str:
    params = _in_users_words(params)
    texts = ((name, _describe(value)) for name, value in params.items() if name not in _NOISE)
    return " ".join([f"{name}={text}" for name, text in texts if text])


def _in_users_words(params: dict[str, Any]) -> dict[str, Any]:
    """The function, device and rules of a subcall or a callback, in place of what carries them."""
    if {"subcall", "site"} <= params.keys():
        subcall = params["subcall"]
        return {"name": subcall.name, "device": label_of(subcall.device), "pass": subcall.role}
    if "custom_grad" in params and (host := host_of("python_callback", params)):
        return {"callback": host.name, "device": host.device, **host.rules}
    declared = getattr(params.get("callback"), "callback_func", None)
    if isinstance(declared, Declared):
        return {**params, "callback": declared.name, **declared.rules}
    return params


def _describe(value: Any) -> str:
    """Empty for a value that says nothing: a default, or a jaxpr, which is shown on its own."""
    if _is_silent(value) or (isinstance(value, tuple) and value and all(map(_is_silent, value))):
        return ""
    if isinstance(value, np.dtype):
        return value.name
    if callable(value) or hasattr(value, "call_wrapped"):
        return name_of(getattr(value, "callback_func", value))
    text = " ".join(str(value).split())
    return text if len(text) <= _MAX_LENGTH else text[: _MAX_LENGTH - 1] + "…"


def _is_silent(value: Any) -> bool:
    is_unspecified = type(value).__name__ == "UnspecifiedValue"
    return value is None or value is False or is_unspecified or isinstance(value, JAXPR_TYPES)
