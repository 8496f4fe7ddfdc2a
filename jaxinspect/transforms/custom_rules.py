"""Calls that have a custom derivative rule, and programs that are shown without theirs."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from typing import Any

import jax
import jax.numpy as jnp

from ..jaxpr.jaxprs import Equation
from .staging import Staged


@dataclass(frozen=True)
class WithoutRules(Staged):
    """A function whose custom calls were opened, so its own jaxpr must not be differentiated."""

    with_rules: Staged = field(kw_only=True)
    """The same function with those calls in place."""

    def run(self, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        return self.with_rules.run(args, kwargs)


def differentiable_operands(eqn: Equation) -> list[int]:
    """The positions of the operands that a custom rule gives derivatives for."""
    positions = range(eqn.params.get("num_consts", 0), len(eqn.invars))
    return [index for index in positions if is_inexact(eqn.invars[index].aval)]


def is_inexact(aval: Any) -> bool:
    return hasattr(aval, "dtype") and bool(jnp.issubdtype(aval.dtype, jnp.inexact))


def example_of(aval: Any) -> Any:
    return jax.ShapeDtypeStruct(aval.shape, aval.dtype, weak_type=aval.weak_type)


def varying(
    function: Callable[..., Any], operands: Sequence[Any], positions: Sequence[int]
) -> Callable[..., Any]:
    """`function` of only the operands at `positions`, with the others fixed."""

    def partial(*values: Any) -> Any:
        given = dict(zip(positions, values, strict=True))
        return function(*[given.get(index, x) for index, x in enumerate(operands)])

    return partial


def pullback(function: Callable[..., Any], eqn: Equation) -> Callable[..., Any]:
    """From `eqn`'s operands and a cotangent for each inexact result, to the operands' gradients."""
    positions = differentiable_operands(eqn)

    def inexact(*operands: Any) -> list[Any]:
        results = zip(function(*operands), eqn.outvars, strict=True)
        return [x for x, var in results if is_inexact(var.aval)]

    def pull(operands: Sequence[Any], cotangents: Sequence[Any]) -> Any:
        chosen = [operands[index] for index in positions]
        return jax.vjp(varying(inexact, operands, positions), *chosen)[1](list(cotangents))

    return pull
