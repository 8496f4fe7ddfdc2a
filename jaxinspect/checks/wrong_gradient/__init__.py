"""A custom derivative rule that disagrees with its function."""

import math
from collections import Counter
from collections.abc import Hashable, Iterator, Sequence
from contextlib import suppress
from dataclasses import dataclass, field
from typing import Any

import jax
import numpy as np

from ..._jax import Feature
from ...execute import allowance
from ...hooks import patches, tape, transcripts
from ...hooks.active_traces import ActiveTrace, trace_opened
from ...hooks.differentiation import Gradient, differentiating
from ...hooks.events import handles
from ...hooks.origins import Origin
from ...hooks.replaying import replaying
from ...hooks.rules import Rule, RuleCall, rule_called
from ...jaxpr import jaxprs
from ...jaxpr.mesh_axes import needs_other_shards
from ...model import Finding, Location, Trace
from ...model.progress import Progress
from ...pysource.frames import Owner, owner_of
from ...pysource.functions import layers_of
from ...render.units import shorten
from ...runtime.settings import RunContext
from ..check import Check, Evidence, Outcome, Unchecked
from ..locations import EqnFrames, node_at
from .cached import CachedRules
from .intent import (
    has_host_branches,
    has_host_operands,
    has_host_work,
    is_built_as_surrogate,
    is_surrogate,
    reads_more,
)
from .points import RealPoints, trial_points
from .programs import Formula, OperandValues, restated
from .slopes import Slope, SlopeComparison

_CALLS_KEPT = 2
"""How many calls with one function, line and signature are checked."""
_MOST_REPEATS = 64
"""Past so many calls, only the first from each line is checked."""
_MOST_KEPT = 256
_MOST_ELEMENTS = 2**22
_WRAPPER_FRAMES = 5


_Use = tuple[str, Location]
"""A function's source, and the line that calls it."""


@dataclass
class RecordedRule:
    """One call of a function with a custom derivative rule."""

    rule: Rule
    use: _Use
    name: str
    operands: Sequence[str]
    location: Location
    trace: Trace | None
    context: RunContext = field(default_factory=RunContext)
    formula: Formula | None = None


class WrongGradients(Check):
    kind = "wrong-gradient"

    def __init__(self, evidence: Evidence) -> None:
        super().__init__(evidence)
        self._seen: Counter[tuple[Hashable, ...]] = Counter()
        self._cases: list[RecordedRule] = []
        self._uses: dict[_Use, bool] = {}
        """Whether a call of each was kept."""
        self._cached = CachedRules(self.traces, self.sites)

    @handles(differentiating)
    def on_differentiating(self, gradient: Gradient) -> None:
        gradient.observers.append(self._cached)

    @handles(trace_opened)
    def on_trace_opened(self, active: ActiveTrace, _: Origin) -> None:
        if active.kind == "shard_map":
            transcripts.note_shard_map(active)

    @handles(rule_called)
    def on_rule_called(self, call: RuleCall) -> None:
        owners = {owner_of(x.func_filename or __file__) for x in (call.function, call.rule)}
        name = call.function.func_name
        is_jax_own = owners == {Owner.JAX} and not call.is_custom_gradient
        if is_jax_own:
            return
        stack = EqnFrames.of([tape.current_source().traceback], self.sites)
        if not (Owner.USER in owners or (stack.user and _is_wrapper(stack, owners))):
            return
        # A function that is given straight to `jit` or `shard_map` has no line within it.
        if not (location := stack.location or self.sites.here()):
            return
        shapes = tuple(getattr(x, "shape", ()) for x in call.operands)
        use = call.function.func_src_info, location
        is_repeat = self._uses.setdefault(use, False)
        # A transcript's jaxprs can refer to tracers, which the leak checker would report.
        is_full = len(self._cases) >= (_MOST_REPEATS if is_repeat else _MOST_KEPT)
        if is_full or jaxprs.is_checking_leaks() or sum(map(math.prod, shapes)) > _MOST_ELEMENTS:
            return
        self._seen[key := (use, shapes, *call.varied)] += 1
        if self._seen[key] > _CALLS_KEPT:
            return
        names = call.function.arg_names or ()
        if owner_of(call.function.func_filename or __file__) is not Owner.USER:
            name, names = next((x.callee for x in stack.user), None) or name, ()
        if len(names) != len(shapes) or not all(names):
            names = [f"args[{index}]" for index in range(len(shapes))]
        if not patches.install_on_demand(Feature.RULE_TRANSCRIPTS):
            return
        case = RecordedRule(call.keep(), use, name, names, location, self.traces.current())
        case.context = RunContext.current()
        if not all(isinstance(call.operands[x], jax.Array) for x in call.varied):
            case.formula = Formula.of(layers_of(call.body)[-1])
        self._cases.append(case)
        self._uses[use] = True

    def diagnose(self, progress: Progress) -> Iterator[Outcome]:
        cases = [x for x in self._cases if x.rule.derivatives and x.rule.transcript.is_whole]
        real = RealPoints(self.runs, progress)
        blamed, notes, seen = set(), [], {location for _, location in self._uses}
        warm = len(self._cached.locations - seen)
        # A rule that never ran gave no gradient.
        missed = {use for use, is_kept in self._uses.items() if not is_kept}
        missed |= {x.use for x in self._cases if x.rule.derivatives}
        for number, case in enumerate(cases):
            if (case.name, case.location) not in blamed:
                if allowance.is_spent():
                    break
                progress(f"Checking the rule of {case.name}", number / len(cases))
                with replaying(case.context):
                    finding, was_compared = _judge(case, real)
                missed -= {case.use} if was_compared else set()
                if finding and finding.severity == "note":
                    notes.append(finding)
                elif finding:
                    blamed.add((case.name, case.location))
                    yield finding
        yield from {(x.cause, x.subject): x for x in reversed(notes)}.values()
        yield Unchecked("the derivative rules of", warm + len(missed))


def _judge(case: RecordedRule, real: RealPoints) -> tuple[Finding | None, bool]:
    """Compare a rule with finite differences. The flag says whether that could be done."""
    rule, comparison = case.rule, SlopeComparison(case.rule)
    if cause := comparison.function.obstacle or comparison.derivative.obstacle:
        return _skipped(case, cause), False
    if any(needs_other_shards(x.jaxpr) for x in (comparison.function, comparison.derivative)):
        return None, False
    if case.formula and has_host_operands(rule):
        comparison = SlopeComparison(rule := restated(rule, case.formula, case.operands))
    if not (comparison.outputs and comparison.varied) or is_built_as_surrogate(rule, comparison):
        return None, False
    if has_host_work(rule, comparison.function) or has_host_branches(rule):
        return None, False
    weights = _weights(rule, comparison)
    if weights is None:
        return None, False
    needed = {*comparison.function.inputs, *comparison.derivative.inputs}
    needed |= {rule.operands[index] for index in comparison.varied}
    sources = {x: y for x, y in rule.sources.items() if x in needed and x not in rule.seeds}
    points = list(real.of(sources))
    whole = [point for point in points if len(point) == len(sources)]
    tried = []
    with suppress(allowance.OutOfTime):  # Only a point that was tried whole counts.
        for point in whole or trial_points([*sources], points[0]):
            tried.append((point, [*map(_in_time, comparison.slopes(point, weights))]))
    compared = [(point, slopes) for point, slopes in tried if slopes]
    wrong = [(point, slopes) for point, slopes in compared if any(x.is_wrong for x in slopes)]
    # A random point may lie outside the domain that the rule was written for.
    if not wrong or (not whole and len(wrong) < len(compared)):
        return None, bool(compared)
    if is_surrogate(rule, comparison, *wrong[0]):
        return None, False
    return _finding(case, comparison, weights, *wrong[0], bool(whole)), True


def _in_time(slope: Slope) -> Slope:
    allowance.check()
    return slope


def _finding(
    case: RecordedRule,
    comparison: SlopeComparison,
    weights: dict[int, Any],
    point: OperandValues,
    slopes: Sequence[Slope],
    is_recorded: bool,
) -> Finding:
    """`is_recorded` says whether the point is one of the run, and not a random one."""
    rule = comparison.rule
    operand = next(x.operand for x in slopes if x.is_wrong)
    slopes = [x for x in slopes if x.operand == operand]
    message = _describe(case.name, case.operands[operand], rule.is_reverse, slopes, is_recorded)
    cause = _likely_cause(slopes, rule.is_reverse, _is_linear(comparison, point, weights, slopes))
    remedy = (
        "Correct the rule, and test it with `jax.test_util.check_grads`. Each term must be the "
        f"derivative times the incoming {'cotangent' if rule.is_reverse else 'tangent'}."
    )
    title = f"The derivative rule of `{case.name}` is wrong"
    finding = Finding(
        "wrong-gradient", "error", case.location, title, f"{message} {cause}".strip(), remedy
    )
    finding.cause, finding.subject = "wrong-rule", case.name
    finding.phase, finding.trace = "backward", case.trace
    finding.node = node_at(case.trace, case.location)
    if reads_more(rule, comparison):
        finding.severity, finding.title = "note", f"The rule of `{case.name}` is not its derivative"
        finding.remedy += " It uses an array that the function does not, so this may be meant."
    elif not is_recorded:
        finding.severity, finding.title = "note", f"The rule of `{case.name}` may be wrong"
        finding.remedy += (
            " The run's own operands are out of reach. If the rule relies on more than their types,"
            " such as labels that sum to one, all may be well."
        )
    return finding


def _weights(rule: Rule, comparison: SlopeComparison) -> dict[int, Any] | None:
    """Choose the output weights. What NumPy computed from a seed holds only for that seed."""
    seeds = {var: rule.sources[var] for var in rule.seeds if var}
    real = [x.array for x in seeds.values() if x.array is not None and not x.lane_axes]
    is_on_host = any(not isinstance(x, jax.Array) for x in real)
    if len(real) < len(seeds) or not (is_on_host or has_host_work(rule, comparison.derivative)):
        return comparison.random_weights()
    if not rule.is_reverse:
        return None
    sources = {i: seeds[var] for i in comparison.outputs if (var := rule.seeds[i])}
    return {i: np.asarray(source.array, np.float64) for i, source in sources.items()}


def _is_linear(
    comparison: SlopeComparison,
    point: OperandValues,
    weights: dict[int, Any],
    slopes: Sequence[Slope],
) -> bool:
    doubled = comparison.slopes(point, {index: 2 * x for index, x in weights.items()})
    by_rule = {(x.operand, x.element): x.by_rule for x in doubled}
    return all(np.isclose(by_rule.get(x[:2], 2 * x.by_rule), 2 * x.by_rule, 1e-2) for x in slopes)


def _skipped(case: RecordedRule, cause: str) -> Finding:
    message = f"The rule of `{case.name}` was not compared with its function: it needs {cause}."
    remedy = "Test it with `jax.test_util.check_grads`."
    title = "A derivative rule was not checked"
    return Finding(
        "wrong-gradient",
        "note",
        case.location,
        title,
        message,
        remedy,
        trace=case.trace,
        cause="not-checked",
    )


def _is_wrapper(stack: EqnFrames, owners: set[Owner]) -> bool:
    """True if the user called a decorator such as `eqx.filter_custom_vjp` or `custom_gradient`."""
    names = [x.code.co_qualname.replace("_", "").lower() for x in stack.library]
    is_named = any("customvjp" in x or "customjvp" in x for x in names)
    return (is_named and len(names) <= _WRAPPER_FRAMES) or (owners == {Owner.JAX} and not names)


def _describe(
    name: str, operand: str, is_reverse: bool, slopes: Sequence[Slope], is_recorded: bool
) -> str:
    """Word the worst disagreement. `slopes` are those along one operand."""
    wrong = [x for x in slopes if x.is_wrong]
    worst = max(wrong, key=lambda x: abs(x.by_rule - x.true))
    name, operand = shorten(name, 50), shorten(operand, 50)
    element = operand + (str(list(worst.element)) if worst.element else "")
    rule = "custom_vjp backward rule" if is_reverse else "custom_jvp rule"
    # Where the weight is one element's, dividing by it gives the derivative as a user knows it.
    unit = worst.weight or 1.0
    return (
        f"The {rule} of `{name}` gives a wrong gradient for `{operand}`: it disagrees with the "
        f"function's own derivative. At {'' if is_recorded else 'the random input '}{element} = "
        f"{worst.at:.4g} the rule gives {worst.by_rule / unit:.4g}, and finite differences give "
        f"{worst.true / unit:.4g}. {len(wrong)} of {len(slopes)} elements tried differ."
    )


def _likely_cause(slopes: Sequence[Slope], is_reverse: bool, is_linear: bool) -> str:
    ratios = np.array([x.by_rule / x.true for x in slopes if x.is_wrong])
    if not ratios.any():
        return "The rule returns zero or None there, so that term is missing."
    if not is_linear:
        seed = "cotangent" if is_reverse else "tangent"
        return f"The rule ignores the incoming {seed}, or is not linear in it (the chain rule)."
    if np.allclose(ratios, -1, 0.02):
        return "It has the opposite sign."
    if np.allclose(ratios, ratios[0], 0.02) and len(ratios) > 1:
        return f"It is off by a constant factor of {np.median(ratios):.3g}."
    return ""
