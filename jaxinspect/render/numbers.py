"""Numbers that are read side by side, each with enough digits to tell it from the others."""

import math
from collections.abc import Sequence
from typing import Any

_FLOAT32_DIGITS = 8
_FLOAT64_DIGITS = 17


def distinct_texts(numbers: Sequence[Any], digits: int = 4) -> list[str]:
    """Format numbers so that different ones get different texts.

    Different numbers get different texts. Floats have at least `digits` significant digits.
    """
    parts = [y for x in numbers if isinstance(x, float | complex) for y in _parts(x)]
    ordered = sorted({x for x in parts if math.isfinite(x)})
    texts = {
        x: _text(x, ordered[max(index - 1, 0) : index + 2], digits)
        for index, x in enumerate(ordered)
    }

    def text_of(number: Any) -> str:
        if isinstance(number, complex):
            imaginary = text_of(number.imag)
            return f"{text_of(number.real)}{'' if imaginary[0] == '-' else '+'}{imaginary}j"
        return texts.get(number, str(number)) if isinstance(number, float) else str(number)

    return [*map(text_of, numbers)]


def json_number(number: float) -> float | str:
    """A number for JSON, with JavaScript's word for one that is not finite."""
    if math.isfinite(number):
        return number
    return "NaN" if math.isnan(number) else "Infinity" if number > 0 else "-Infinity"


def _parts(number: float | complex) -> tuple[float, ...]:
    return (number.real, number.imag) if isinstance(number, complex) else (number,)


def _text(number: float, neighbours: Sequence[float], digits: int) -> str:
    if 1 <= abs(number) < 1e7:  # 100001 is no longer than 1e+05.
        digits = max(digits, len(str(int(abs(number)))))
        # 1.00001 must not read as exactly 1.
        choices = range(digits, _FLOAT32_DIGITS + 1)
        if not number.is_integer() and abs(number) < 100:
            digits = next((n for n in choices if "." in f"{number:.{n}g}"), digits)
    others = [x for x in neighbours if x != number]
    while digits < _FLOAT64_DIGITS and any(
        f"{x:.{digits}g}" == f"{number:.{digits}g}" for x in others
    ):
        digits += 1
    return f"{number + 0.0:.{digits}g}"
