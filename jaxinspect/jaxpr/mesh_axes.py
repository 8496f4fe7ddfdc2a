"""Which mesh axes a spec names, and what an equation does along one."""

import re
from numbers import Integral
from typing import Any

from ..model.primitives import PLACEMENTS
from .bodies import walk
from .jaxprs import Equation, Jaxpr

_MADE_UP = re.compile(r"_internal_pmap_axis_name|<axis 0x[0-9a-f]+>")
_UNIFYING = ("psum", "pmax", "pmin", "all_gather")


def mentions(names: Any, axis: Any) -> bool:
    """`names` is a `PartitionSpec`, an axis name or a tuple of them."""
    if isinstance(names, str) or not hasattr(names, "__iter__"):
        return bool(names == axis)
    return any(mentions(x, axis) for x in names)


def is_named(axis: Any) -> bool:
    """False for the axis of a `pmap` without an `axis_name`, for which JAX makes one up."""
    return not _MADE_UP.fullmatch(f"{axis}")


def is_along(eqn: Equation, axis: Any) -> bool:
    """Whether it is a collective along this axis, or the index along it."""
    return mentions(_axes_of(eqn), axis)


def needs_other_shards(jaxpr: Jaxpr) -> bool:
    """Whether it has a collective, or an axis's index, outside any `shard_map` of its own."""
    free = (
        eqn
        for *outer, eqn in walk(jaxpr)
        if eqn.primitive.name not in PLACEMENTS
        and not any(x.primitive.name == "shard_map" for x in outer)
    )
    return any(_has_name(_axes_of(eqn)) for eqn in free)


def _axes_of(eqn: Equation) -> Any:
    return eqn.params.get("axis_name", eqn.params.get("axes", ()))


def _has_name(axes: Any) -> bool:
    """Reductions have `axes` too, which are numbers."""
    if isinstance(axes, tuple | list):
        return any(map(_has_name, axes))
    return not isinstance(axes, Integral)


def unifies(eqn: Equation, axis: Any) -> bool:
    """Whether it gives all shards along this axis the same result."""
    name = eqn.primitive.name
    return name.startswith(_UNIFYING) and "scatter" not in name and is_along(eqn, axis)
