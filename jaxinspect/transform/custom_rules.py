"""Whether a custom derivative rule says anything that its function's body does not."""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from ..compat import jaxprs, rewriting
from ..compat.jaxprs import Equation

_MAX_ELEMENTS = 1 << 22


@dataclass(frozen=True)
class Verdict:
    agrees: bool | None
    """None if the two could not be compared."""
    detail: str = ""
    """Where they differ, or why they were not compared."""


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


class RuleChecker:
    """Compares gradients at a few telling points, once for all equal calls."""

    def __init__(self) -> None:
        self._known: dict[str, Verdict] = {}

    def check(self, eqn: Equation) -> Verdict:
        results = [var.aval for var in eqn.outvars if is_inexact(var.aval)]
        if not results or not differentiable_operands(eqn):
            return Verdict(True)
        try:
            return self._compare(eqn, [atom.aval for atom in eqn.invars], results)
        except Exception as error:  # A rule is the user's code, and a body may have no derivative.
            return Verdict(None, f"differentiating raised {type(error).__name__}")

    def _compare(self, eqn: Equation, operands: list[Any], results: list[Any]) -> Verdict:
        ((_, body),) = jaxprs.bodies_of(eqn)
        by_rule = pullback(rewriting.as_function(eqn), eqn)
        by_body = pullback(lambda *arrays: jaxprs.evaluate(body, arrays), eqn)
        both = jax.jit(lambda *point: (by_rule(*point), by_body(*point)))
        traced = both.trace(list(map(example_of, operands)), list(map(example_of, results))).jaxpr
        ops = {path[-1].primitive.name for path in jaxprs.walk(traced)}
        if traced.effects or "while" in ops or any("callback" in op for op in ops):
            return Verdict(None, "it has a callback or an open-ended loop")
        if sum(aval.size for aval in operands + results) > _MAX_ELEMENTS:
            return Verdict(None, "its arrays are too large to try")
        key = f"{traced}{[id(x) for x in traced.consts]}"
        if key not in self._known:
            self._known[key] = _first_difference(both, operands, results)
        return self._known[key]


def _first_difference(both: Callable[..., Any], operands: list[Any], results: list[Any]) -> Verdict:
    for where, point, cotangents, scale in _probes(operands, results):
        with jax.debug_nans(False), jax.debug_infs(False):
            ruled, plain = both(point, cotangents)
        if not all(_is_close(a, b, scale) for a, b in zip(ruled, plain, strict=True)):
            return Verdict(False, where)
    return Verdict(True)


def _probes(operands: list[Any], results: list[Any]) -> Iterator[tuple[str, Any, Any, float]]:
    """Rules exist for kinks, overflow and clipping, so those are what is tried."""
    random = np.random.default_rng(0)

    def fill(aval: Any, low: float, high: float) -> Any:
        if jnp.issubdtype(aval.dtype, jax.dtypes.prng_key):
            return jnp.zeros(aval.shape, aval.dtype)
        values = random.uniform(low, high, aval.shape) if is_inexact(aval) else np.ones(aval.shape)
        return values.astype(aval.dtype)

    for where, low, high, scale in [
        ("at ordinary inputs", 0.1, 0.9, 1.0),
        ("at inputs between -3 and 3", -3, 3, 1.0),
        ("at 0", 0, 0, 1.0),
        ("at 1", 1, 1, 1.0),
        ("at large inputs", -200, 200, 1.0),
        ("at large inputs", 100, 200, 1.0),
        ("for large cotangents", 0.1, 0.9, 1e4),
    ]:
        point = [fill(aval, low, high) for aval in operands]
        yield where, point, [fill(aval, -scale, scale) for aval in results], scale


def _is_close(ruled: Any, plain: Any, scale: float) -> bool:
    tolerance = float(jnp.finfo(ruled.dtype).eps) ** 0.5
    a, b = np.asarray(ruled).astype(complex), np.asarray(plain).astype(complex)
    # Where the rule itself gives no number, the point is outside the function's domain.
    a, b = a[np.isfinite(a)], b[np.isfinite(a)]
    size = max(float(np.abs(a).max(initial=0)), 0.1 * scale)
    return bool(np.all(np.abs(a - b) <= tolerance * size))
