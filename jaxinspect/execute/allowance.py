"""How long a diagnosis may search for a fault of which there is no sign yet.

No such search starts another step once the diagnosis has lasted as long as the run, and some
seconds more. A step compiles or runs one of the run's own programs, so the one under way ends
within about another run's time. Each check also has a reserve for small programs, so that a large
solver beside them does not hide their faults.
"""

import math
import time
from collections.abc import Iterable, Iterator
from contextlib import AbstractContextManager, contextmanager, nullcontext
from contextvars import ContextVar

from ..jaxpr.bodies import bodies_of, walk
from ..jaxpr.jaxprs import Equation
from ..model.primitives import LOOPS
from ..model.progress import Progress
from ..recorder.entries import RecordedOperation, strong

GRACE_SECONDS = 7.0
RESERVE_SECONDS = 0.75
"""Of CPU time, for each check."""
_SMALL_EQUATIONS, _SMALL_ELEMENTS = 200, 2**22
_WHILE_STEPS = 100
"""A guess, since they are not known before it runs."""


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
        self._reserve = 0.0
        self._reserve_ends = -math.inf

    @contextmanager
    def spending(self) -> Iterator[None]:
        """Within it, `is_spent` asks this allowance. `charge` then deducts the time."""
        self.was_short, self._began = False, (time.perf_counter(), time.process_time())
        self._reserve = RESERVE_SECONDS
        token = _current.set(self)
        try:
            yield
        finally:
            _current.reset(token)

    @contextmanager
    def with_reserve(self) -> Iterator[None]:
        self._reserve_ends = time.process_time() + self._reserve
        try:
            yield
        finally:
            if max(self.left()) <= 0:
                self._reserve = self._reserve_ends - time.process_time()
            self._reserve_ends = -math.inf

    def has_time(self) -> bool:
        return max(self.left()) > 0 or time.process_time() < self._reserve_ends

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
    if allowance is None or allowance.has_time():
        return False
    allowance.was_short = True
    return True


def working_on(operations: Iterable[RecordedOperation]) -> AbstractContextManager[None]:
    """Within it, the check's reserve counts too if these recorded operations are small."""
    allowance = _current.get()
    return allowance.with_reserve() if allowance and _are_small(operations) else nullcontext()


def _are_small(operations: Iterable[RecordedOperation]) -> bool:
    """Whether they are quick both to compile and to run."""
    elements = 0
    for count, size in enumerate(size for x in operations for size in _sizes(x)):
        elements += size
        if count >= _SMALL_EQUATIONS or elements > _SMALL_ELEMENTS:
            return False
    return True


def _sizes(operation: RecordedOperation) -> Iterator[int]:
    """How many elements an operation takes, and each equation in it handles over all steps."""
    yield sum(getattr(strong(x), "size", 0) for x in operation.args)
    for _, body in bodies_of(operation):
        for *outer, eqn in walk(body, revisit=True):
            steps = math.prod(map(_steps_of, outer), start=_steps_of(operation))
            yield steps * sum(getattr(x.aval, "size", 0) for x in (*eqn.invars, *eqn.outvars))


def _steps_of(eqn: Equation | RecordedOperation) -> int:
    return int(eqn.params.get("length", _WHILE_STEPS)) if eqn.primitive.name in LOOPS else 1


def check() -> None:
    if is_spent():
        raise OutOfTime


def checking(progress: Progress) -> Progress:
    """The same progress, which also ends the work when the time is up."""

    def report(doing: str, fraction: float | None) -> None:
        check()
        progress(doing, fraction)

    return report
