"""The adjoint and the tangent of a staged function, as staged functions."""

from collections.abc import Callable, Sequence
from contextlib import ExitStack, suppress
from dataclasses import dataclass, replace
from typing import Any

import jax
import numpy as np

from .._jax import Feature, UnsupportedJaxError
from ..hooks import patches, tags
from ..hooks.repeats import rules_reused
from ..jaxpr import jaxprs
from ..jaxpr.bodies import walk
from ..jaxpr.dataflow import mark_dependents
from ..model import Graph, Node, Value
from ..pysource.sites import at_user
from ..runtime.arrays import is_ref_type
from .custom_rules import WithoutRules
from .seeds import Seed
from .staging import Staged

Wrt = int | Sequence[int]


@dataclass(frozen=True)
class Target:
    """The inputs that a derivative is taken with respect to."""

    graph: Graph
    indices: list[int]
    """Their positions among the graph's inputs."""
    tree: Any
    """The structure of a gradient. A static leaf, such as a function, has None there."""

    def dependent(self, op: str) -> Node | None:
        """The first node of this primitive that the derivative has to pass through."""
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

    examples = staged.signature.trees_of_arrays()
    trees = [examples[n] for n in numbers]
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


def full_adjoint_of(staged: Staged, graph: Graph) -> Staged:
    """The adjoint in every floating-point array among the arguments, as a flat list."""
    inputs = enumerate(graph.inputs[: len(staged.signature.arguments)])
    indices = [index for index, value in inputs if value.type.is_inexact]
    return adjoint_of(staged, Target(graph, indices, jax.tree.structure(indices)), False)


def adjoint_of(staged: Staged, target: Target, with_result: bool) -> Staged:
    saved: set[Any] = set()

    def reverse(function: Callable[..., Any], primals: list[Any], seeds: list[Any]) -> Any:
        results, pull_back = jax.vjp(function, *primals)
        saved.update(jaxprs.variables_of(jax.tree.leaves(pull_back)))
        cotangents = [_cotangent(result, seed) for result, seed in zip(results, seeds, strict=True)]
        with tags.backward_pass():
            gradient = target.tree.unflatten(pull_back(cotangents))
        return (staged.out_tree.unflatten(results), gradient) if with_result else gradient

    seed = Seed("cotangent", staged.out_tree, tuple(staged.jaxpr.out_avals))
    try:
        adjoint = _derive(staged, target, seed, reverse, f"adjoint of {staged.name}")
        return replace(adjoint, saved=frozenset(saved))
    except ValueError as error:
        loop = target.dependent("while") if "while_loop" in str(error) else None
        if loop is None:
            raise
        raise ValueError(
            f"{at_user()}{staged.name} has no adjoint: a reverse pass cannot go through the "
            f"while_loop at {loop.location}, whose number of steps is unknown. Use lax.scan, a "
            "fori_loop with fixed bounds, or a custom_vjp; or take tangent() instead."
        ) from None


def tangent_of(staged: Staged, target: Target) -> Staged:
    def forward(function: Callable[..., Any], primals: list[Any], seeds: list[Any]) -> Any:
        return staged.out_tree.unflatten(jax.jvp(function, primals, seeds)[1])

    seed = _tangent_seed(staged, target)
    tangent = _derive(staged, target, seed, forward, f"tangent of {staged.name}")
    # JAX would trace this, and fail only when it runs.
    if any(path[-1].primitive.name == "custom_lin" for path in walk(tangent.jaxpr)):
        rule = target.dependent("custom_vjp_call")
        place = f"the custom_vjp at {rule.location}" if rule else "a custom_vjp in it"
        raise TypeError(
            f"{at_user()}{staged.name} has no tangent: {place} "
            "defines only a reverse pass. Give it a custom_jvp, or take adjoint() instead."
        )
    return tangent


def linearization_of(staged: Staged, target: Target) -> Staged:
    """The forward pass, then the linear map that the adjoint transposes."""

    def linear(function: Callable[..., Any], primals: list[Any], seeds: list[Any]) -> Any:
        results, apply = jax.linearize(function, *primals)
        return staged.out_tree.unflatten(results), staged.out_tree.unflatten(apply(*seeds))

    return _derive(
        staged, target, _tangent_seed(staged, target), linear, f"linearized {staged.name}"
    )


def _tangent_seed(staged: Staged, target: Target) -> Seed:
    return Seed("tangent", target.tree, tuple(staged.jaxpr.in_avals[i] for i in target.indices))


def _cotangent(result: Any, seed: Any) -> Any:
    is_inexact = jax.dtypes.issubdtype(result.dtype, np.inexact)
    return seed if is_inexact else np.zeros(result.shape, jax.dtypes.float0)


def _derive(
    staged: Staged, target: Target, seed: Seed, rule: Callable[..., Any], name: str
) -> Staged:
    staged = staged.with_rules if isinstance(staged, WithoutRules) else staged
    jaxpr = tags.tagged(staged.jaxpr)
    count = len(staged.signature.arguments)

    def derivative(*flat: Any) -> Any:
        def function(*chosen: Any) -> list[Any]:
            arrays = list(flat[:count]) + (staged.seed.ones() if staged.seed else [])
            for index, array in zip(target.indices, chosen, strict=True):
                arrays[index] = array
            return jaxprs.evaluate(jaxpr, arrays)

        return rule(function, [flat[index] for index in target.indices], list(flat[count:]))

    avals = *staged.jaxpr.in_avals[:count], *seed.avals
    types = [x if is_ref_type(x) else jaxprs.struct_of(x) for x in avals]
    with ExitStack() as undo, rules_reused():
        with suppress(UnsupportedJaxError):  # It only saves time.
            patches.install(Feature.REPEATED_RULES, undo)
        derived, shapes = jax.make_jaxpr(derivative, return_shape=True)(*types)
    return replace(
        staged,
        name=name,
        jaxpr=derived,
        returned=None,
        in_full=None,
        seed=seed,
        saved=None,
        options=staged.options.for_derivative(),
        wrt=tuple(target.indices),
        out_tree=jax.tree.structure(shapes),
    )
