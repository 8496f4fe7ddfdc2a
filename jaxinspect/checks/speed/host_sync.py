"""A loop waits for the device again and again, so the host and the device take turns."""

from collections import defaultdict
from collections.abc import Iterator
from itertools import pairwise

from ...model import Finding, Location
from ...model.timeline import HostTime, Stretch
from ...render import units
from ..check import Check
from . import costs

_FEWEST_WAITS = 10
_OVERLAPPING = ("python", "dispatch", "transfer")
"""What the host could do while the device works."""


class HostSyncs(Check):
    """The cost is what an overlap would save: the lesser of the waits and the work between them."""

    kind = "host-sync"

    def findings(self) -> Iterator[Finding]:
        if (host := costs.host_time_in(self.log)) is None:
            return
        stretches = [*host.stretches()]
        found = []
        for at, positions in _waits_in(stretches).items():
            if 1 + sum(b > a + 1 for a, b in pairwise(positions)) < _FEWEST_WAITS:
                continue
            waited = sum(_own_seconds(stretches[n]) for n in positions)
            between = [x for x in stretches[positions[0] : positions[-1]] if _could_overlap(x)]
            if costs.is_worth_a_note(min(waited, sum(map(_own_seconds, between))), host):
                found.append((waited, self._finding(host, at, waited, between)))
        yield from (x for _, x in sorted(found, key=lambda pair: -pair[0]))

    def _is_line_of_a_call(self, host: HostTime, at: Location) -> bool:
        lines = [x.location for x in host.activities if x.kind == "dispatch"]
        lines += [x.location for x in self.log.traces if x.parent is None]
        return any(x and (x.file, x.line) == (at.file, at.line) for x in lines)

    def _finding(
        self, host: HostTime, at: Location, waited: float, between: list[Stretch]
    ) -> Finding:
        by_line = defaultdict[Location | None, float](float)
        for stretch in between:
            by_line[stretch.activity.location] += _own_seconds(stretch)
        idle, busiest = sum(by_line.values()), max(by_line, key=by_line.__getitem__)
        message = (
            f"The host waits here for the device on turn after turn of a loop, for "
            f"{units.duration(waited)} in all. The device then stands idle for "
            f"{units.duration(idle)} while the host prepares its next work. If the two overlapped, "
            f"that would save up to {costs.cost_text(min(waited, idle), host)}."
        )
        remedy = (
            "Keep the value as an array and read it later: `losses.append(loss)` in the loop, and "
            "`jax.device_get(losses)` after it. If the loop needs the value, read that of the step "
            "before, or read it only every so many steps."
        )
        if self._is_line_of_a_call(host, at):
            remedy = (
                "If this line only calls the step, its library waits within the call, as "
                "`eqx.filter_jit` does. Then prepare batches on another thread, or use `jax.jit` "
                f"with `eqx.partition`. If it reads a result: {remedy[0].lower()}{remedy[1:]}"
            )
        return Finding(
            self.kind,
            "note",
            at,
            "A loop waits for the device at each step",
            message,
            remedy,
            related={"host work": busiest} if busiest and busiest != at else {},
            cause="waits-each-step",
        )


def _waits_in(stretches: list[Stretch]) -> dict[Location, list[int]]:
    """The positions of each line's waits. A call that a full queue holds up starves no device."""
    waits = defaultdict(list)
    for n, stretch in enumerate(stretches):
        activity = stretch.activity
        if activity.kind == "waiting" and activity.location and not activity.is_queued:
            waits[activity.location].append(n)
    return waits


def _own_seconds(stretch: Stretch) -> float:
    return stretch.end - stretch.start - stretch.overhead


def _could_overlap(stretch: Stretch) -> bool:
    """A loader on another thread already works while the device does."""
    activity = stretch.activity
    is_work = activity.spent_by == "program" and activity.kind in _OVERLAPPING
    return is_work and not activity.is_queued and stretch.device != "busy"
