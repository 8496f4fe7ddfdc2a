"""Raises the recursion limit while recording, so that the hooks take none of the user's stack."""

import sys
from contextlib import ExitStack

_FOR_LISTENERS = 200
"""The frames that hearing one event may take."""
_limits: list[int] = []
"""While recording, the program's limit and the raised one."""


def install(undo: ExitStack) -> None:
    undo.callback(_restore)
    _raise()


def renew() -> None:
    """The program may have set a limit of its own since."""
    if _limits and sys.getrecursionlimit() != _limits[1]:
        _raise()


def _raise() -> None:
    # The hooks add up to a quarter to the frames of a nested transformation.
    limit = sys.getrecursionlimit()
    _limits[:] = limit, min(limit + limit // 2 + _FOR_LISTENERS, 2**31 - 1)
    sys.setrecursionlimit(_limits[1])


def _restore() -> None:
    limit, raised = _limits
    _limits.clear()
    if sys.getrecursionlimit() == raised:
        sys.setrecursionlimit(limit)
