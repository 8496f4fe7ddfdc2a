"""Learns whether a call of NumPy computes, or waits for an array of JAX's."""

from ...pysource.sampling import Sample
from .backlog import Backlog
from .readings import Reading, Work

MOSTLY = 0.75
_BRIEF_S, _LATE_S, _ENOUGH_S = 0.005, 0.001, 0.02
_HURRIED_EACH, _MOST_HURRIED = 200, 600


class Conversions:
    """The thread's CPU time tells, but only between two samples that are all within the call.

    NumPy mostly keeps the GIL while it waits, so that a sample comes only once the device is idle.
    For a list of arrays it does not, and samples go on while the device is busy.
    """

    def __init__(self) -> None:
        self._seen: dict[Reading, tuple[float, float]] = {}
        """For how long each call was watched, and for how much of that it may have waited."""
        self._before: Reading | None = None
        self._hurried = self._hurry_until = 0

    def add(self, reading: Reading, backlog: Backlog, sample: Sample) -> None:
        before, self._before = self._before, reading
        if reading.work is not Work.CONVERTING or sample.on_cpu is None:
            return
        is_busy = backlog >= Backlog.ONE
        if reading not in self._seen:
            if not is_busy and sample.held_up < _LATE_S:
                return
            self._seen[reading] = 0.0, 0.0
            self._hurry_until = min(self._hurried + _HURRIED_EACH, _MOST_HURRIED)
        was_held = sample.held_up > MOSTLY * sample.elapsed
        if was_held or (reading == before and sample.elapsed < _BRIEF_S):
            seconds, idle = self._seen[reading]
            idle += sample.elapsed - sample.on_cpu if was_held or is_busy else 0.0
            self._seen[reading] = seconds + sample.elapsed, idle

    def hurry(self) -> bool:
        """Whether the next sample should come quickly, since a call is still in doubt."""
        is_wanted = self._hurried < self._hurry_until and any(
            seconds < _ENOUGH_S for seconds, _ in self._seen.values()
        )
        self._hurried += is_wanted
        return is_wanted

    def is_waiting(self, reading: Reading) -> bool:
        seconds, idle = self._seen.get(reading, (0.0, 0.0))
        return idle > MOSTLY * seconds
