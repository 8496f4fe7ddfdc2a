"""The adjoint and the tangent of a staged function, as staged functions."""

from collections.abc import Callable
from dataclasses import replace
from typing import Any

import jax
import numpy as np

from ..hooks import tags
from ..jaxpr import jaxprs
from ..jaxpr.bodies import walk
from ..model import Graph
from ..pysource.sites import at_user
from .custom_rules import WithoutRules
from .seeds import Seed
from .staging import Staged
from .targets import Target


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
    """The stage between: the forward pass, then the linear map that the adjoint transposes."""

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

    types = map(jaxprs.struct_of, (*staged.jaxpr.in_avals[:count], *seed.avals))
    derived, shapes = jax.make_jaxpr(derivative, return_shape=True)(*types)
    return replace(
        staged,
        name=name,
        jaxpr=derived,
        seed=seed,
        saved=None,
        wrt=tuple(target.indices),
        out_tree=jax.tree.structure(shapes),
    )
