"""Spellings for the operations that move elements about, and for a few that make them."""

from collections.abc import Sequence
from typing import Any

import jax.numpy as jnp

from .ir import Constant, tuple_of
from .literals import dtype_text
from .operation import RULES, EqnContext, require, spells

_MODES = {"PROMISE_IN_BOUNDS": "promise_in_bounds", "CLIP": "clip", "FILL_OR_DROP": "drop"}

RULES["cholesky"] = lambda op: f"lax.linalg.cholesky({op.args[0]}, symmetrize_input=False)"
RULES["random_unwrap"] = lambda op: f"jax.random.key_data({op.args[0]})"
RULES["squeeze"] = lambda op, dimensions: f"jnp.squeeze({op.args[0]}, {_axes(op, dimensions)})"
RULES["rev"] = lambda op, dimensions: f"jnp.flip({op.args[0]}, {_axes(op, dimensions)})"
RULES["stack"] = lambda op, axis: f"jnp.stack([{', '.join(op.args)}], axis={int(axis)})"


def _axes(op: EqnContext, axes: Sequence[int]) -> str:
    return op.text(axes[0] if len(axes) == 1 else tuple(axes))


def indexed(array: str, indices: list[str]) -> str:
    while indices and indices[-1] == ":":
        indices = indices[:-1]
    return f"{array}[{', '.join(indices)}]" if indices else array


def _expanded(array: str, rank: int, kept: Sequence[int]) -> str:
    """`array` with new axes of length 1, so that its own are at `kept`."""
    if rank > 2 and list(kept) == list(range(rank - 1)):
        return f"{array}[..., None]"
    return indexed(array, [":" if axis in kept else "None" for axis in range(rank)])


@spells("broadcast_in_dim")
def _broadcast(op: EqnContext, shape: tuple[int, ...], broadcast_dimensions: Sequence[int]) -> str:
    require(len(op.args) == 1 and list(broadcast_dimensions) == sorted(broadcast_dimensions))
    kept, size = list(broadcast_dimensions), op.text(tuple(shape))
    if isinstance(op.operands[0], Constant) and not kept and op.is_kind(jnp.number, jnp.bool_):
        maker = {"(0.0)": "zeros", "(0)": "zeros", "(1.0)": "ones", "(1)": "ones"}.get(op.bare[0])
        fill = "" if maker else f"{op.bare[0]}, "
        return f"jnp.{maker or 'full'}({size}, {fill}{dtype_text(op.dtype())})"
    expanded = _expanded(op.args[0], len(shape), kept)
    sizes = dict(zip(kept, op.shape(), strict=True))
    if tuple(sizes.get(axis, 1) for axis in range(len(shape))) == tuple(shape):
        return expanded
    is_trailing = kept == list(range(len(shape) - len(kept), len(shape)))
    return f"jnp.broadcast_to({op.args[0] if is_trailing else expanded}, {size})"


@spells("reshape")
def _reshape(op: EqnContext, new_sizes: tuple[int, ...]) -> str:
    require(len(op.args) == 1)
    kept = [axis for axis, size in enumerate(new_sizes) if size != 1]
    if tuple(new_sizes[axis] for axis in kept) == op.shape():
        return _expanded(op.args[0], len(new_sizes), kept)
    return f"{op.args[0]}.reshape({', '.join(map(op.text, new_sizes)) or '()'})"


@spells("transpose")
def _transpose(op: EqnContext, permutation: Sequence[int]) -> str:
    if tuple(permutation) == (1, 0):
        return f"{op.args[0]}.T"
    return f"jnp.transpose({op.args[0]}, {op.text(tuple(permutation))})"


@spells("slice")
def _slice(op: EqnContext, start_indices: Any, limit_indices: Any, strides: Any) -> str:
    return indexed(op.args[0], slices(op, start_indices, limit_indices, strides))


def slices(
    op: EqnContext, start_indices: Any, limit_indices: Any, strides: Any, **_: Any
) -> list[str]:
    steps = strides or [1] * len(start_indices)
    return [
        f"{int(start) or ''}:{'' if stop == size else int(stop)}" + f":{int(step)}" * int(step != 1)
        for start, stop, step, size in zip(
            start_indices, limit_indices, steps, op.shape(), strict=True
        )
    ]


@spells("concatenate")
def _concatenate(op: EqnContext, dimension: int) -> str:
    return f"jnp.concatenate([{', '.join(op.args)}], axis={int(dimension)})"


@spells("split")
def _split(op: EqnContext, sizes: Sequence[int], axis: int) -> str:
    return f"lax.split({op.args[0]}, {op.text(tuple(sizes))}, axis={int(axis)})"


@spells("unstack")
def _unstack(op: EqnContext, axis: int) -> str:
    return f"jnp.unstack({op.args[0]}, axis={int(axis)})"


@spells("pad")
def _pad(op: EqnContext, padding_config: Any) -> str:
    return f"lax.pad({', '.join(op.args)}, {op.text(padding_config)})"


@spells("empty2")
def _empty(op: EqnContext, dtype: Any, memory_space: Any) -> str:
    """Spell the placeholder for a residual that only the other branch of a cond saves."""
    return f"jnp.zeros((), {dtype_text(dtype)})"


@spells("iota")
def _iota(op: EqnContext, dtype: Any, shape: tuple[int, ...], dimension: int) -> str:
    if len(shape) == 1:
        return f"jnp.arange({op.text(shape[0])}, dtype={dtype_text(dtype)})"
    return f"lax.broadcasted_iota({dtype_text(dtype)}, {op.text(shape)}, {int(dimension)})"


@spells("dynamic_slice")
def _dynamic_slice(op: EqnContext, slice_sizes: tuple[int, ...]) -> str:
    starts = tuple_of(op.args[1:])
    return f"lax.dynamic_slice({op.args[0]}, {starts}, {op.text(slice_sizes)}{_clamped(op)})"


@spells("dynamic_update_slice")
def _dynamic_update(op: EqnContext) -> str:
    starts = tuple_of(op.args[2:])
    return f"lax.dynamic_update_slice({op.args[0]}, {op.args[1]}, {starts}{_clamped(op)})"


def _clamped(op: EqnContext) -> str:
    # The primitive clamps a negative start, where the function would count it from the end.
    return ", allow_negative_indices=False" if op.shape() else ""


def _numbers(op: EqnContext, numbers: Any) -> str:
    """Dimension numbers, without the optional fields that are empty."""
    optional = numbers._field_defaults
    fields = [f"{k}={op.text(x)}" for k, x in numbers._asdict().items() if x or k not in optional]
    return f"lax.{type(numbers).__name__}({', '.join(fields)})"


def _rows(
    op: EqnContext, numbers: Any, moved: tuple[int, ...], mode: Any
) -> tuple[str, str] | None:
    """`x.at[rows]` and its options, if a gather or a scatter moves whole rows, of shape `moved`."""
    window, dropped, mapped, *batching = numbers
    depth = len(op.shape(1)) - 1
    is_rows = tuple(dropped) == tuple(mapped) == (0,) and not any(batching) and all(op.shape())
    is_whole = tuple(window) == tuple(range(depth, len(moved))) and moved[depth:] == op.shape()[1:]
    name = _MODES.get(getattr(mode, "name", ""))
    if not (is_rows and is_whole and name):
        return None
    # The program has counted negative indices from the end already.
    return f"{op.args[0]}.at[{op.args[1]}[..., 0]]", f"mode={name!r}, wrap_negative_indices=False"


@spells("gather")
def _gather(
    op: EqnContext,
    dimension_numbers: Any,
    slice_sizes: tuple[int, ...],
    mode: Any,
    fill_value: Any,
    unique_indices: bool,
    indices_are_sorted: bool,
) -> str:
    x, indices = op.args
    if fill_value is None and (rows := _rows(op, dimension_numbers, op.result.shape, mode)):
        return f"{rows[0]}.get({rows[1]})"
    options = op.keywords(mode=mode, unique_indices=unique_indices)
    fill = "" if fill_value is None else f", fill_value={op.text(fill_value)}"
    numbers = _numbers(op, dimension_numbers)
    return f"lax.gather({x}, {indices}, {numbers}, {op.text(slice_sizes)}{options}{fill})"


@spells("scatter", "scatter-add", "scatter-sub", "scatter-mul", "scatter-min", "scatter-max")
@spells("scatter_add", "scatter_sub", "scatter_mul", "scatter_min", "scatter_max")
def _scatter(
    op: EqnContext,
    dimension_numbers: Any,
    mode: Any,
    update_jaxpr: Any,
    update_consts: Any,
    unique_indices: bool,
    indices_are_sorted: bool,
) -> str:
    name = op.eqn.primitive.name.replace("-", "_")
    require(name != "scatter" or update_jaxpr is None)  # As `x.at[i].apply(f)` has.
    method = {"scatter": "set", "scatter_add": "add"}.get(name)
    if method and (rows := _rows(op, dimension_numbers, op.shape(2), mode)):
        unique = op.keywords(unique_indices=unique_indices)
        return f"{rows[0]}.{method}({op.args[2]}, {rows[1]}{unique})"
    options = op.keywords(mode=mode, unique_indices=unique_indices)
    return f"lax.{name}({', '.join(op.args)}, {_numbers(op, dimension_numbers)}{options})"
