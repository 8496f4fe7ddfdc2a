"""Tells whether an index is out of bounds on purpose, or without effect."""

from collections.abc import Callable, Iterator
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from ...execute.frames import Frame
from ...execute.masks import is_hidden
from ...jaxpr import side_effects
from ...model import Node
from ...recorder.entries import RecordedOperation, RunEntry
from ...runtime.arrays import is_inexact, is_key
from .accesses import IndexingOp

_PASSING = {"squeeze", "reshape", "broadcast_in_dim", "convert_element_type", "add", "subtract"}
_SENTINEL_DEPTH = 16
_NEUTRAL: dict[str, Callable[[Any], Any]] = {
    "scatter-add": lambda x: x == 0,
    "scatter-sub": lambda x: x == 0,
    "scatter-mul": lambda x: x == 1,
    "scatter-max": lambda x: x <= _range_of(x)[0],
    "scatter-min": lambda x: x >= _range_of(x)[1],
}
"""The updates that would change nothing wherever they went, as those of masked padding."""


def is_sentinel(frame: Frame, node: Node, access: IndexingOp, index: int) -> bool:
    """True if a `where` put this number there, as in `x.at[where(keep, i, len(x))]`."""
    for producer in _calls_behind(frame, node, access, "_where"):
        scalars = [x for x in producer.inputs[1:] if not x.shape]
        is_array = any(x.shape for x in producer.inputs[1:])
        if any((is_array or x.literal) and frame.value(x) == index for x in scalars):
            return True
    return False


def is_place_in_a_queue(frame: Frame, node: Node, access: IndexingOp) -> bool:
    """True for a running count in each column of a table, as of the tokens of each expert."""
    return any(len(x.inputs[0].shape) > 1 for x in _calls_behind(frame, node, access, "cumsum"))


def _calls_behind(frame: Frame, node: Node, access: IndexingOp, name: str) -> Iterator[Node]:
    """The nearby calls of one of JAX's functions that the indices come from."""
    values = [node.inputs[x] for x in access.operands]
    for _ in range(_SENTINEL_DEPTH):
        producers = [x for x in dict.fromkeys(map(frame.producer, values)) if x]
        for producer in producers:
            if producer.op == "jit" and frame.equation(producer).params["name"] == name:
                yield producer
        values = [x for producer in producers for x in producer.inputs]


def may_be_masked(entry: RunEntry, operation: RecordedOperation) -> bool:
    """Without a replay, assume a mask if any nearby operation could be one."""
    position = next(i for i, x in enumerate(entry.operations) if x is operation)
    names = [x.params.get("name", x.primitive.name) for x in entry.operations]
    is_neutral = _NEUTRAL.get(names[position])
    if is_neutral and is_neutral(np.asarray(operation.args[2])).any():
        return True
    before = names[max(position - _SENTINEL_DEPTH, 0) : position]
    return "_where" in before or not set(names[position + 1 :]) <= _PASSING


def is_masked(frame: Frame, node: Node, access: IndexingOp, is_bad: Any) -> bool | None:
    """Perturb what the bad indices gave, and test whether a mask hides that. None if unknown."""
    operands = [frame.value(x) for x in node.inputs]
    result = frame.value(node.outputs[0])
    if node.op in _NEUTRAL and _changes_nothing(node.op, np.asarray(operands[2]), is_bad):
        return True
    affected = None if is_key(result) else _affected(access, operands, is_bad)
    if affected is None:
        return None
    plain = np.asarray(result)
    other = ~plain if plain.dtype == bool else np.where(plain == plain, plain, 0) + 1
    changed = np.where(affected, other, plain).astype(plain.dtype)
    return is_hidden(frame, node, {node.outputs[0]: changed})


def _affected(access: IndexingOp, operands: list[Any], is_bad: Any) -> Any | None:
    """Return a mask of the result's elements that the bad indices produce."""
    eqn = access.eqn
    if eqn.primitive.name == "gather":
        options = {"mode": jax.lax.GatherScatterMode.FILL_OR_DROP, "fill_value": False}
        indices = np.where(is_bad[..., None], operands[1], 0)
        filling = eqn.replace(params=eqn.params | options)
        return ~np.asarray(
            side_effects.apply_without_effects(filling, [np.ones(access.shape, bool), indices])[0]
        )
    if eqn.primitive.name == "jit":
        return np.expand_dims(is_bad, access.axes[0])
    if is_bad.all():
        return np.array(True)
    numbers = eqn.params["dimension_numbers"]
    axes = numbers.scatter_indices_batching_dims
    if not axes:
        return None
    # Under vmap, each batch element writes to an array of its own.
    per_element = np.moveaxis(is_bad, axes, range(len(axes)))
    per_element = per_element.any(tuple(range(len(axes), per_element.ndim)))
    per_element = per_element.reshape(per_element.shape + (1,) * (len(access.shape) - len(axes)))
    return np.moveaxis(per_element, range(len(axes)), numbers.operand_batching_dims)


def _changes_nothing(op: str, updates: Any, is_bad: Any) -> bool:
    is_aligned = updates.shape[: is_bad.ndim] == is_bad.shape
    return is_aligned and bool(_NEUTRAL[op](updates[is_bad]).all())


def _range_of(array: Any) -> tuple[Any, Any]:
    if array.dtype == bool:
        return False, True
    limits = (jnp.finfo if is_inexact(array.dtype) else jnp.iinfo)(array.dtype)
    return limits.min, limits.max
