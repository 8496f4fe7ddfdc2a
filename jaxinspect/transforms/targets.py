"""The arguments that a derivative is taken with respect to, checked against the function."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import jax
import numpy as np

from ..jaxpr.dataflow import mark_dependents
from ..model import Graph, Node, Value
from ..pysource.sites import at_user
from .staging import Staged

Wrt = int | Sequence[int]


@dataclass(frozen=True)
class Target:
    graph: Graph
    indices: list[int]
    """Of the graph's inputs."""
    tree: Any
    """The structure of a gradient. A function among the leaves has None there."""

    def dependent(self, op: str) -> Node | None:
        """The first such equation that a derivative has to pass through."""
        reached = _reached_from(self.graph, self.indices)
        found = (node for node in self.graph.nodes if node.op == op)
        return next((node for node in found if _has_derivative(node.outputs, reached)), None)


def target_of(staged: Staged, graph: Graph, wrt: Wrt, seed_name: str) -> Target:
    arguments = staged.signature.positional_leaves()
    is_several = isinstance(wrt, tuple | list)
    given: list[Any] = list(wrt) if isinstance(wrt, tuple | list) else [wrt]
    numbers = [_checked_number(number, len(arguments), staged.name) for number in given]
    if not numbers or len(set(numbers)) < len(numbers):
        raise ValueError(f"{at_user()}wrt={wrt!r} must name at least one argument, and each once.")
    if seed_name in staged.signature.keywords:
        raise ValueError(
            f"{at_user()}{staged.name} has a keyword argument `{seed_name}`, the name under which "
            "its derivative takes a seed. Pass that argument by position, or rename it."
        )
    for number in numbers:
        _check_argument(graph, number, *arguments[number])
        if staged.seed is None:  # A higher derivative may well be zero.
            _check_dependence(graph, number, *arguments[number])

    examples, _ = staged.signature.rebuild([0] * len(staged.signature.arguments))
    trees = [jax.tree.map(lambda x: None if callable(x) else x, examples[n]) for n in numbers]
    indices = [index for number in numbers for index in arguments[number][1]]
    return Target(graph, indices, jax.tree.structure(tuple(trees) if is_several else trees[0]))


def _checked_number(number: Any, count: int, name: str) -> int:
    if isinstance(number, bool) or not isinstance(number, int | np.integer):
        raise TypeError(
            f"{at_user()}wrt has {number!r}. Pass an argument's position, or a tuple of them."
        )
    if not -count <= number < count:
        remedy = f"Choose from 0 to {count - 1}." if count else "Pass its arguments by position."
        raise ValueError(
            f"{at_user()}wrt={number} is out of range: {name} was given {count} positional "
            f"argument{'s' * (count != 1)}. {remedy}"
        )
    return int(number) % count


def _check_argument(graph: Graph, number: int, name: str, indices: list[int]) -> None:
    if not indices:
        raise TypeError(
            f"{at_user()}wrt={number} selects `{name}`, which is static or holds no array. "
            "Choose another argument."
        )
    for value in (graph.inputs[index] for index in indices):
        if not value.type.is_inexact:
            raise TypeError(
                f"{at_user()}wrt={number} selects `{value.name}`, which is {value.type}. Only "
                "floating-point arrays have derivatives: convert it with astype(float), or choose "
                "another argument."
            )


def _check_dependence(graph: Graph, number: int, name: str, indices: list[int]) -> None:
    if not _has_derivative(graph.outputs, _reached_from(graph, indices)):
        raise ValueError(
            f"{at_user()}wrt={number} selects `{name}`, but no floating-point output of "
            f"{graph.name} depends on it. Choose another argument, or check that it is used."
        )


def _reached_from(graph: Graph, indices: list[int]) -> set[Value]:
    reached = {graph.inputs[index] for index in indices}
    mark_dependents(graph.body, reached)
    return reached


def _has_derivative(values: Sequence[Value], reached: set[Value]) -> bool:
    return any(value in reached and value.type.is_inexact for value in values)
