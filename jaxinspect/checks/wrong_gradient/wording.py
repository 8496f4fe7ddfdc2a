"""What is said of a rule that disagrees with its function."""

from collections.abc import Sequence

import numpy as np

from ...render.units import shorten
from .slopes import Slope


def describe(
    name: str, operand: str, is_reverse: bool, slopes: Sequence[Slope], is_real: bool
) -> str:
    """`slopes` are those along one operand."""
    wrong = [x for x in slopes if x.is_wrong]
    worst = max(wrong, key=lambda x: abs(x.ruled - x.true))
    name, operand = shorten(name, 50), shorten(operand, 50)
    element = operand + (str(list(worst.element)) if worst.element else "")
    rule = "custom_vjp backward rule" if is_reverse else "custom_jvp rule"
    # Where the weight is one element's, dividing by it gives the derivative as a user knows it.
    unit = worst.weight or 1.0
    return (
        f"The {rule} of `{name}` gives a wrong gradient for `{operand}`: it disagrees with the "
        f"function's own derivative. At {'' if is_real else 'the trial value '}{element} = "
        f"{worst.at:.4g} the rule gives {worst.ruled / unit:.4g}, and finite differences give "
        f"{worst.true / unit:.4g}. {len(wrong)} of {len(slopes)} elements tried differ."
    )


def likely_cause(slopes: Sequence[Slope], is_reverse: bool, is_linear: bool) -> str:
    ratios = np.array([x.ruled / x.true for x in slopes if x.is_wrong])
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
