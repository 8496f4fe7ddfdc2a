"""A Python loop sends many small operations to the device, one by one."""

from collections import defaultdict
from collections.abc import Iterator

from ...model import Finding, Location
from ...model.timeline import Activity
from ...model.timings import precise
from ..check import Check
from . import costs

_FEWEST_OPERATIONS = 1000
_LONGEST_OPERATION_S = 0.002
"""Operations that take longer than this on average are bound by their work, not by their number."""
_MOST_OF_IT = 0.75


class EagerLoops(Check):
    kind = "eager-loop"

    def findings(self) -> Iterator[Finding]:
        host = costs.host_time_in(self.log)
        operations = sum(x.hits for x in self.log.internal_cache_entries if x.cache == "compile")
        if host is None or operations < _FEWEST_OPERATIONS:
            return
        each = host.by_kind("program")["eager"] / operations
        looped = [x for x in host.activities if x.kind == "eager" and x.loops]
        for outermost in _by_loop(looped, 0).values() if each <= _LONGEST_OPERATION_S else ():
            loop, inside = _innermost(outermost)
            if not costs.is_worth_a_note(seconds := _seconds(inside), host):
                continue
            message = (
                f"This Python loop runs its JAX operations eagerly, one by one, which took "
                f"{costs.cost_text(seconds, host)}. The recording has {operations:,} operations "
                f"outside jit, at about {precise(each)} each, and for small arrays nearly "
                "all of that is dispatch."
            )
            remedy = (
                "Move the loop's JAX operations into a function under `jax.jit`, and call that on "
                "each turn. If the loop needs no Python between turns, `lax.scan` or "
                "`lax.fori_loop` makes all of it one call."
            )
            slowest = max(inside, key=lambda x: x.seconds).location
            yield Finding(
                self.kind,
                "note",
                loop,
                "A loop sends many small operations one by one",
                message,
                remedy,
                related={"slowest line": slowest} if slowest and slowest != loop else {},
                cause="many-operations",
            )


def _seconds(activities: list[Activity]) -> float:
    return sum(x.seconds for x in activities)


def _by_loop(activities: list[Activity], depth: int) -> dict[Location, list[Activity]]:
    groups = defaultdict(list)
    for activity in (x for x in activities if len(x.loops) > depth):
        groups[activity.loops[depth]].append(activity)
    return groups


def _innermost(activities: list[Activity]) -> tuple[Location, list[Activity]]:
    """The innermost loop that holds most of the time of these activities, and its part of them."""
    least, depth = _MOST_OF_IT * _seconds(activities), 0
    while inner := [x for x in _by_loop(activities, depth + 1).values() if _seconds(x) > least]:
        activities, depth = inner[0], depth + 1
    return activities[0].loops[depth], activities
