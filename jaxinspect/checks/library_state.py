"""A tracer that a library kept, as NumPyro's handlers keep a key and Linen its parameters."""

import sys
from itertools import takewhile
from typing import Any

from ..hooks.scopes import Scope
from ..pysource.frames import (
    Owner,
    frames_of,
    installed_module,
    is_jax,
    locals_of,
    outward,
    owner_of,
)
from ..runtime import tracers
from .python.places import Place, within

_MOST_PLACES = 200
_LINEN = {
    "scan": "nn.scan", "while": "nn.while_loop", "cond": "nn.cond", "switch": "nn.switch",
    "jit": "nn.jit", "vmap": "nn.vmap", "checkpoint": "nn.remat",
}  # fmt: skip
_OWN_TRANSFORMATIONS = {
    "numpyro": {name: f"numpyro.contrib.control_flow.{name}" for name in ("scan", "cond")},
    "flax": _LINEN,
    "haiku": {"scan": "hk.scan", "while": "hk.while_loop", "cond": "hk.cond", "vmap": "hk.vmap"},
}


def library_that_made(tracer: Any) -> str:
    """The module of the library that the user's line called to make it. Empty if there is none."""
    files = (code.co_filename for code, _ in frames_of(tracers.birth_of(tracer)))
    beneath = takewhile(lambda file: owner_of(file) is not Owner.USER, files)
    modules = [installed_module(file) for file in beneath if owner_of(file) is Owner.LIBRARY]
    return next(filter(None, reversed(modules)), "")


def holders_around(scope: Scope) -> dict[int, str]:
    """By a tracer's `id`, where the objects whose methods led to a scope keep its tracers.

    By the time that JAX objects to such a tracer, those methods may have returned.
    """
    frames = [x for x in outward(sys._getframe()) if not is_jax(x)]
    owners = [owner_of(x.f_code.co_filename) for x in frames]
    if owners[:1] != [Owner.USER]:  # A library's own transformation takes care of its state.
        return {}
    frames = frames[: len(owners) - owners[::-1].index(Owner.USER)]
    if Owner.LIBRARY not in owners[: len(frames)]:
        return {}
    objects = {id(x["self"]): x["self"] for x in map(locals_of, frames) if "self" in x}
    holders: dict[int, str] = {}
    for holder in objects.values():
        for place in within(Place(type(holder).__name__, holder), _MOST_PLACES):
            if scope.owns(place.value):
                holders.setdefault(id(place.value), place.path)
    return holders


def remedy_for(module: str, transformation: str) -> str:
    package = module.partition(".")[0]
    known = {} if module.startswith("flax.nnx") else _OWN_TRANSFORMATIONS.get(package, {})
    own = next((name for kind, name in known.items() if transformation.startswith(kind)), None)
    return (
        f"JAX's own {transformation or 'transformation'} cannot carry the state that `{package}` "
        f"keeps between calls. Use {f'`{own}`' if own else 'its version, if it has one,'} in its "
        "place. Or make that call before the function, and pass in what it gives."
    )
