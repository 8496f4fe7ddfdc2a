"""The indexing operations, their limits, and which of them are the user's to answer for."""

import re
from collections.abc import Sequence
from dataclasses import dataclass
from functools import partial
from pathlib import PurePath
from types import CodeType
from typing import Any

import numpy as np

from ...execute.routes import Route
from ...execute.tapping import Tap
from ...jaxpr import jaxprs
from ...jaxpr.jaxprs import Equation
from ...pysource.frames import Owner, owner_of
from ...pysource.sites import Site
from ..places import Stack

_WRAPPING = {
    "rewriting_take", "_getitem", "get", "set", "add", "subtract", "multiply", "mul", "divide",
    "power", "min", "max", "apply", "take", "_take", "take_along_axis", "put", "put_along_axis",
    "dynamic_slice", "dynamic_slice_in_dim", "dynamic_index_in_dim", "dynamic_update_slice",
    "dynamic_update_slice_in_dim", "dynamic_update_index_in_dim",
}  # fmt: skip
"""JAX's functions for which a negative index counts from the end."""
_PADDING = {"segment_sum", "segment_prod", "segment_max", "segment_min", "one_hot", "_one_hot"}
"""Those for which a negative index is the usual way to say "none"."""
_PLAIN = {"gather", "scatter", "scatter_add", "bincount"}
_EXPLICIT = re.compile(r"\b(mode|fill_value|wrap_negative_indices)\s*=[^=]|\*\*\w+\s*\)$")
_LOOKUPS = re.compile("embed|cross_entropy", re.IGNORECASE)


def is_access(eqn: Any) -> bool:
    op: str = eqn.primitive.name
    is_one_hot = op == "jit" and eqn.params["name"] == "_one_hot"
    return is_one_hot or op.startswith(("gather", "scatter", "dynamic_slice", "dynamic_update"))


@dataclass(frozen=True)
class Access:
    """An index has one component for each of `axes`."""

    eqn: Equation
    operands: Sequence[int]
    axes: Sequence[int]
    shape: Sequence[int]
    windows: Sequence[int]
    """How many elements it covers along each of `axes`."""

    @classmethod
    def of(cls, eqn: Equation) -> "Access":
        op, shape = eqn.primitive.name, eqn.invars[0].aval.shape
        if op == "jit":
            hot = eqn.outvars[0].aval.shape
            axis = max(x for x in range(len(hot)) if hot[:x] + hot[x + 1 :] == shape)
            return cls(eqn, [0], [axis], hot, [1])
        if op.startswith("dynamic"):
            is_read = op == "dynamic_slice"
            windows = eqn.params["slice_sizes"] if is_read else eqn.invars[1].aval.shape
            return cls(eqn, range(2 - is_read, len(eqn.invars)), range(len(shape)), shape, windows)
        numbers = eqn.params["dimension_numbers"]
        if op == "gather":
            axes, sizes = numbers.start_index_map, dict(enumerate(eqn.params["slice_sizes"]))
        else:
            axes, updates = numbers.scatter_dims_to_operand_dims, eqn.invars[2].aval.shape
            single = (*numbers.inserted_window_dims, *numbers.operand_batching_dims)
            spanned = [axis for axis in range(len(shape)) if axis not in single]
            sizes = {
                x: updates[y] for x, y in zip(spanned, numbers.update_window_dims, strict=True)
            }
        return cls(eqn, [1], axes, shape, [sizes.get(axis, 1) for axis in axes])

    @property
    def is_write(self) -> bool:
        return bool(self.eqn.primitive.name.startswith(("scatter", "dynamic_update")))

    @property
    def is_clamped(self) -> bool:
        return self.eqn.primitive.name != "jit" and "FILL" not in str(self.eqn.params.get("mode"))

    @property
    def limits(self) -> Any:
        """The greatest value of each component that is in bounds."""
        return np.array([self.shape[axis] for axis in self.axes]) - self.windows

    def indices(self, xp: Any, *operands: Any) -> Any:
        """With the components along the last axis."""
        arrays = [xp.asarray(x) for x in operands]
        is_packed = self.eqn.primitive.name.startswith(("gather", "scatter"))
        return arrays[0] if is_packed else xp.stack(arrays, -1)

    def tap(self, route: Route) -> Tap | None:
        """It reads the least and the greatest of each component."""
        if not (self.axes and all(self.eqn.invars[x].aval.size for x in self.operands)):
            return None
        return Tap(route, self.operands, partial(_extremes, self))


def _extremes(access: Access, xp: Any, *operands: Any) -> Any:
    rows = access.indices(xp, *operands).reshape(-1, len(access.axes))
    return xp.stack([rows.min(0), rows.max(0)])


@dataclass(frozen=True)
class Request:
    """The function by which the user asked for an access."""

    name: str

    @property
    def wraps(self) -> bool:
        return self.name in _WRAPPING

    @property
    def pads(self) -> bool:
        return self.name in _PADDING

    @classmethod
    def of(cls, route: Route, stack: Stack) -> "Request | None":
        """None for JAX's or a library's own indexing, and where the user chose what happens."""
        names = [x.co_name for x in stack.jax if _is_numerical(x)]
        jitted = [x.eqn.params["name"] for x in route if _is_jitted_by_jax(x.eqn)]
        if jitted and not (stack.jax and _is_numerical(stack.jax[-1])):
            names += jitted[:1]  # A function that is itself jitted leaves no frame.
        name = names[-1] if names else ""
        if name not in _WRAPPING | _PADDING | _PLAIN:
            return None
        if stack.library and not _is_passing_on(stack.library):
            return None
        if name in ("take", "_take") and "FILL" not in str(
            route[-1].eqn.params.get("mode", "FILL")
        ):
            return None
        return None if stack.user and not stack.library and _is_explicit(stack) else cls(name)


def _is_passing_on(library: Sequence[Site]) -> bool:
    """Whether a library indexes with what the user gave it, as a wrapper of an array does."""
    is_subscript = library[-1].code.co_name in ("__getitem__", "__setitem__")
    return is_subscript or any(_LOOKUPS.search(x.code.co_qualname) for x in library[:4])


def _is_explicit(stack: Stack) -> bool:
    site = stack.user[0]
    if site.text:
        return bool(_EXPLICIT.search(site.text))
    return any(isinstance(x, tuple) and {"mode", "fill_value"} & {*x} for x in site.code.co_consts)


def _is_jitted_by_jax(eqn: Equation) -> bool:
    is_jit = eqn.primitive.name == "jit"
    return is_jit and owner_of(jaxprs.function_of(eqn.params["jaxpr"])[1] or "") is Owner.JAX


def _is_numerical(code: CodeType) -> bool:
    """Whether this function of JAX's computes something, rather than passing a call on."""
    path = PurePath(code.co_filename)
    is_part = path.parent.name in ("numpy", "ops", "nn", "lax", "scipy", "random", "image", "stats")
    is_operator = code.co_name in ("op", "meth") or code.co_name.startswith("_operator")
    return (is_part or path.name == "random.py") and not is_operator
