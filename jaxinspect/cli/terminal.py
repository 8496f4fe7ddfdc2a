"""Writing to the terminal. Colour is by hand, since a GPU host may have only JAX and NumPy."""

import os
import re
import sys
from typing import TextIO

from ..model.text import encodable, printable

FOUND, CANNOT = 1, 2
"""Exit statuses."""

_RED, _GREEN, _YELLOW, _BLUE, _BOLD = "31", "32", "33", "34", "1"
_COLOURS = {
    "error:": f"{_BOLD};{_RED}",
    "warning:": f"{_BOLD};{_YELLOW}",
    "note:": f"{_BOLD};{_BLUE}",
    "Fix:": _GREEN,
    "jaxinspect:": _BOLD,
    "+": _GREEN,
    "-": _RED,
    "~": _YELLOW,
    "ok": _GREEN,
    "absent": _YELLOW,
    "broken": f"{_BOLD};{_RED}",
}
_LEADER = re.compile(rf"^( {{0,2}})({'|'.join(map(re.escape, _COLOURS))})(?= )", re.MULTILINE)


class RefusalError(Exception):
    """The command cannot be carried out. Its text is the one line that says why."""


def say(text: str, stream: TextIO) -> None:
    """Print text, with any control characters in it escaped."""
    text = "\n".join(map(printable, text.split("\n")))
    if _takes_colour(stream):
        text = _LEADER.sub(lambda x: f"{x[1]}\x1b[{_COLOURS[x[2]]}m{x[2]}\x1b[0m", text)
    print(encodable(text, stream.encoding), file=stream, flush=True)


def complain(line: str, stream: TextIO | None = None) -> None:
    say(f"jaxinspect: {printable(line)}", stream or sys.stderr)


def _takes_colour(stream: TextIO) -> bool:
    if os.environ.get("NO_COLOR"):
        return False
    is_terminal = stream.isatty() and os.environ.get("TERM") != "dumb"
    return is_terminal or bool(os.environ.get("FORCE_COLOR"))
