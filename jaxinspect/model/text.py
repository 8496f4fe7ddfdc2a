"""The user's text, made safe to print."""

import re
import sys
import traceback
from collections.abc import Callable, Sequence
from functools import wraps
from itertools import takewhile
from typing import TypeVar

T = TypeVar("T")

_CONTROL = re.compile(r"[\x00-\x1f\x7f-\x9f\u2028-\u202e\u2066-\u2069\ud800-\udfff\ufffe\uffff]")
_ASCII = dict(zip("├└│▁▂▃▄▅▆▇█∂δ−×·", "|`|_.:-=+*#dd-x-", strict=True))
_ASCII |= {"→": "->", "⇄": "<->", "…": "...", "±": "+-", "µ": "u"}


def internal_error_text(doing: str, error: BaseException) -> str:
    """The report of a fault of ours that must not be raised, with its traceback."""
    lines = "".join(traceback.format_exception(error)).rstrip()
    return f"Internal error in jaxinspect while {doing}.\n{lines}"


def printable(text: str) -> str:
    """Control characters as escapes, so that they steer no terminal and break no XML."""
    return text if text.isprintable() else _CONTROL.sub(lambda found: ascii(found[0])[1:-1], text)


def size(nbytes: float) -> str:
    power = min(max(int(nbytes).bit_length() - 1, 0) // 10, 4)
    nbytes, unit = nbytes / 1024**power, ("B", "KiB", "MiB", "GiB", "TiB")[power]
    return f"{nbytes:.0f} {unit}" if nbytes >= 10 or nbytes % 1 == 0 else f"{nbytes:.1f} {unit}"


def encodable(text: str, encoding: str | None) -> str:
    """With ASCII for each sign that `encoding` lacks, and an escape for any other such letter."""
    if text.isascii() or not encoding:
        return text
    lacking = (x for x in set(text) if not x.encode(encoding, "ignore"))
    return text.translate({ord(x): _ASCII.get(x) or ascii(x)[1:-1] for x in lacking})


def for_stdout(to_text: Callable[[T], str]) -> Callable[[T], str]:
    """Decorates a `__str__` so that `print` works in any encoding, such as cp1252 on Windows."""

    @wraps(to_text)
    def adapted(self: T) -> str:
        return encodable(to_text(self), getattr(sys.stdout, "encoding", None))

    return adapted


def common_start(rows: Sequence[Sequence[str]]) -> str:
    """The characters, or the longer parts, with which all the rows begin."""
    columns = takewhile(lambda column: len({*column}) == 1, zip(*rows, strict=False))
    return "".join(column[0] for column in columns)
