"""Splits a model into trained arrays, other arrays and static data."""

import sys
from collections.abc import Callable
from typing import Any, NamedTuple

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
    """Splits and joins any pytree, such as an Equinox module. Each part keeps its paths."""

    def __init__(self, tree: Any) -> None:
        self._static = _only(tree, lambda x: not _is_array(x))

    def split(self, tree: Any) -> tuple[Any, Any]:
        """Return the floating-point arrays, and the other arrays."""
        return _only(tree, _is_inexact), _only(tree, lambda x: _is_array(x) and not _is_inexact(x))

    def join(self, *arrays: Any) -> Any:
        return _overlaid(*arrays, self._static)


class NnxParts(Parts):
    """Splits an NNX module. Only a `Param` is trained; statistics and RNG streams are carried."""

    def __init__(self, module: Any) -> None:
        self._nnx = sys.modules["flax.nnx"]
        self._static = self._nnx.graphdef(module)

    def split(self, tree: Any) -> tuple[Any, Any]:
        trained, carried = self._nnx.state(tree, self._nnx.Param, ...)
        return trained, carried

    def join(self, *arrays: Any) -> Any:
        # Fresh variables, since one may be changed only under the trace that made it.
        return self._nnx.merge(self._static, *jax.tree.map(lambda x: x, arrays))


class MixedParts(Parts):
    """Splits a pytree that contains NNX objects, all together so that tied weights survive."""

    def __init__(self, tree: Any) -> None:
        modules, rest = _separated(tree)
        self._modules, self._rest = NnxParts(modules), Parts(rest)
        self._structure: Any = jax.tree.structure(tree, _is_nnx)

    def split(self, tree: Any) -> tuple[Any, Any]:
        modules, rest = _separated(tree)
        trained, carried = zip(self._modules.split(modules), self._rest.split(rest), strict=True)
        return _NnxAndRest(*trained), _NnxAndRest(*carried)

    def join(self, *arrays: Any) -> Any:
        modules = self._modules.join(*[x.modules for x in arrays])
        rest = self._structure.flatten_up_to(self._rest.join(*[x.rest for x in arrays]))
        paths = _paths(self._structure)
        return self._structure.unflatten(map(modules.get, paths, rest))


class _NnxAndRest(NamedTuple):
    modules: Any
    rest: Any


def _is_nnx(value: Any) -> bool:
    nnx = sys.modules.get("flax.nnx")
    kinds = (nnx.Module, nnx.Variable, nnx.Rngs, nnx.RngStream) if nnx else ()
    return isinstance(value, kinds)


def _paths(structure: Any) -> list[str]:
    tree = structure.unflatten(range(structure.num_leaves))
    return [jax.tree_util.keystr(path) for path, _ in jax.tree.leaves_with_path(tree)]


def _separated(tree: Any) -> tuple[dict[str, Any], Any]:
    """Return the NNX objects by path, and the tree with None in their places."""
    leaves = jax.tree.leaves_with_path(tree, _is_nnx)
    modules = {jax.tree_util.keystr(path): x for path, x in leaves if _is_nnx(x)}
    return modules, jax.tree.map(lambda x: None if _is_nnx(x) else x, tree, is_leaf=_is_nnx)


def parts_of(tree: Any) -> Parts:
    if _is_nnx(tree):
        return NnxParts(tree)
    return MixedParts(tree) if holds_nnx(tree) else Parts(tree)


def holds_nnx(value: Any) -> bool:
    try:
        return any(map(_is_nnx, jax.tree.leaves(value, _is_nnx)))
    except (TypeError, ValueError):  # A dict whose keys cannot be sorted is no pytree.
        return False


def with_own_state(value: Any) -> Any:
    """Copy the NNX objects in `value`, so that running them leaves the originals unchanged."""
    if not holds_nnx(value):
        return value
    parts = parts_of(value)
    return parts.join(*parts.split(value))


def take_apart(model: Any) -> tuple[Parts, Any, Any]:
    """Return the `Parts` that can join the model again, its trained arrays, and its others."""
    model = _with_arrays(model)
    parts = parts_of(model)
    return parts, *parts.split(model)


def _with_arrays(model: Any) -> Any:
    """Convert Python floats to arrays, except a module's settings, such as a dropout rate."""
    has_arrays = any(map(_is_inexact, jax.tree.leaves(model)))

    def convert(path: tuple[Any, ...], leaf: Any) -> Any:
        is_setting = has_arrays and not all(isinstance(key, _PLAIN_KEYS) for key in path)
        is_number = isinstance(leaf, float | complex) and not is_setting
        # Strongly typed, as they will be after one step. Else that step would be traced twice.
        return jnp.asarray(leaf, jnp.result_type(leaf)) if is_number or _is_inexact(leaf) else leaf

    return jax.tree.map_with_path(convert, model, is_leaf=_is_nnx)
