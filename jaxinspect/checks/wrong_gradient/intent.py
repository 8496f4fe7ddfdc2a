"""Recognises surrogate gradients, and rules that did work which the recording could not see."""

import dis
from collections.abc import Sequence

import jax
import numpy as np

from ...hooks.rules import Rule
from ...jaxpr.jaxprs import Var
from ...pysource.frames import Owner, frames_of, owner_of
from .programs import OperandValues, Subprogram
from .slopes import Slope, SlopeComparison, is_real

_EPSILON = 2e-3
"""A constant below this size that only the rule has is there to keep a slope finite."""
_ROUNDINGS = 2
"""By how many roundings of its largest slope a rule that computes in few bits may be off."""
_ROUNDING = {"round", "floor", "ceil", "reduce_precision"}
_LIMITING = {"max", "min", "clamp"}
_COMPARING = {"lt", "le", "gt", "ge"}
_CLIPPING = _LIMITING | _COMPARING | {"sign", "abs", "sqrt", "rsqrt", "is_finite", "ne"} | _ROUNDING
_KINKS = _LIMITING | _COMPARING | {"abs"}
_LINEAR = {"jit", "custom_jvp_call", "convert_element_type", "broadcast_in_dim", "select_n"}
_LINEAR |= {"add", "sub", "neg", "mul"}
_CURVES = {"logistic", "tanh", "exp", "erf", "atan"}


def is_built_as_surrogate(rule: Rule, comparison: SlopeComparison) -> bool:
    """Any slope may be meant if the function rounds, or the rule clips its seed or smooths."""
    varied = [rule.operands[i] for i in comparison.varied]
    ops, derivative = comparison.function.ops(after=varied), comparison.derivative
    is_clipped = derivative.ops(after=[x for x in rule.seeds if x]) & _CLIPPING
    return bool(ops & _ROUNDING or is_clipped or _is_smoothed(ops, derivative.ops(after=varied)))


def is_surrogate(
    rule: Rule, comparison: SlopeComparison, point: OperandValues, slopes: Sequence[Slope]
) -> bool:
    """True if these slopes differ on purpose: straight-through, capped or in few bits."""
    function, derivative = comparison.function, comparison.derivative
    varied = [rule.operands[i] for i in comparison.varied]
    ops = function.ops(after=varied)
    if _is_identity(function, varied, point):
        return True
    wrong = [x for x in slopes if x.is_wrong]
    same = [x for x in slopes if x.operand in {y.operand for y in wrong}]
    largest = {x.operand: abs(x.true) for x in sorted(same, key=lambda x: abs(x.true))}
    rounding = _ROUNDINGS * derivative.epsilon
    if all(abs(x.by_rule - x.true) < rounding * largest[x.operand] for x in wrong):
        return True  # It computes in few bits.
    passes = [bool(np.isclose(x.by_rule, x.weight)) for x in same]
    if all(passes) and ops & (_COMPARING | _LIMITING):  # Straight through a clip or a threshold.
        return True
    if "sign" in ops and all(
        is_passed or not x.by_rule for x, is_passed in zip(same, passes, strict=True)
    ):
        return True
    ratios = np.array([x.by_rule / x.true for x in wrong])
    limits = derivative.ops(after=varied) & _LIMITING
    is_capped = bool(limits) and not ops & (_LIMITING | _COMPARING)
    is_constant = len(ratios) > 1 and np.allclose(ratios, ratios[0], 0.02)
    is_damped = not is_constant and any(
        np.ndim(x) == 0 and 0 < x < _EPSILON
        for var, x in derivative.constants.items()
        if var not in function.constants and is_real(var)
    )
    # A slope that is taken at a clipped operand is right in between, and may be larger beyond.
    most = np.inf if is_capped and len(wrong) < len(same) else 1
    return (is_capped or is_damped) and bool(np.all((ratios >= 0) & (ratios < most)))


def reads_more(rule: Rule, comparison: SlopeComparison) -> bool:
    """True if the rule uses an array that the function does not, as feedback alignment does."""
    shared = comparison.function.constants.values()
    own = (x for var, x in comparison.derivative.constants.items() if is_real(var))
    has_array = any(np.size(x) > 1 and not any(np.array_equal(x, y) for y in shared) for x in own)
    return has_array and not has_host_work(rule, comparison.derivative)


def _is_smoothed(function: set[str], derivative: set[str]) -> bool:
    """True for a piecewise linear function whose rule is a smooth curve, which no typo gives."""
    is_kinked = bool(function & _KINKS) and function <= _KINKS | _LINEAR
    return is_kinked and bool(derivative & _CURVES)


def _is_identity(function: Subprogram, varied: Sequence[Var], point: OperandValues) -> bool:
    """True if the function returns its input, and exists only to alter a gradient."""
    arrays = [np.asarray(point[var], np.float64) for var in varied]
    is_computed = function.ops() - {"jit", "convert_element_type", "copy", "add", "mul", "sub"}
    return not is_computed and all(
        any(x.shape == y.shape and np.allclose(x, y, 1e-6, 0) for x in arrays)
        for y in function(point)
    )


def has_host_work(rule: Rule, program: Subprogram) -> bool:
    """True if Python or NumPy may have computed a part of the program, which was not recorded."""
    given = [x.array for x in rule.sources.values() if x.array is not None and not x.lane_axes]
    if has_host_operands(rule):
        written = _written_numbers(program)
        return any(np.ndim(x) or not _is_among(x, written) for x in program.constants.values())
    shapes = {np.shape(x) for x in given}
    is_closed_over = [x.aval.weak_type or x.aval.shape not in shapes for x in program.constants]
    return not all(is_closed_over)


def has_host_operands(rule: Rule) -> bool:
    varied = [rule.sources[rule.operands[i]] for i in rule.varied]
    return any(x.array is not None and not isinstance(x.array, jax.Array) for x in varied)


def has_host_branches(rule: Rule) -> bool:
    """True if Python branched on many of its values, as in a hand-written search."""
    eqns = rule.transcript.eqns
    read = {var for eqn in eqns for var in eqn.invars}
    return sum(x.aval.dtype == bool and x not in read for eqn in eqns for x in eqn.outvars) > 3


def _is_among(value: object, numbers: set[float]) -> bool:
    return any(np.isclose(np.asarray(value), x) for x in numbers)


def _written_numbers(program: Subprogram) -> set[float]:
    frames = (x for eqn in program.eqns for x in frames_of(eqn.source_info.traceback)[:40])
    codes = {code for code, _ in frames if owner_of(code.co_filename) is Owner.USER}
    # From Python 3.14, a small integer is in its instruction, and not among the constants.
    loads = (x for code in codes for x in dis.get_instructions(code))
    small = [x.argval for x in loads if x.opname == "LOAD_SMALL_INT"]
    return {*small, *(x for code in codes for x in code.co_consts if isinstance(x, int | float))}
