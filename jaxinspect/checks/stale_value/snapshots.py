"""What a function's Python values are at one moment, and a quick test that they still are."""

import ast
import random
import time
from collections.abc import Callable, Hashable
from dataclasses import dataclass
from types import BuiltinMethodType, MethodType
from typing import Any

import jax
import numpy as np

from ..python.patterns import name_of
from ..python.reach import Reach, Touch
from ..python.uses import uses_of
from .digests import Digest, checksum, digest_of

Name = tuple[str, str]
_CLOCKS = (time.time, time.time_ns, time.perf_counter, time.monotonic)
_GENERATORS = (np.random.RandomState, np.random.Generator, random.Random)
_QUICK_LINKS, _QUICK_BYTES = 32, 4096
_FIRST_HITS = 16
_PATIENCE = 200
"""A costly test waits this many times its own duration before it runs again."""


@dataclass(frozen=True, slots=True)
class Snapshot:
    digests: dict[Name, Digest]
    once: dict[Name, str]
    """What Python would give anew on each call: a `draw`, as of `np.random`, or a `counter`."""


def reads_of(reach: Reach) -> dict[Name, Touch]:
    """What a function changes itself is its own bookkeeping, such as a counter or a memo."""
    own = {x.place.path for x in reach.writes}
    inside = tuple(path + step for path in own for step in ".[")
    return {
        name: touch
        for name, touch in reach.reads.items()
        if name[1] not in own and not name[1].startswith(inside)
    }


def snapshot_of(reach: Reach) -> Snapshot:
    reads = reads_of(reach)
    digests = {name: x for name, touch in reads.items() if (x := digest_of(touch.place.value))}
    once = {name: "counter" for name, touch in reach.reads.items() if _is_counter(touch)}
    if not reach.reseeds:
        once |= {name: "draw" for name, touch in reads.items() if _is_draw(touch)}
    return Snapshot(digests, once)


def _is_counter(touch: Touch) -> bool:
    uses, name = uses_of(touch.code, touch.code.co_filename), name_of(touch.node)
    is_outer = len(name) > 1 or name[0] not in uses.own
    return type(touch.place.value) in (int, float) and is_outer and name in uses.steps


def _is_draw(touch: Touch) -> bool:
    value, parent = touch.place.value, touch.use and touch.use.parent
    if not isinstance(parent, ast.Call):
        return False
    if parent.func is not touch.node:
        return name_of(parent.func) == ("next",) and hasattr(type(value), "__next__")
    holder = value.__self__ if isinstance(value, MethodType | BuiltinMethodType) else None
    return any(value is clock for clock in _CLOCKS) or isinstance(holder, _GENERATORS)


def is_settled(reach: Reach) -> bool:
    """Whether its values may be held for a while: none is a tracer."""
    return not any(isinstance(x.place.value, jax.core.Tracer) for x in reach.reads.values())


def tripwire(reach: Reach) -> Callable[[], bool] | None:
    """A test that nothing was assigned or changed in place. None where nothing can be."""
    places = [touch.place for touch in reads_of(reach).values()]
    links = {_identity(link[0]): link for place in places for link in place.links}
    looks = [*links.values()]
    sized = [(x.value, len(x.value)) for x in places if type(x.value) in (list, dict, set)]
    arrays = [(x.value, checksum(x.value)) for x in places if isinstance(x.value, np.ndarray)]

    def is_intact() -> bool:
        """Plain loops, as this runs on every jitted call."""
        try:
            for look, seen in looks:
                if look() is not seen:
                    return False
        except (AttributeError, LookupError, ValueError):
            return False
        for container, length in sized:
            if len(container) != length:
                return False
        return not arrays or all(checksum(array) == total for array, total in arrays)

    if len(looks) > _QUICK_LINKS or sum(x.nbytes for x, _ in arrays) > _QUICK_BYTES:
        return _paced(is_intact)
    return is_intact if looks or sized or arrays else None


def _identity(look: Any) -> Hashable:
    """The same for two ways to repeat one lookup."""
    function = getattr(look, "func", look)
    return id(getattr(function, "__self__", function)), *map(id, getattr(look, "args", ()))


def _paced(test: Callable[[], bool]) -> Callable[[], bool]:
    hits, due = 0, 0.0

    def is_intact() -> bool:
        nonlocal hits, due
        hits, start = hits + 1, time.perf_counter()
        if hits > _FIRST_HITS and start < due:
            return True
        outcome = test()
        due = start + _PATIENCE * (time.perf_counter() - start)
        return outcome

    return is_intact
