"""The user's own arguments, where a wrapper such as `nnx.jit` hands `jax.jit` other ones."""

from collections import defaultdict
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import jax

from ..hooks import jit_caches
from ..hooks.origins import Origin


@dataclass(frozen=True)
class Repacking:
    """It holds no arrays."""

    tree: Any
    """That of the user's `(args, kwargs)`."""
    inputs: dict[int, int]
    """For each traced leaf of theirs, its position among the inputs of the jaxpr."""
    static: dict[int, Any]

    def arguments(self, arrays: Sequence[Any]) -> Any:
        leaves = self.static | {leaf: arrays[position] for leaf, position in self.inputs.items()}
        return self.tree.unflatten(leaves[index] for index in range(len(leaves)))

    def arrays(self, args: tuple[Any, ...], kwargs: dict[str, Any]) -> list[Any] | None:
        """The inputs of the jaxpr. None for arguments with another structure or static value."""
        leaves, tree = jax.tree.flatten((args, kwargs))
        pairs = ((leaves[index], value) for index, value in self.static.items())
        if tree != self.tree or not all(
            x is y or (type(x) is type(y) and x == y) for x, y in pairs
        ):
            return None
        arrays = {position: leaves[leaf] for leaf, position in self.inputs.items()}
        return [arrays[position] for position in range(len(arrays))]


def repacking_of(origin: Origin) -> Repacking | None:
    """None for a plain `jax.jit`, and where the two calls do not hold the same arrays."""
    users, call = origin.call, origin.jit_call
    if users is None or call is None or users is call:
        return None
    statics = call.static_numbers, call.static_names
    _, traced = jit_caches.parse_arguments(call.args, call.kwargs, *statics)
    positions = defaultdict(list)
    for position, array in enumerate(traced):
        positions[id(array)].append(position)
    leaves, tree = jax.tree.flatten((users.args, users.kwargs))
    inputs, static = {}, {}
    for index, leaf in enumerate(leaves):
        if found := positions.get(id(leaf)):
            inputs[index] = found.pop(0) if len(found) > 1 else found[0]  # Layers may share it.
        else:
            static[index] = leaf
    is_whole = len({*inputs.values()}) == len(traced)
    has_arrays = any(hasattr(type(x), "shape") for x in static.values())
    return Repacking(tree, inputs, static) if is_whole and not has_arrays else None
