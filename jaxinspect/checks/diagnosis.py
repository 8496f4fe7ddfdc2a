"""Runs every check on one recording."""

import traceback
import warnings
from collections.abc import Iterator
from contextlib import suppress

from ..execute.allowance import Allowance, OutOfTime
from ..execute.runs import Runs
from ..model import Finding
from ..model.findings import ranked
from ..model.progress import Progress
from ..replay.differences import DETERMINISTIC
from ..runtime.allocation import MAKE_ROOM, is_out_of_memory
from .bloat import Bloat
from .broadcast import Broadcasts
from .callback import CallbackFaults
from .check import Check, Evidence, Outcome, Unchecked
from .divergence import Divergence
from .donation import Donations
from .key_reuse import KeyReuse
from .leak import Leaks
from .library_retrace import LibraryRetraces
from .locations import move_to_users_line
from .loop_caps import LoopCaps
from .lost_update import LostUpdates
from .memory import MemoryFaults
from .nonfinite import Nonfinite
from .out_of_bounds import OutOfBounds
from .precision import Precision
from .retrace import Retraces
from .sentences import clipped, quoted
from .sharding import Shardings
from .sharding.drift import Drifts
from .speed.both_branches import BothBranches
from .speed.eager_loop import EagerLoops
from .speed.host_sync import HostSyncs
from .stale_value import StaleValues
from .stops import Stops, without_explained_stop
from .trace_error import TraceErrors
from .warm import WarmGradients
from .wrong_gradient import WrongGradients
from .zero_gradient import ZeroGradients
from .zero_gradient.dead import DeadGradients

CHECKS: tuple[type[Check], ...] = (
    TraceErrors,
    Leaks,
    CallbackFaults,
    Donations,
    MemoryFaults,
    Divergence,
    Nonfinite,
    Stops,
    Broadcasts,
    LostUpdates,
    Drifts,
    LoopCaps,
    Precision,
    WrongGradients,
    ZeroGradients,
    DeadGradients,
    WarmGradients,
    StaleValues,
    OutOfBounds,
    KeyReuse,
    Retraces,
    LibraryRetraces,
    Bloat,
    Shardings,
    HostSyncs,
    EagerLoops,
    BothBranches,
)
"""To add a kind of finding, add its check here. At equal severity, earlier checks rank first."""
_COSTLIEST = LoopCaps, Precision
"""They compile whole programs again, so they get the time that the others leave."""
INTERNAL_ERROR = "internal-error"


class Diagnosis:
    """Holds one instance of each check, and caches what each has returned."""

    def __init__(self, evidence: Evidence) -> None:
        self.checks = [make(evidence) for make in CHECKS]
        self._runs, self._log = evidence.runs, evidence.writer.log
        self._outcomes: dict[Check, list[Outcome]] = {}
        self._diagnosed: set[Check] = set()
        self._cut_short: set[Check] = set()

    @property
    def lacked_memory(self) -> set[Check]:
        """The checks whose replay found no room. The next diagnosis tries them again."""
        replayed = self._diagnosed | self._cut_short
        return {x for x in replayed if _for_lack_of_memory(x) in self._outcomes[x]}

    def forget(self) -> None:
        """Drop the cached outcomes, because more has been recorded."""
        self._outcomes.clear()
        self._diagnosed.clear()
        self._cut_short.clear()

    def findings(self) -> list[Finding]:
        """Return the findings that need no replay, and those of an earlier `diagnose`."""
        if waiting := [check for check in self.checks if check not in self._outcomes]:
            with self._runs.frozen():
                self._outcomes |= {check: _run(check, None) for check in waiting}
        found = [x for x in self._all_outcomes() if isinstance(x, Finding)]
        found = without_explained_stop(_without_blown_up_digits(found))
        found.sort(key=lambda x: x.kind == INTERNAL_ERROR)
        return ranked(
            [*found, *_replay_notes(self._runs), *self._time_note(), *self._memory_note()]
        )

    def diagnose(self, progress: Progress, *, may_stop_early: bool) -> list[Finding]:
        """Return all findings. The checks that finished in an earlier call do not run again.

        With `may_stop_early`, the time is limited by that of the run, unless an earlier call has
        met that limit.
        """
        is_limited = may_stop_early and not self._cut_short
        allowance = Allowance(self._log.seconds) if is_limited else Allowance()
        checks = sorted(self.checks, key=lambda x: isinstance(x, _COSTLIEST))
        finished = self._diagnosed - self.lacked_memory
        with self._runs.frozen():
            for number, check in enumerate(checks):
                if check not in finished:
                    progress(f"Checking for {check.kind}", number / len(checks))
                    self._diagnose(check, allowance, progress)
        return self.findings()

    def _diagnose(self, check: Check, allowance: Allowance, progress: Progress) -> None:
        with allowance.spending():
            self._outcomes[check] = outcomes = _run(check, progress)
        # The time that it takes to explain one fault must not hide another.
        if not any(isinstance(x, Finding) and x.is_at_least("warning") for x in outcomes):
            allowance.charge()
        self._cut_short.discard(check)
        (self._cut_short if allowance.was_short else self._diagnosed).add(check)

    def _kinds_of(self, chosen: set[Check]) -> list[str]:
        return [*dict.fromkeys(x.kind for x in self.checks if x in chosen)]

    def _time_note(self) -> Iterator[Finding]:
        if kinds := self._kinds_of(self._cut_short):
            yield Finding(
                "replay",
                "note",
                None,
                "The diagnosis stopped early",
                f"It had taken longer than the run, so the search for {quoted(kinds, 8)} faults "
                "left out some calls. They are counted as not checked.",
                "Call diagnose() on the recording again, which finishes those checks with no limit "
                "on time. For `jaxinspect run`, pass --fail-on, which does the same.",
                cause="out-of-time",
            )

    def _memory_note(self) -> Iterator[Finding]:
        if kinds := self._kinds_of(self.lacked_memory):
            yield Finding(
                "replay",
                "note",
                None,
                "The diagnosis ran out of memory",
                f"The search for {quoted(kinds, 8)} faults could not finish. Your program was not "
                "affected.",
                MAKE_ROOM,
                cause="no-room-to-replay",
            )

    def unchecked(self) -> dict[str, int]:
        return {
            x.what: x.calls for x in self._all_outcomes() if isinstance(x, Unchecked) and x.calls
        }

    def _all_outcomes(self) -> list[Outcome]:
        return [x for check in self.checks for x in self._outcomes.get(check, ())]


def _run(check: Check, progress: Progress | None) -> list[Outcome]:
    """Run one check, with a replay if `progress` is given. A crash becomes a finding too."""
    outcomes: list[Outcome] = []
    try:
        outcomes.extend(check.findings() if progress is None else check.diagnose(progress))
    except OutOfTime:
        outcomes.append(Unchecked(f"{check.kind} faults, for lack of time, in", 1))
    except Exception as error:
        if progress is not None and not outcomes:
            # Keep what needs no replay. If that crashes too, it is most likely the same crash.
            with suppress(Exception):
                outcomes.extend(check.findings())
        lacks_memory = isinstance(error, MemoryError) or is_out_of_memory(error)
        outcomes.append(
            _for_lack_of_memory(check) if lacks_memory else _internal_error(check, error)
        )
    for finding in (x for x in outcomes if isinstance(x, Finding)):
        move_to_users_line(finding)
    return outcomes


def _for_lack_of_memory(check: Check) -> Unchecked:
    return Unchecked(f"{check.kind} faults, for lack of memory, in", 1)


def _internal_error(check: Check, error: Exception) -> Finding:
    trace = "".join(traceback.format_exception(error)).rstrip()
    what = f"The {check.kind} check crashed, and may have missed something"
    warnings.warn(f"jaxinspect had an internal error. {what}.\n{trace}", RuntimeWarning, 3)
    return Finding(
        INTERNAL_ERROR,
        "error",
        None,
        f"Internal error in jaxinspect's {check.kind} check",
        clipped(f"{what}: {type(error).__name__}: {error}"),
        "This is a bug in jaxinspect, not in your program. Please report the traceback.",
        details={"traceback": trace},
        cause="crash",
        subject=check.kind,
    )


def _without_blown_up_digits(found: list[Finding]) -> list[Finding]:
    """A step that overflows after a divergence loses digits anywhere, through no line's fault."""
    diverged = (x for x in found if x.kind == Divergence.kind and x.severity == "error")
    names = {x.trace.name for x in diverged if x.trace}
    steps = {_step_of(x) for x in found if x.kind == Nonfinite.kind and _step_of(x)[0] in names}
    return [x for x in found if x.kind != Precision.kind or _step_of(x) not in steps]


def _step_of(finding: Finding) -> tuple[str | None, int | None]:
    return finding.trace.name if finding.trace else None, finding.step


def _replay_notes(runs: Runs) -> Iterator[Finding]:
    """Yield a note if checkpoints were lost, and one if a replay differed from the run."""
    if problem := runs.call_buffer.log.store.disk_problem:
        yield Finding(
            "replay",
            "note",
            None,
            "The disk has no room for checkpoints",
            f"Checkpoints could not all be written to the temporary folder: {problem}. Your "
            "program was not affected, but some of its steps may not be replayable.",
            "Set the environment variable TMPDIR to a folder with room, before Python starts.",
            cause="disk-full",
        )
    if (difference := runs.worst_difference()) and not difference.is_reordering:
        entry = difference.entry
        yield Finding(
            "replay",
            "note",
            entry.location,
            "A replay differs from the run",
            runs.caveat(),
            f"The step may not be deterministic, as on a GPU without {DETERMINISTIC}, or one of "
            "its NumPy arguments was changed while it ran.",
            trace=entry.trace,
            step=entry.number,
            cause="replay-differs",
        )
