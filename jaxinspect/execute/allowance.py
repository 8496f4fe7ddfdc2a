"""How long a diagnosis may search for a fault of which there is no sign yet.

No such search starts another step once the diagnosis has lasted as long as the run, and some
seconds more. A step compiles or runs one of the run's own programs, so the one under way ends
within about another run's time.
"""

import math
import time
from collections.abc import Iterator
from contextlib import contextmanager
from contextvars import ContextVar

from ..model.progress import Progress

GRACE_SECONDS = 7.0


class OutOfTime(BaseException):
    """Ends a search. It is no `Exception`, since evaluators take those for a primitive's own."""


class Allowance:
    def __init__(self, run_seconds: float = math.inf) -> None:
        self.wall_seconds = run_seconds + GRACE_SECONDS
        self.cpu_seconds = GRACE_SECONDS
        """Both must be used up, so that a busy machine does not cut a short diagnosis."""
        self.was_short = False
        """Whether anything was left out in the latest `spending`."""
        self._began = 0.0, 0.0

    @contextmanager
    def spending(self) -> Iterator[None]:
        """Within it, `is_spent` asks this allowance. `charge` then deducts the time."""
        self.was_short, self._began = False, (time.perf_counter(), time.process_time())
        token = _current.set(self)
        try:
            yield
        finally:
            _current.reset(token)

    def charge(self) -> None:
        self.wall_seconds, self.cpu_seconds = self.left()

    def left(self) -> tuple[float, float]:
        return (
            self.wall_seconds - (time.perf_counter() - self._began[0]),
            self.cpu_seconds - (time.process_time() - self._began[1]),
        )


_current = ContextVar[Allowance | None]("allowance", default=None)


def is_spent() -> bool:
    """Ask only before work that is then left out. Outside a diagnosis it is never true."""
    allowance = _current.get()
    if allowance is None or max(allowance.left()) > 0:
        return False
    allowance.was_short = True
    return True


def check() -> None:
    if is_spent():
        raise OutOfTime


def checking(progress: Progress) -> Progress:
    """The same progress, which also ends the work when the time is up."""

    def report(doing: str, fraction: float | None) -> None:
        check()
        progress(doing, fraction)

    return report
