"""Runs every check on one recording."""

from collections.abc import Callable, Iterable

from ..compat import hub
from ..model import Finding
from ..model.findings import ranked
from ..model.progress import Progress
from .bloat import Bloat
from .callback import CallbackFaults
from .check import Check, Evidence
from .donation import Donations
from .key_reuse import KeyReuse
from .leak import Leaks
from .nonfinite import Nonfinite
from .out_of_bounds import OutOfBounds
from .retrace import Retraces
from .stale_value import StaleValues
from .trace_error import TraceErrors
from .wrong_gradient import WrongGradients
from .zero_gradient import ZeroGradients

CHECKS: tuple[type[Check], ...] = (
    TraceErrors,
    Leaks,
    CallbackFaults,
    Donations,
    Nonfinite,
    WrongGradients,
    ZeroGradients,
    StaleValues,
    OutOfBounds,
    KeyReuse,
    Retraces,
    Bloat,
)
"""Among findings of one severity, those of an earlier check come first."""
_FAILED = "A check failed inside jaxinspect"


class Diagnosis:
    def __init__(self, evidence: Evidence) -> None:
        self.checks = [make(evidence) for make in CHECKS]
        self._found: dict[str, list[Finding]] = {}
        self._replayed: set[str] = set()

    def forget(self) -> None:
        """The recording has gone on, so that what was found is no longer all."""
        self._found.clear()
        self._replayed.clear()

    def findings(self) -> list[Finding]:
        for check in self.checks:
            if check.kind not in self._found:
                self._found[check.kind] = _gather(check, check.findings)
        return ranked(x for check in self.checks for x in self._found[check.kind])

    def diagnose(self, progress: Progress) -> list[Finding]:
        """After an interrupt, the checks that finished are not run again."""
        for number, check in enumerate(self.checks):
            if check.kind not in self._replayed:
                progress(f"Checking for {check.kind}", number / len(self.checks))
                self._found[check.kind] = _gather(check, check.diagnose, progress)
                self._replayed.add(check.kind)
        return self.findings()


def _gather(check: Check, look: Callable[..., Iterable[Finding]], *args: Progress) -> list[Finding]:
    """A check that fails keeps what it had found, and says so in a note."""
    found: list[Finding] = []
    try:
        hub.quietly(lambda: found.extend(look(*args)))
    except Exception as error:
        if args and not found:
            found = [x for x in _gather(check, check.findings) if x.title != _FAILED]
        message = (
            f"The {check.kind} check met a fault of jaxinspect's own, and may have missed "
            f"something: {type(error).__name__}: {error}"
        )
        remedy = "The other checks are not affected. Please report this."
        found.append(Finding(check.kind, "note", None, _FAILED, message[:600], remedy))
    return found
