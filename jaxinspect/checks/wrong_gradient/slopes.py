"""Compares a rule's slopes with finite differences of its function.

Differences need nothing of the function but its values, so a solver's loop is judged by what it
converges to. Three step sizes must agree first, which leaves out kinks, jumps and rounding noise.
"""

from collections.abc import Callable, Iterator
from functools import partial
from typing import Any, NamedTuple, cast

import jax.numpy as jnp
import numpy as np

from ...hooks.rules import Rule
from ...jaxpr.jaxprs import Var
from .programs import OperandValues, Subprogram

_TOLERANCE = 0.03
_FLOAT32_EPSILON = float(np.finfo(np.float32).eps)
_ELEMENTS = 10
_STEPS = (1.0, 0.4, 0.15)
_ROUGH_STEP = 0.01
_MOST_BISECTED = 2**18


class Slope(NamedTuple):
    """The derivative of the weighted sum of the results along one element of one operand."""

    operand: int
    element: tuple[int, ...]
    at: float
    by_rule: float
    true: float
    noise: float
    weight: float
    """The weight of the result's element with the same index, where the shapes are equal."""

    @property
    def is_wrong(self) -> bool:
        """False where the function is flat: any other slope there is a deliberate surrogate."""
        allowed = _TOLERANCE * max(abs(self.by_rule), abs(self.true)) + self.noise
        return abs(self.true) > 10 * self.noise and abs(self.by_rule - self.true) > allowed


def is_real(var: Var | None) -> bool:
    return var is not None and bool(jnp.issubdtype(var.aval.dtype, jnp.floating))


class SlopeComparison:
    def __init__(self, rule: Rule) -> None:
        assert rule.derivatives is not None
        self.rule = rule
        has_seed = rule.seeds if rule.is_reverse else [True] * len(rule.results)
        self.outputs = [i for i, x in enumerate(rule.results) if is_real(x) and has_seed[i]]
        self.varied = [i for i in rule.varied if is_real(rule.operands[i])]
        chosen = self.varied if rule.is_reverse else self.outputs
        self._derivatives = {i: x for i in chosen if (x := rule.derivatives[i]) and is_real(x)}
        results = [rule.results[i] for i in self.outputs]
        is_wide = Subprogram(rule, results).epsilon > _FLOAT32_EPSILON
        self.function = Subprogram(rule, results, is_wide)
        self.derivative = Subprogram(rule, [*self._derivatives.values()], is_wide)

    def random_weights(self) -> dict[int, Any]:
        """Return weights other than 0 and 1, to expose a rule that drops or misreads its seed."""
        random = np.random.default_rng(0)
        shapes = {i: self.rule.results[i].aval.shape for i in self.outputs}
        return {i: random.uniform(0.3, 0.8, shape) for i, shape in shapes.items()}

    def slopes(self, point: OperandValues, weights: dict[int, Any]) -> Iterator[Slope]:
        rule, centre = self.rule, self.function(point)
        seeds = {i: var for i, var in enumerate(rule.seeds) if var}
        zero_seeds = {var: np.zeros(var.aval.shape) for var in seeds.values()}
        pulled = {}
        if rule.is_reverse:
            pulled = self._derive({**point, **zero_seeds} | {seeds[i]: weights[i] for i in weights})

        def along(operand: int, direction: Any) -> Any:
            """The rule's slope."""
            if rule.is_reverse:
                return np.sum(pulled.get(operand, 0.0) * direction)
            seed = {cast(Var, rule.seeds[operand]): 0.6 * direction}
            pushed = self._derive({**point, **zero_seeds, **seed})
            return sum(np.sum(weights[i] * x) for i, x in pushed.items()) / 0.6

        for operand in self.varied:
            array = np.asarray(point[rule.operands[operand]], np.float64)
            elements = _sample_elements(array, pulled.get(operand))
            if _ELEMENTS < array.size <= _MOST_BISECTED:
                elements.append(self._suspect(point, operand, weights, partial(along, operand)))
            for element in dict.fromkeys(elements):
                index = tuple(map(int, np.unravel_index(element, array.shape)))
                by_rule = along(operand, _direction(array, index))
                found = self._difference(point, operand, index, centre, weights)
                if found and np.isfinite(by_rule):
                    own = [x[index] for x in weights.values() if np.shape(x) == array.shape]
                    at, weight = float(array[index]), float(own[0]) if own else 0.0
                    yield Slope(operand, index, at, float(by_rule), *found, weight)

    def _suspect(
        self,
        point: OperandValues,
        operand: int,
        weights: dict[int, Any],
        by_rule: Callable[[Any], Any],
    ) -> int:
        """Bisect for the element that is furthest off: a term may touch few, as a label's does.

        These differences are rough, so they only choose what is then looked at with care.
        """
        var = self.rule.operands[operand]
        array = np.asarray(point[var], np.float64)
        steps = np.random.default_rng(0).normal(0, _ROUGH_STEP, array.size)

        def error(start: int, stop: int) -> float:
            step = np.zeros(array.shape)
            step.flat[start:stop] = steps[start:stop]
            up, down = (self.function({**point, var: array + x}) for x in (step, -step))
            terms = zip(weights.values(), up, down, strict=True)
            change = sum(np.nansum(w * (a - b), where=a != b) for w, a, b in terms)
            return float(by_rule(step) - change / 2)

        start, stop = 0, array.size
        whole = error(start, stop)
        while stop - start > 1:
            first = error(start, middle := (start + stop) // 2)
            if abs(first) > abs(whole - first):
                stop, whole = middle, first
            else:
                start, whole = middle, whole - first
        return start

    def _derive(self, point: OperandValues) -> dict[int, Any]:
        return dict(zip(self._derivatives, self.derivative(point), strict=True))

    def _difference(
        self,
        point: OperandValues,
        operand: int,
        index: Any,
        centre: list[Any],
        weights: dict[int, Any],
    ) -> tuple[float, float] | None:
        """Return the finite difference and its error, or None where the function is not smooth."""
        var = self.rule.operands[operand]
        array = np.asarray(point[var], np.float64)
        eps = max(float(jnp.finfo(x.aval.dtype).eps) for x in (var, *self.function.results))
        eps = _FLOAT32_EPSILON if self.function.is_wide else eps
        size, direction = float(abs(array[index])), _direction(array, index)
        # A step as small as the element suits a pole nearby. A larger one rises above the noise.
        for scale in dict.fromkeys([max(size, 1.0), size or 1.0]):
            sides, noise = [], 0.0
            for share in _STEPS:
                step = share * scale * 4 * eps ** (1 / 3)
                for signed in (step, -step):
                    moved = self.function({**point, var: array + signed * direction})
                    terms = [*zip(weights.values(), moved, centre, strict=True)]
                    sides.append(
                        sum(np.sum(w * (a - b), where=a != b) for w, a, b in terms) / signed
                    )
                    rounding = sum(np.sum(abs(w * b), where=a != b) for w, a, b in terms)
                    noise = max(noise, eps * rounding / step)
            central = np.reshape(sides, (-1, 2)).mean(1)
            slope, spread = central[1], np.ptp(central)
            is_kink = abs(sides[-1] - sides[-2]) > 0.1 * abs(slope) + 2 * noise
            if np.isfinite(sides).all() and spread <= 0.01 * abs(slope) + noise and not is_kink:
                return float(slope), float(noise + spread)
        return None


def _sample_elements(array: Any, gradient: Any) -> list[int]:
    """Pick the steepest, and some across the range: a rule may be wrong for one sign only."""
    ranks = np.unique(np.linspace(0, array.size - 1, min(_ELEMENTS, array.size)).astype(int))
    steepest = [np.abs(gradient).argmax()] if np.size(gradient) == array.size > 1 else []
    return [*np.argsort(array, axis=None)[ranks], *steepest]


def _direction(array: Any, index: tuple[int, ...]) -> Any:
    """Return a unit perturbation, made symmetric for a symmetric matrix as its rule may assume."""
    direction = np.zeros(array.shape)
    direction[index] = 1
    is_square = array.ndim > 1 and array.shape[-1] == array.shape[-2]
    if is_square and np.allclose(array, array.swapaxes(-1, -2)):
        direction[(*index[:-2], index[-1], index[-2])] = 1
    return direction
