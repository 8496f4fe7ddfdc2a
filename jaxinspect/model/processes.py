"""Where the processes of a job stand."""

from collections.abc import Iterable
from dataclasses import dataclass, field
from itertools import groupby
from typing import Literal, get_args

from .location import Location
from .tensor import Tensor

State = Literal["running", "diagnosing", "ended", "killed"]
STATES: tuple[State, ...] = get_args(State)
STALLED_AFTER_S = 5.0
SILENT_AFTER_S = 60.0
"""With no sign of life for this long, a process may be gone."""
HEARTBEAT_S = 2.0


@dataclass(eq=False, slots=True)
class SharedCall:
    """The calls of one executable whose devices belong to several processes."""

    name: str
    location: Location | None
    arguments: tuple[Tensor, ...]
    ranks: tuple[int, ...]
    """Those that must make each call."""
    count: int = 0
    """With one that has not returned."""


@dataclass(eq=False, slots=True)
class Process:
    """One rank of a job, at the moment that its recording was saved."""

    rank: int
    size: int
    """How many ranks the job has."""
    state: State
    began: float
    saved: float
    """Like `began`, in seconds since 1970 by the process's own clock."""
    calls: int = 0
    idle_s: float = 0.0
    """For at least how long it had made no call."""
    location: Location | None = None
    """The line that it was running, or whose exception ended its script."""
    inside: str = ""
    """The function that this line waited for, if not the user's, or the type of the exception."""
    shared_calls: list[SharedCall] = field(default_factory=list)
    launched: float = 0.0
    """A time before the process joined its job."""
    earlier_recordings: int = 0
    """How many it had begun before this one."""
    error: str = ""
    """The first line of the message of the exception that ended its script."""
    coordinator: str = ""
    """Where it joined its job, as `host:port`. The host may be left out."""
    has_heartbeat: bool = False
    """Whether it touches its file between saves, so that silence means that it is gone."""
    nonce: int = 0
    """Random, to tell apart those with no rank: two can begin in the same microsecond."""

    @property
    def has_ended(self) -> bool:
        return self.state in ("diagnosing", "ended")

    @property
    def has_raised(self) -> bool:
        return self.has_ended and bool(self.inside)

    @property
    def is_stalled(self) -> bool:
        return not self.has_ended and self.idle_s >= STALLED_AFTER_S

    @property
    def has_failed_alone(self) -> bool:
        return self.size == 1 and (self.has_raised or self.state == "killed")

    def may_be_rank_beside(self, launched: float, size: int) -> bool:
        """Whether it may have died before joining the job of a process that was launched then.

        A rank waits for the others, so it may have been launched long after one of them died.
        """
        return self.has_failed_alone and (self.saved >= launched or (size > 1 and not self.calls))

    def __repr__(self) -> str:
        return f"<Process {self.rank} of {self.size}, {self.state}>"


def ranks_text(ranks: Iterable[int]) -> str:
    """Such as `rank 1`, or `ranks 0, 2-7`."""
    ordered = sorted(ranks)
    runs = ([x for _, x in run] for _, run in groupby(enumerate(ordered), lambda x: x[1] - x[0]))
    parts = (f"{x[0]}-{x[-1]}" if len(x) > 2 else ", ".join(map(str, x)) for x in runs)
    return f"rank{'s' * (len(ordered) > 1)} {', '.join(parts)}"
