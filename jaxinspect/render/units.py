"""Numbers and names as people read them."""

import unicodedata

from ..model.text import printable


def count(number: int, noun: str, plural: str = "") -> str:
    return f"{number:,} {noun if number == 1 else plural or noun + 's'}"


def size(nbytes: float) -> str:
    power = min(max(int(nbytes).bit_length() - 1, 0) // 10, 4)
    nbytes, unit = nbytes / 1024**power, ("B", "KiB", "MiB", "GiB", "TiB")[power]
    return f"{nbytes:.0f} {unit}" if nbytes >= 10 or nbytes % 1 == 0 else f"{nbytes:.1f} {unit}"


def duration(seconds: float) -> str:
    if seconds >= 1:
        return f"{seconds:.1f} s"
    return f"{seconds * 1e3:.0f} ms" if seconds >= 0.01 else f"{seconds * 1e3:.1f} ms"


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
