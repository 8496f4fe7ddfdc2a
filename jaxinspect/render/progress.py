"""A line that says how far long work has come."""

import sys
import time
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

from ..model.progress import Progress, silent
from ..model.shell import running_shell
from . import units

_QUIET_S = 5.0
_INTERVAL_S = 0.2
_WIDTH = 72


def notebook() -> Any:
    """IPython's shell, if this is a kernel. It does not import IPython."""
    return shell if hasattr(shell := running_shell(), "kernel") else None


def is_on_terminal() -> bool:
    return bool(sys.stderr and sys.stderr.isatty())


@contextmanager
def shown_progress() -> Iterator[Progress]:
    """On a terminal or in a notebook, once the work has taken five seconds. It is then wiped."""
    if not (notebook() or is_on_terminal()):
        yield silent
        return
    due, is_shown = time.monotonic() + _QUIET_S, False

    def write(text: str) -> None:
        print(f"\r{text:<{_WIDTH}}\r", end="", file=sys.stderr, flush=True)

    def show(doing: str, fraction: float | None) -> None:
        nonlocal due, is_shown
        if time.monotonic() >= due:
            due, is_shown = time.monotonic() + _INTERVAL_S, True
            write(units.shorten(doing + ("…" if fraction is None else f" {fraction:.0%}"), _WIDTH))

    try:
        yield show
    finally:
        if is_shown:
            write("")
