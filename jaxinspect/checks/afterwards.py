"""What can be said of an exception in code that was not recorded, and what a recording adds."""

from ..model import Finding
from ..pysource.sites import Sites
from .exceptions import failures_behind
from .sentences import clipped

_A_RECORDING_ADDS = {
    "trace-error": "which argument each value comes from, and the graph up to the error",
    "leak": "the variable that holds the tracer, and the line that stored it",
    "donation": "the call that donated the array",
    "callback": "the callback's arguments in the call that failed, and its own traceback",
    "runtime-check": "the line of the check itself, and how often it failed",
    "memory": "the largest arrays of the program by line, and what else was alive",
}
_IN_GENERAL = "the step, the line and the values behind it"


def as_told_afterwards(error: BaseException, explained: list[Finding]) -> list[Finding]:
    """The findings for an exception, with a note on their limits. None unless it met JAX."""
    failure, *causes = failures_behind(error, Sites())
    has_met_jax = any(x.has_met_jax for x in (failure, *causes))
    if not (explained or (has_met_jax and isinstance(error, Exception))):
        return []
    at, name = failure.site.location if failure.site else None, type(error).__name__
    remedy = "Put `%%jaxinspect` on the cell, and run it again."
    added = _A_RECORDING_ADDS.get(explained[0].kind if explained else "", _IN_GENERAL)
    if not explained:
        message = f"{name}: {clipped(failure.text, 400)}."
        title = f"JAX raised {name}" if failure.has_met_jax else f"An error in JAX led to {name}"
        explained = [Finding("unrecorded", "error", at, title, message, remedy)]
        explained[0].cause = "unexplained"
    message = (
        "The cell was not recorded, so nothing else in it was checked. "
        f"A recorded run would add {added}."
    )
    note = Finding("unrecorded", "note", None, "This is from the traceback alone", message, remedy)
    note.cause = "traceback-only"
    return [*explained, note]
