"""Takes a model apart into what is trained, what is only carried, and what is static."""

import sys
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

_PLAIN_KEYS = jax.tree_util.DictKey, jax.tree_util.SequenceKey


def _is_array(leaf: Any) -> bool:
    is_numpy = isinstance(leaf, np.ndarray | np.generic) and leaf.dtype.kind in "biufc"
    return is_numpy or isinstance(leaf, jax.Array)


def _is_inexact(leaf: Any) -> bool:
    return _is_array(leaf) and jnp.issubdtype(leaf.dtype, jnp.inexact)


def _only(tree: Any, is_kept: Callable[[Any], bool]) -> Any:
    return jax.tree.map(lambda x: x if is_kept(x) else None, tree)


def arrays_of(tree: Any) -> Any:
    return _only(tree, _is_array)


def _overlaid(*trees: Any) -> Any:
    def first(*leaves: Any) -> Any:
        return next((x for x in leaves if x is not None), None)

    return jax.tree.map(first, *trees, is_leaf=lambda x: x is None)


class Parts:
    """Of any pytree, such as a dict or an Equinox module. Each part keeps the tree's paths."""

    def __init__(self, tree: Any) -> None:
        self._static = _only(tree, lambda x: not _is_array(x))

    def split(self, tree: Any) -> tuple[Any, Any]:
        """The floating-point arrays, and the other arrays."""
        return _only(tree, _is_inexact), _only(tree, lambda x: _is_array(x) and not _is_inexact(x))

    def join(self, *arrays: Any) -> Any:
        return _overlaid(*arrays, self._static)


class NnxParts(Parts):
    """Only a `Param` is trained. Batch statistics and random streams change as the module runs."""

    def __init__(self, module: Any) -> None:
        self._nnx = sys.modules["flax.nnx"]
        self._static = self._nnx.graphdef(module)

    def split(self, tree: Any) -> tuple[Any, Any]:
        trained, carried = self._nnx.state(tree, self._nnx.Param, ...)
        return trained, carried

    def join(self, *arrays: Any) -> Any:
        # Fresh variables, since one may be changed only under the trace that made it.
        return self._nnx.merge(self._static, *jax.tree.map(lambda x: x, arrays))


def take_apart(model: Any) -> tuple[Parts, Any, Any]:
    """How to join it again, what is trained, and what is carried."""
    if isinstance(model, getattr(sys.modules.get("flax.nnx"), "Module", ())):
        parts: Parts = NnxParts(model)
    else:
        model = _with_arrays(model)
        parts = Parts(model)
    return parts, *parts.split(model)


def _with_arrays(model: Any) -> Any:
    """A Python float is trained too, but not as a setting of a module, such as a dropout rate."""
    has_arrays = any(map(_is_inexact, jax.tree.leaves(model)))

    def convert(path: tuple[Any, ...], leaf: Any) -> Any:
        is_setting = has_arrays and not all(isinstance(key, _PLAIN_KEYS) for key in path)
        is_number = isinstance(leaf, float | complex) and not is_setting
        # Strongly typed, as they will be after one step. Else that step would be traced twice.
        return jnp.asarray(leaf, jnp.result_type(leaf)) if is_number or _is_inexact(leaf) else leaf

    return jax.tree.map_with_path(convert, model)
