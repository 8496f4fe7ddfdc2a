"""JAX stops the program with an error that is no fault of tracing, as `jax_debug_nans` does."""

from collections.abc import Iterator

from ..hooks.events import handles, recording_ended
from ..model import Finding
from ..model.findings import STOPPED
from ..pysource.frames import Owner
from .check import Check, Evidence
from .exceptions import Ending, Failure, failures_behind
from .sentences import clipped

_WITHOUT_THE_CHECK = (
    "Record it with `jax_debug_nans` and `jax_debug_infs` off. `diagnose()` then follows the value "
    "back to its cause, through the backward pass too."
)


class Stops(Check):
    kind = "runtime-check"

    def __init__(self, evidence: Evidence) -> None:
        super().__init__(evidence)
        self._ending = Ending()
        self._stop: Finding | None = None

    @handles(recording_ended)
    def on_recording_ended(self, error: BaseException | None) -> None:
        if isinstance(error := self._ending.error(error), Exception):
            own = (x for x in failures_behind(error, self.sites) if x.raiser is Owner.JAX)
            failure = next((x for x in own if x.site and not x.kind), None)
            self._stop = self._finding(failure) if failure else None

    def findings(self) -> Iterator[Finding]:
        yield from filter(None, [self._stop])

    def _finding(self, failure: Failure) -> Finding:
        assert failure.site
        name, is_nan = type(failure.error).__name__, isinstance(failure.error, FloatingPointError)
        title = "JAX's check for NaNs and infinities failed" if is_nan else f"JAX raised {name}"
        remedy = _WITHOUT_THE_CHECK if is_nan else "Correct what the error's own text names."
        message = f"{name}: {clipped(failure.text, 400)}."
        finding = Finding(self.kind, "error", failure.site.location, title, message, remedy)
        finding.cause, finding.subject, finding.module = STOPPED, name, failure.module
        return finding


def without_explained_stop(found: list[Finding]) -> list[Finding]:
    """Another check's error, such as the NaN with its cause, says more than the traceback does."""
    others = [x for x in found if x.cause != STOPPED]
    return others if any(x.severity == "error" for x in others) else found
