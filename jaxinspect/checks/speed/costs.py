"""Decides when a loss of time is worth a note, and words it."""

from ...model import Log
from ...model.timeline import HostTime
from ...render import units

LEAST_SECONDS = 0.1
LEAST_SHARE = 0.1


def host_time_in(log: Log) -> HostTime | None:
    return next(iter(log.sections.get(HostTime, ())), None)


def program_seconds(host: HostTime) -> float:
    """About what the run would have taken without jaxinspect and debuggers."""
    return host.seconds_of("program")


def is_worth_a_note(seconds: float, host: HostTime) -> bool:
    return seconds >= max(LEAST_SECONDS, LEAST_SHARE * program_seconds(host))


def cost_text(seconds: float, host: HostTime) -> str:
    share = units.percent(seconds, program_seconds(host))
    return f"{units.duration(seconds)}, or {share} of the program's time"
