"""The statements with which `main` refuses arguments that the program was not traced for."""

import re
from collections import defaultdict
from functools import cache
from typing import Any

import jax

from .helpers import HELPERS


def type_text(leaf: Any) -> str:
    return f"{leaf.dtype}{list(leaf.shape)}"


def types_in(tree: Any) -> dict[str, str]:
    """The type of each leaf by path. Leaves that differ only in a number share a path with `#`."""
    groups: dict[str, dict[str, str]] = defaultdict(dict)
    for steps, leaf in jax.tree.leaves_with_path(tree):
        path = jax.tree_util.keystr(steps)
        groups[re.sub(r"\d+", "#", path)][path] = type_text(leaf)
    table: dict[str, str] = {}
    for pattern, types in groups.items():
        is_uniform = len(types) > 1 and len(set(types.values())) == 1
        table |= {pattern: next(iter(types.values()))} if is_uniform else types
    return table


def has_static_part(tree: Any) -> bool:
    """Whether it holds functions, or containers that may have settings of their own."""
    leaves, structure = jax.tree.flatten(tree)
    return any(map(callable, leaves)) or "CustomNode" in str(structure)


def static_text(value: Any) -> str:
    """What the module's own `describe` will make of it."""
    return str(_helpers()["describe"](value))


@cache
def _helpers() -> dict[str, Any]:
    scope: dict[str, Any] = {}
    exec(f"import re, zlib, jax\n{HELPERS['describe']}", scope)
    return scope
