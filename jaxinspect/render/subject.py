"""What a panel shows."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Protocol

from ..model import Log, Trace


class PythonSource(Protocol):
    @property
    def text(self) -> str: ...

    @property
    def lines(self) -> dict[int, int]:
        """The line that computes each node."""


@dataclass(frozen=True)
class Subject:
    log: Log
    text_twin: str
    summary: str
    main: Trace | None
    """The trace to show first."""
    source_of: Callable[[int], PythonSource] | None = None
    """For a program, whose traces are its stages: the Python of the trace with this id."""
