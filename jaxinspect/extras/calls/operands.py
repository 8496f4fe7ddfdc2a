"""Sorts a call's arguments into arrays, which are traced, and the rest, which are static."""

from collections.abc import Callable, Hashable
from dataclasses import dataclass
from typing import Any

import jax

from ...graph.arguments import describe_static, named_arguments
from ...jaxpr.host_callbacks import ArgumentLayout
from ...jaxpr.jaxprs import aval_of
from ...pysource.functions import Invocation
from ...pysource.peeking import children_of
from .fingerprints import state_of

ArgsAndKwargs = tuple[tuple[Any, ...], dict[str, Any]]


@jax.tree_util.register_static
@dataclass(frozen=True, eq=False)
class StaticLeaf:
    """A leaf that JAX cannot trace, such as a string, held as part of the pytree structure."""

    value: Any
    state: Hashable = None
    """The contents of `value` when it was boxed, if a traced program depends on them."""

    def _key(self) -> Any:
        if self.state is not None:
            return self.state
        try:
            hash(self.value)
        except TypeError:
            return id(self.value)
        return type(self.value), self.value

    def __hash__(self) -> int:
        return hash(self._key())

    def __eq__(self, other: object) -> bool:
        return isinstance(other, StaticLeaf) and self._key() == other._key()

    def __repr__(self) -> str:
        return repr(self.value)


def frozen_static(value: Any) -> StaticLeaf:
    """Box a value so that it equals a later box only if it has not been mutated."""
    return StaticLeaf(value, state_of(value))


def box(tree: Any, static: Callable[[Any], StaticLeaf] = StaticLeaf) -> Any:
    """Wrap each leaf that is not a JAX type in a `StaticLeaf`."""
    return jax.tree.map(lambda x: static(x) if aval_of(x) is None else x, tree)


def unbox(tree: Any) -> Any:
    """Undo `box`."""
    return jax.tree.map(
        lambda x: x.value if isinstance(x, StaticLeaf) else x,
        tree,
        is_leaf=lambda x: isinstance(x, StaticLeaf),
    )


def layout_of(function: Callable[..., Any], call: ArgsAndKwargs, results: Any) -> ArgumentLayout:
    """Name the leaves of a boxed call and of its results, by pytree path."""
    paths: list[str] = []
    containers: dict[str, str] = {}
    static: dict[str, str] = {}

    def visit(path: str, value: Any) -> None:
        if isinstance(value, StaticLeaf):
            static[path] = describe_static(value.value)
        elif (node := children_of(value)) is None:
            paths.append(path)
        else:
            containers[path] = "None" if value is None else type(value).__name__
            for step, child in node[0]:
                visit(path + step, child)

    for name, value, _ in named_arguments(Invocation(function, *call)):
        visit(name, value)
    steps = (jax.tree_util.keystr(path) for path, _ in jax.tree.leaves_with_path(results))
    result_paths = tuple(f"result{step}" for step in steps)
    return ArgumentLayout(jax.tree.structure(call), tuple(paths), containers, static, result_paths)
