"""The indexing primitives and their bounds, and the wording for an index that exceeds them."""

import ast
import re
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from functools import lru_cache, partial
from itertools import takewhile
from pathlib import PurePath
from types import CodeType
from typing import Any

import jax
import numpy as np

from ..._jax import frames as jax_frames
from ...execute.taps import Tap
from ...jaxpr import jaxprs
from ...jaxpr.jaxprs import Equation
from ...jaxpr.paths import EqnPath
from ...pysource.frames import Owner, frames_of, owner_of, starts_staging
from ...pysource.sites import Site
from ...pysource.syntax import tree_of
from ...render.units import shorten
from ..expansions import on_shard
from ..locations import EqnFrames
from ..sentences import joined

_WRAPPING = {
    "rewriting_take", "_getitem", "get", "set", "add", "subtract", "multiply", "mul", "divide",
    "power", "min", "max", "apply", "take", "_take", "take_along_axis", "put", "put_along_axis",
    "dynamic_slice", "dynamic_slice_in_dim", "dynamic_index_in_dim", "dynamic_update_slice",
    "dynamic_update_slice_in_dim", "dynamic_update_index_in_dim",
}  # fmt: skip
"""JAX's functions in which a negative index counts from the end."""
_PADDING = {"segment_sum", "segment_prod", "segment_max", "segment_min", "one_hot", "_one_hot"}
"""JAX's functions in which a negative index is the usual way to say "none"."""
_FILL = jax.lax.GatherScatterMode.FILL_OR_DROP
_FILLING = {"take", "_take", "take_along_axis"}
"""JAX's functions in which any other mode than `_FILL` has been asked for."""
_PLAIN = {"gather", "scatter", "scatter_add", "bincount"}
_EXPLICIT = re.compile(r"\b(mode|fill_value|wrap_negative_indices)\s*=[^=]|\*\*\w+\s*\)$")
_LOOKUPS = re.compile("embed|cross_entropy", re.IGNORECASE)


def is_access(eqn: Any) -> bool:
    op: str = eqn.primitive.name
    is_one_hot = op == "jit" and eqn.params["name"] == "_one_hot"
    return is_one_hot or op.startswith(("gather", "scatter", "dynamic_slice", "dynamic_update"))


@dataclass(frozen=True)
class IndexingOp:
    """A gather, scatter, dynamic slice or `one_hot`. Indices have one component per `axes`."""

    eqn: Equation
    operands: Sequence[int]
    axes: Sequence[int]
    shape: Sequence[int]
    windows: Sequence[int]
    """How many elements one index covers along each of `axes`."""

    @classmethod
    def of(cls, eqn: Equation) -> "IndexingOp":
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
        return self.eqn.primitive.name != "jit" and self.eqn.params.get("mode") != _FILL

    @property
    def limits(self) -> Any:
        """The greatest value of each component that is in bounds."""
        return np.array([self.shape[axis] for axis in self.axes]) - self.windows

    def indices(self, xp: Any, *operands: Any) -> Any:
        """Return the indices, with their components along the last axis."""
        arrays = [xp.asarray(x) for x in operands]
        is_packed = self.eqn.primitive.name.startswith(("gather", "scatter"))
        return arrays[0] if is_packed else xp.stack(arrays, -1)

    def tap(self, eqn_path: EqnPath) -> Tap | None:
        """Return a tap that reads the minimum and the maximum of each component."""
        if not (self.axes and all(self.eqn.invars[x].aval.size for x in self.operands)):
            return None
        return Tap(eqn_path, self.operands, partial(_extremes, self))


def _extremes(access: IndexingOp, xp: Any, *operands: Any) -> Any:
    rows = access.indices(xp, *operands).reshape(-1, len(access.axes))
    return xp.stack([rows.min(0), rows.max(0)])


@dataclass(frozen=True)
class IndexingCall:
    """The JAX function that the user called to index, such as `take`."""

    name: str

    @property
    def wraps(self) -> bool:
        return self.name in _WRAPPING

    @property
    def pads(self) -> bool:
        return self.name in _PADDING

    @classmethod
    def of(cls, eqn_path: EqnPath, stack: EqnFrames) -> "IndexingCall | None":
        """Return None for JAX's or a library's own indexing, and where the user passed a `mode`."""
        names = [x.co_name for x in stack.jax if _is_numerical(x)]
        # JAX's functions further out, such as that of `pmap`, only call the user's.
        written = (n for n, x in enumerate(eqn_path) if _has_users_line(x.eqn))
        inside = eqn_path[max(written, default=0) :]
        jitted = [x.eqn.params["name"] for x in inside if _is_jitted_by_jax(x.eqn)]
        if jitted and not (stack.jax and _is_numerical(stack.jax[-1])):
            names += jitted[:1]  # A function that is itself jitted leaves no frame.
        name = names[-1] if names else ""
        if name not in _WRAPPING | _PADDING | _PLAIN:
            return None
        if stack.library and not _is_passing_on(stack.library):
            return None
        if name in _FILLING and eqn_path[-1].eqn.params.get("mode", _FILL) != _FILL:
            return None
        return None if stack.user and not stack.library and _is_explicit(stack) else cls(name)


def _is_passing_on(library: Sequence[Site]) -> bool:
    """True if a library indexes with the user's indices, as an array wrapper or embedding does."""
    is_subscript = library[-1].code.co_name in ("__getitem__", "__setitem__")
    return is_subscript or any(_LOOKUPS.search(x.code.co_qualname) for x in library[:4])


def _is_explicit(stack: EqnFrames) -> bool:
    site = stack.user[0]
    if site.text:
        partials = _names_given_a_mode(tree_of(site.location.file))
        return bool(_EXPLICIT.search(site.text)) or site.function_text in partials
    return any(isinstance(x, tuple) and {"mode", "fill_value"} & {*x} for x in site.code.co_consts)


@lru_cache(maxsize=8)
def _names_given_a_mode(tree: ast.Module) -> set[str]:
    """Such as `total` after `total = partial(segment_sum, mode="drop")`."""
    assigned = (x for x in ast.walk(tree) if isinstance(x, ast.Assign))
    explicit = (x for x in assigned if _EXPLICIT.search(ast.unparse(x.value)))
    return {ast.unparse(target) for x in explicit for target in x.targets}


def _has_users_line(eqn: Equation) -> bool:
    """Within the trace that made it."""
    codes = (code for code, _ in frames_of(eqn.source_info.traceback))
    own = takewhile(lambda x: not starts_staging(x), codes)
    return any(owner_of(x.co_filename) is Owner.USER for x in own)


def _is_jitted_by_jax(eqn: Equation) -> bool:
    is_jit = eqn.primitive.name == "jit"
    return is_jit and owner_of(jaxprs.function_of(eqn.params["jaxpr"])[1] or "") is Owner.JAX


def _is_numerical(code: CodeType) -> bool:
    """True if this function of JAX's computes something, rather than forwarding a call."""
    path = PurePath(code.co_filename)
    is_part = path.parent.name in jax_frames.NUMERICAL_PACKAGES
    is_operator = code.co_name in jax_frames.OPERATOR_METHODS or code.co_name.startswith(
        jax_frames.OPERATOR_PREFIX
    )
    return (is_part or path.name == "random.py") and not is_operator


@dataclass
class OutOfBoundsIndex:
    """One index that is out of bounds."""

    access: IndexingOp
    request: IndexingCall
    component: int
    index: int
    """The value that the primitive received."""
    steps: tuple[int, ...] = ()
    position: tuple[int, ...] = ()
    """Its position in the array of indices."""
    shard: Mapping[Any, int] = field(default_factory=dict)
    """Inside `shard_map`, its place along each mesh axis."""
    count: int = 1
    total: int = 1
    array: str = ""
    is_mapped: bool = False

    def point_at(self, indices: Any, is_outside: Any) -> None:
        """Select the first index in `is_outside`. Components are along the last axis."""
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
        """The value that the user passed, before JAX added the size to a negative index."""
        return self.index - self.size if self.index < 0 and self.request.wraps else self.index


def describe(bad: OutOfBoundsIndex, call: str) -> str:
    access, size = bad.access, bad.size
    window, limit = access.windows[bad.component], int(access.limits[bad.component])
    array = f"`{shorten(bad.array, 60)}`" if bad.array else "the array"
    has_axes = len(access.shape) > 1 and not bad.is_mapped
    axis = f"axis {access.axes[bad.component]} of " if has_axes else ""
    target = f"{axis}{array}, which has size {size}"
    if access.eqn.primitive.name == "jit":
        what = (
            f"Label {bad.given} is out of bounds for `one_hot` with {size} classes (0 to {limit})."
        )
    elif window > 1:
        what = f"A slice of length {window} from index {bad.given} is out of bounds for {target}."
    else:
        name = bad.request.name.strip("_")
        by = f" in `{name}`" if len(name) > 3 and name != "getitem" else ""
        what = f"Index {bad.given} is out of bounds{by} for {target} (0 to {limit})."
    return joined(what, _effect(bad, limit), _circumstances(bad, call))


def remedy(bad: OutOfBoundsIndex) -> str:
    if bad.access.eqn.primitive.name == "jit":
        return "Raise `num_classes`, or count the labels from 0. Use -1 for a label to be ignored."
    if bad.request.name.startswith("segment"):
        return "Raise `num_segments` to the greatest id plus 1. If intended, pass `mode='drop'`."
    if bad.request.name.startswith("dynamic"):
        return "Pad the array, or keep the start at most its size less the length of the slice."
    choice = (
        "`mode='drop'`" if bad.access.is_write else "`.at[i].get(mode='clip')` or `mode='fill'`"
    )
    return f"Correct the index or enlarge the array. If this is intended, say so with {choice}."


def _effect(bad: OutOfBoundsIndex, limit: int) -> str:
    access = bad.access
    if access.eqn.primitive.name == "jit":
        return "Its row is silently all zeros, so that the label is dropped."
    if access.is_clamped:
        done = "written" if access.is_write else "read"
        nearest = limit if bad.index > 0 else 0
        return f"JAX silently clamped it to {nearest}, so other elements were {done}."
    if access.is_write:
        return "JAX silently dropped that update."
    dtype = access.eqn.outvars[0].aval.dtype
    return (
        f"JAX silently filled the result with {'a dummy value' if dtype.kind in 'iub' else 'NaN'}."
    )


def _circumstances(bad: OutOfBoundsIndex, call: str) -> str:
    parts = [call] if call else []
    parts += [f"at step {step} of the loop" for step in bad.steps[:1]]
    parts += [f"at step {step} of the loop inside" for step in bad.steps[1:]]
    position = bad.position
    if bad.is_mapped and position:
        parts.append(f"in vmap batch element {position[0]}")
    elif position:
        parts.append(f"at position {list(position)} of the indices")
    parts += [on_shard(bad.shard).strip()] if bad.shard else []
    share = f" ({bad.count:,} of {bad.total:,} are out of bounds)" if bad.total > 1 else ""
    return f"It is first seen {', '.join(parts)}{share}." if parts else ""
