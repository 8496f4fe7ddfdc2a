"""What is said of an index that is out of bounds."""

from dataclasses import dataclass
from typing import Any

import numpy as np

from ...render.units import shorten
from ..sentences import joined
from .accesses import Access, Request


@dataclass
class Slip:
    """One index that is out of bounds."""

    access: Access
    request: Request
    component: int
    index: int
    """As the operation got it."""
    steps: tuple[int, ...] = ()
    position: tuple[int, ...] = ()
    """Where it lies in the array of indices."""
    count: int = 1
    total: int = 1
    array: str = ""
    is_mapped: bool = False

    def point_at(self, indices: Any, is_outside: Any) -> None:
        """Make it the first of these. Both have the components along their last axis."""
        if is_outside.any():
            *position, self.component = np.argwhere(is_outside)[0].tolist()
            self.index = int(indices[(*position, self.component)])
            self.position = tuple(x for x, n in zip(position, indices.shape, strict=False) if n > 1)

    def step_in(self, loop: int, _length: int) -> int:
        return self.steps[loop]

    @property
    def size(self) -> int:
        return self.access.shape[self.access.axes[self.component]]

    @property
    def given(self) -> int:
        """JAX has added the size to a negative index."""
        return self.index - self.size if self.index < 0 and self.request.wraps else self.index


def describe(slip: Slip, call: str) -> str:
    access, size = slip.access, slip.size
    window, limit = access.windows[slip.component], int(access.limits[slip.component])
    array = f"`{shorten(slip.array, 60)}`" if slip.array else "the array"
    axis = f"axis {access.axes[slip.component]} of " * (
        len(access.shape) > 1 and not slip.is_mapped
    )
    target = f"{axis}{array}, which has size {size}"
    if access.eqn.primitive.name == "jit":
        what = (
            f"Label {slip.given} is out of bounds for `one_hot` with {size} classes (0 to {limit})."
        )
    elif window > 1:
        what = f"A slice of length {window} from index {slip.given} is out of bounds for {target}."
    else:
        name = slip.request.name.strip("_")
        by = f" in `{name}`" * (len(name) > 3 and name != "getitem")
        what = f"Index {slip.given} is out of bounds{by} for {target} (0 to {limit})."
    return joined(what, _effect(slip, limit), _circumstances(slip, call))


def remedy(slip: Slip) -> str:
    if slip.access.eqn.primitive.name == "jit":
        return "Raise `num_classes`, or count the labels from 0. Use -1 for a label to be ignored."
    if slip.request.name.startswith("segment"):
        return (
            "Raise `num_segments` to the greatest id plus 1. Pass `mode='drop'` if this is meant."
        )
    if slip.request.name.startswith("dynamic"):
        return "Pad the array, or keep the start at most its size less the length of the slice."
    choice = (
        "`mode='drop'`" if slip.access.is_write else "`.at[i].get(mode='clip')` or `mode='fill'`"
    )
    return f"Correct the index or enlarge the array. If this is meant, say so with {choice}."


def _effect(slip: Slip, limit: int) -> str:
    access = slip.access
    if access.eqn.primitive.name == "jit":
        return "Its row is silently all zeros, so that the label is dropped."
    if access.is_clamped:
        done = "written" if access.is_write else "read"
        return (
            f"JAX silently clamped it to {limit * (slip.index > 0)}, so other elements were {done}."
        )
    if access.is_write:
        return "JAX silently dropped that update."
    dtype = access.eqn.outvars[0].aval.dtype
    return (
        f"JAX silently filled the result with {'a dummy value' if dtype.kind in 'iub' else 'NaN'}."
    )


def _circumstances(slip: Slip, call: str) -> str:
    parts = [call] * bool(call)
    parts += [f"at step {step} of the loop" for step in slip.steps[:1]]
    parts += [f"at step {step} of the loop inside" for step in slip.steps[1:]]
    position = slip.position
    if slip.is_mapped and position:
        parts.append(f"in vmap lane {position[0]}")
    elif slip.total > 1:
        parts.append(f"at position {list(position)} of the indices")
    share = f" ({slip.count:,} of {slip.total:,} are out of bounds)" * (slip.total > 1)
    return f"It first happens {', '.join(parts)}{share}." if parts else ""
