"""The cotangent or tangent that a derivative is called with."""

from dataclasses import dataclass
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from ..graph.tensors import tensor_of, tensor_of_value
from ..pysource.sites import at_user


@dataclass(frozen=True)
class Seed:
    """Its leaves are the last inputs of a derivative's jaxpr."""

    name: str
    tree: Any
    avals: tuple[Any, ...]

    @property
    def paths(self) -> list[str]:
        leaves = jax.tree.leaves_with_path(self.tree.unflatten(self.avals))
        return [self.name + jax.tree_util.keystr(steps) for steps, _ in leaves]

    def ones(self) -> list[Any]:
        return [_ones(aval) for aval in self.avals]

    def flatten(self, given: Any) -> list[Any]:
        """The leaves of a seed that fits, or all ones for None."""
        if given is None:
            return self.ones()
        model = "result" if self.name == "cotangent" else "argument"
        remedy = f"Pass one like the {model}, or none for all ones."
        try:
            leaves = self.tree.flatten_up_to(
                jax.tree.map(lambda x: None if callable(x) else x, given)
            )
        except (TypeError, ValueError):
            expected = self.tree.unflatten([_Shown(tensor_of(aval)) for aval in self.avals])
            raise TypeError(
                f"{at_user()}`{self.name}` must have the structure {expected!r:.300}. {remedy}"
            ) from None
        arrays = []
        for path, leaf, aval in zip(self.paths, leaves, self.avals, strict=True):
            if not jax.dtypes.issubdtype(aval.dtype, np.inexact):  # It has no derivative to seed.
                arrays.append(_ones(aval))
                continue
            tensor = tensor_of_value(leaf)
            if tensor is None or tensor.shape != aval.shape:
                got = type(leaf).__name__ if tensor is None else tensor
                raise TypeError(
                    f"{at_user()}`{path}` is {got}, but must be {tensor_of(aval)}. {remedy}"
                )
            arrays.append(jnp.asarray(leaf, aval.dtype))
        return arrays


@jax.transfer_guard("allow")
def _ones(aval: Any) -> Any:
    if jax.dtypes.issubdtype(aval.dtype, jax.dtypes.prng_key):
        return jax.lax.full(aval.shape, 1, aval.dtype)
    if aval.dtype == jax.dtypes.float0:
        return np.zeros(aval.shape, aval.dtype)
    return jnp.ones(aval.shape, aval.dtype)


@dataclass(repr=False)
class _Shown:
    text: object

    def __repr__(self) -> str:
        return str(self.text)
