"""Where JAX keeps its objects, so that generated code can import them."""

import sys
from functools import cache
from importlib import import_module

_PUBLIC = ("jax.lax", "jax.lax.linalg", "jax.sharding", "jax.extend.core.primitives")


def home_of(value: object) -> tuple[str, str] | None:
    """The module of JAX's that has an object, a public one if any does, and its name there."""
    homes = _homes().get(id(value), ())
    return next((x for x in homes if vars(sys.modules[x[0]]).get(x[1]) is value), None)


@cache
def _homes() -> dict[int, list[tuple[str, str]]]:
    for module in _PUBLIC:
        import_module(module)
    private = sorted(x for x in list(sys.modules) if x.startswith("jax._src."))
    homes: dict[int, list[tuple[str, str]]] = {}
    for module in (*_PUBLIC, *private):
        for name, value in list(vars(sys.modules[module]).items()):
            if not name.startswith("__"):
                homes.setdefault(id(value), []).append((module, name))
    return homes
