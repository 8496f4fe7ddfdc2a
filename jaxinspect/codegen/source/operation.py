"""One equation as the spelling rules see it, and the table of those rules."""

from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from ...jaxpr.jaxprs import Equation
from .ir import Constant, Operand, Slots
from .literals import NoText, parameter_text
from .namespace import Namespace


class EqnContext:
    """An equation, with the code of its operands."""

    def __init__(
        self, eqn: Equation, operands: list[Operand], namespace: Namespace, max_python_steps: int
    ) -> None:
        self.eqn, self.operands, self.namespace = eqn, operands, namespace
        self.max_python_steps = max_python_steps
        """A longer scan is written as a `lax.scan`."""
        self.slots = Slots()
        self.args = [self.slots(operand) for operand in operands]
        """The code of each operand, as an array."""

    @property
    def bare(self) -> list[str]:
        """The code of the operands, with literals as weakly typed Python numbers."""
        return [
            x.bare if isinstance(x, Constant) else text
            for x, text in zip(self.operands, self.args, strict=True)
        ]

    def loose(self, first: int = 0) -> list[str]:
        """As `bare` for the operands from `first` on, unless that would leave no array."""
        if all(isinstance(x, Constant) for x in self.operands[first:]):
            return [self.args[first], *self.bare[first + 1 :]]
        return self.bare[first:]

    def shape(self, index: int = 0) -> tuple[int, ...]:
        return tuple(self.eqn.invars[index].aval.shape)

    def dtype(self, index: int = 0) -> Any:
        return self.eqn.invars[index].aval.dtype

    @property
    def result(self) -> Any:
        return self.eqn.outvars[0].aval

    def is_kind(self, *kinds: Any) -> bool:
        return any(jnp.issubdtype(self.dtype(), kind) for kind in kinds)

    def text(self, value: Any) -> str:
        return parameter_text(value, self.namespace)

    def keywords(self, **values: Any) -> str:
        """`, name=value` for each that is set."""
        return "".join(f", {k}={self.text(x)}" for k, x in values.items() if not is_unset(x))


Rule = Callable[..., str]
RULES: dict[str, Rule] = {}
"""A rule takes the parameters that it can spell by name. Any other that is set rules it out."""


def spells(*primitives: str) -> Callable[[Rule], Rule]:
    def register(rule: Rule) -> Rule:
        RULES.update(dict.fromkeys(primitives, rule))
        return rule

    return register


def require(condition: Any) -> None:
    if not condition:
        raise NoText


def is_unset(value: Any) -> bool:
    if isinstance(value, jax.sharding.NamedSharding):
        return value.spec == jax.sharding.PartitionSpec(*[None] * len(value.spec))
    return value is None or value is False or value is np.False_
