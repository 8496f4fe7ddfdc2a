"""Numbers and names as people read them."""

import unicodedata

from ..model.text import printable
from ..model.text import size as size


def count(number: int, noun: str, plural: str = "") -> str:
    return f"{number:,} {noun if number == 1 else plural or noun + 's'}"


def duration(seconds: float) -> str:
    if seconds >= 1:
        return f"{seconds:.1f} s"
    return f"{seconds * 1e3:.0f} ms" if seconds >= 0.01 else f"{seconds * 1e3:.1f} ms"


def percent(part: float, whole: float) -> str:
    return f"{part / whole if whole else 0:.0%}"


def shorten(text: str, length: int) -> str:
    """Shorten text by cutting its middle, since both ends of a pytree path matter."""
    text = printable(text)
    if len(text) <= length:
        return text
    head = (length - 1) // 3
    return f"{text[:head]}…{text[head + 1 - length :]}"


def columns(text: str) -> int:
    """How many cells of a monospaced font the text fills."""
    if text.isascii():
        return len(text)
    return sum(1 + (unicodedata.east_asian_width(letter) in "WF") for letter in text)
