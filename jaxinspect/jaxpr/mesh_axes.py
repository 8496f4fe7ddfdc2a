"""Which mesh axes a spec names, and what an equation does along one."""

import re
from typing import Any

from .jaxprs import Equation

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
    return mentions(eqn.params.get("axis_name", eqn.params.get("axes", ())), axis)


def unifies(eqn: Equation, axis: Any) -> bool:
    """Whether it gives all shards along this axis the same result."""
    name = eqn.primitive.name
    return name.startswith(_UNIFYING) and "scatter" not in name and is_along(eqn, axis)
