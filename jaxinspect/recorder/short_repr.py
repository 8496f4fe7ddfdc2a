"""A key or a value in a few words, with each array as its type."""

import dataclasses
from collections.abc import Iterable
from itertools import islice
from typing import Any

import jax
import numpy as np

from ..graph.tensors import tensor_of
from ..model import Tensor
from ..pysource.peeking import peek

_MOST_ITEMS = 4
_DEEPEST = 3


def brief_of(value: Any, length: int = 60) -> str:
    text = _brief(value, _DEEPEST)
    return text if len(text) <= length else text[: length - 1] + "…"


def _brief(value: Any, depth: int) -> str:
    if isinstance(value, jax.core.Tracer):
        return f"traced {tensor_of(value.aval)}"
    if isinstance(value, np.generic):
        return str(value)
    if isinstance(value, np.ndarray | jax.Array):
        return str(Tensor(value.shape, str(value.dtype), 0))
    if isinstance(value, str | bytes):
        return repr(value[:200])
    if isinstance(value, bool | float | complex | None):
        return repr(value)
    if isinstance(value, int):
        return repr(value) if value.bit_length() < 1000 else "int"
    if isinstance(value, type):
        return value.__name__

    def listed(opening: str, items: Iterable[tuple[str, Any]], closing: str) -> str:
        first = list(islice(items, _MOST_ITEMS + 1))
        shown = [
            label + _brief(item, depth - 1) for label, item in first[: _MOST_ITEMS * (depth > 0)]
        ]
        return opening + ", ".join(shown + ["…"] * (len(first) > len(shown))) + closing

    if isinstance(value, dict):
        return listed("{", ((f"{_brief(key, 0)}: ", x) for key, x in value.items()), "}")
    if isinstance(value, tuple | list | set | frozenset):
        ends = "()" if isinstance(value, tuple) else "[]" if isinstance(value, list) else "{}"
        return listed(ends[0], (("", item) for item in value), ends[1])
    if dataclasses.is_dataclass(value):
        fields = ((f"{x.name}=", peek(value, x.name)) for x in dataclasses.fields(value))
        return listed(f"{type(value).__name__}(", fields, ")")
    # Anything else's `repr` is the user's code, which watching must not run.
    return type(value).__name__
