"""Runs every check on one recording."""

import traceback
import warnings
from collections.abc import Callable, Iterable, Iterator
from contextlib import suppress

from ..execute.runs import Runs
from ..model import Finding
from ..model.findings import ranked
from ..model.progress import Progress
from .bloat import Bloat
from .callback import CallbackFaults
from .check import Check, Evidence
from .divergence import Divergence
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
    Divergence,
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
INTERNAL_ERROR = "internal-error"
KIND = "replay"


class Diagnosis:
    def __init__(self, evidence: Evidence) -> None:
        self.checks = [make(evidence) for make in CHECKS]
        self._runs = evidence.runs
        self._found: dict[str, list[Finding]] = {}
        self._replayed: set[str] = set()

    def forget(self) -> None:
        """The recording has gone on, so that what was found is no longer all."""
        self._found.clear()
        self._replayed.clear()

    def findings(self) -> list[Finding]:
        if waiting := [check for check in self.checks if check.kind not in self._found]:
            with self._runs.frozen():
                self._found |= {check.kind: _gather(check, check.findings) for check in waiting}
        found = [x for check in self.checks for x in self._found[check.kind]]
        found.sort(key=lambda x: x.kind == INTERNAL_ERROR)
        return ranked([*found, *replay_notes(self._runs)])

    def unchecked(self) -> dict[str, int]:
        return {what: n for check in self.checks for what, n in check.unchecked.items() if n}

    def diagnose(self, progress: Progress) -> list[Finding]:
        """After an interrupt, the checks that finished are not run again."""
        with self._runs.frozen():
            for number, check in enumerate(self.checks):
                if check.kind not in self._replayed:
                    progress(f"Checking for {check.kind}", number / len(self.checks))
                    self._found[check.kind] = _gather(check, check.diagnose, progress)
                    self._replayed.add(check.kind)
        return self.findings()


def _gather(check: Check, look: Callable[..., Iterable[Finding]], *args: Progress) -> list[Finding]:
    """A check that crashes keeps what it had found, and the crash is an error of its own."""
    found: list[Finding] = []
    try:
        found.extend(look(*args))
    except Exception as error:
        trace = "".join(traceback.format_exception(error)).rstrip()
        what = f"The {check.kind} check crashed, and may have missed something"
        warnings.warn(f"jaxinspect had an internal error. {what}.\n{trace}", RuntimeWarning, 2)
        if args and not found:
            with suppress(Exception):  # That is the same crash again.
                found.extend(check.findings())
        message = f"{what}: {type(error).__name__}: {error}"[:600]
        remedy = "This is a bug in jaxinspect, not in your program. Please report the traceback."
        title = f"Internal error in jaxinspect's {check.kind} check"
        found.append(
            Finding(
                INTERNAL_ERROR, "error", None, title, message, remedy, details={"traceback": trace}
            )
        )
    return found


def replay_notes(runs: Runs) -> Iterator[Finding]:
    if problem := runs.journal.log.store.disk_problem:
        yield Finding(
            KIND,
            "note",
            None,
            "The disk has no room for checkpoints",
            f"Checkpoints could not all be written to the temporary folder: {problem}. Your "
            "program was not affected, but some of its steps may not be replayable.",
            "Set the environment variable TMPDIR to a folder with room, before Python starts.",
        )
    for entry, _ in [*runs.differences.values()][:1]:
        yield Finding(
            KIND,
            "note",
            entry.location,
            "A replay differs from the run",
            runs.caveat(),
            "The step may not be deterministic, as on a GPU without "
            "XLA_FLAGS=--xla_gpu_deterministic_ops=true, or one of its NumPy arguments was "
            "changed while it ran.",
            trace=entry.trace,
            step=entry.number,
        )
