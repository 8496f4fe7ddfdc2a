"""Decides whether one call's rule is wrong."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import jax
import numpy as np

from ...execute.runs import Run
from ...hooks.rules import Rule
from ...model import Finding, Location, Trace
from ..places import node_at
from .formulas import Formula
from .intent import has_host_branches, has_host_operands, has_host_work, is_surrogate
from .pieces import Point, restated
from .points import real_points, trial_points
from .slopes import Comparison, Slope
from .wording import describe, likely_cause


@dataclass
class Case:
    rule: Rule
    name: str
    operands: Sequence[str]
    location: Location
    trace: Trace | None
    x64: bool = False
    formula: Formula | None = None


def judge(case: Case, runs: Sequence[Run]) -> Finding | None:
    rule, comparison = case.rule, Comparison(case.rule)
    if cause := comparison.function.obstacle or comparison.derivative.obstacle:
        return _skipped(case, cause)
    if case.formula and has_host_operands(rule):
        comparison = Comparison(rule := restated(rule, case.formula, case.operands))
    if not (comparison.outputs and comparison.varied):
        return None
    if has_host_work(rule, comparison.function) or has_host_branches(rule):
        return None
    weights = _weights(rule, comparison)
    if weights is None:
        return None
    needed = {*comparison.function.inputs, *comparison.derivative.inputs}
    needed |= {rule.operands[index] for index in comparison.varied}
    sources = {x: y for x, y in rule.sources.items() if x in needed and x not in rule.seeds}
    points = list(real_points(sources, runs))
    whole = [point for point in points if len(point) == len(sources)]
    tried = [
        (point, list(comparison.slopes(point, weights)))
        for point in whole or trial_points([*sources], points[0])
    ]
    wrong = [(point, slopes) for point, slopes in tried if any(x.is_wrong for x in slopes)]
    # A made-up point may lie outside the domain that the rule was written for.
    if not wrong or (not whole and len(wrong) < sum(bool(slopes) for _, slopes in tried)):
        return None
    point, slopes = wrong[0]
    if is_surrogate(rule, comparison, point, slopes):
        return None
    operand = next(x.operand for x in slopes if x.is_wrong)
    slopes = [x for x in slopes if x.operand == operand]
    message = describe(case.name, case.operands[operand], rule.is_reverse, slopes, bool(whole))
    cause = likely_cause(slopes, rule.is_reverse, _is_linear(comparison, point, weights, slopes))
    remedy = (
        "Correct the rule, and test it with `jax.test_util.check_grads`. Each term must be the "
        f"derivative times the incoming {'cotangent' if rule.is_reverse else 'tangent'}."
    )
    title = f"The derivative rule of `{case.name}` is wrong"
    finding = Finding(
        "wrong-gradient", "error", case.location, title, f"{message} {cause}".strip(), remedy
    )
    finding.phase, finding.trace = "backward", case.trace
    finding.node = node_at(case.trace, case.location)
    return finding


def _weights(rule: Rule, comparison: Comparison) -> dict[int, Any] | None:
    """What NumPy computed from a real seed is right for that seed alone."""
    seeds = {var: rule.sources[var] for var in rule.seeds if var}
    real = [x.array for x in seeds.values() if x.array is not None and not x.lane_axes]
    is_on_host = any(not isinstance(x, jax.Array) for x in real)
    if len(real) < len(seeds) or not (is_on_host or has_host_work(rule, comparison.derivative)):
        return comparison.random_weights()
    if not rule.is_reverse:
        return None
    return {i: np.asarray(seeds[rule.seeds[i]].array, np.float64) for i in comparison.outputs}


def _is_linear(
    comparison: Comparison, point: Point, weights: dict[int, Any], slopes: Sequence[Slope]
) -> bool:
    doubled = comparison.slopes(point, {index: 2 * x for index, x in weights.items()})
    ruled = {(x.operand, x.element): x.ruled for x in doubled}
    return all(np.isclose(ruled.get(x[:2], 2 * x.ruled), 2 * x.ruled, 1e-2) for x in slopes)


def _skipped(case: Case, cause: str) -> Finding:
    message = f"The rule of `{case.name}` was not compared with its function: it needs {cause}."
    remedy = "Test it with `jax.test_util.check_grads`."
    title = "A derivative rule was not checked"
    return Finding(
        "wrong-gradient", "note", case.location, title, message, remedy, trace=case.trace
    )
