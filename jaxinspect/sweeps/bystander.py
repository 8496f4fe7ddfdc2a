"""Keeps what the user does meanwhile out of the recordings of a sweep in the background."""

from collections.abc import Callable
from typing import Any

from ..compat import hub


class _Deaf:
    def __init__(self) -> None:
        self.dispatched: Callable[..., None] = self.hear

    def hear(self, *_event: Any) -> None:
        pass

    def failed(self, error: Exception) -> None:
        pass


def stand_by() -> Callable[[], None]:
    """A thread with no listener reports to all, so give this one its own. Returns the undoing."""
    deaf, thread = _Deaf(), vars(hub._thread)
    with hub._lock:
        hub._thread.listeners += (deaf,)

    def undo() -> None:
        with hub._lock:
            thread["listeners"] = tuple(x for x in thread["listeners"] if x is not deaf)

    return undo
