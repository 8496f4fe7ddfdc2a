"""Brings the tables of an older format up to the newest."""

from collections.abc import Callable

from .limits import damaged
from .tables import Tables

_STEPS: dict[int, Callable[[Tables], None]] = {}
"""Under each older format, what changes its tables into those of the next."""

NEWEST = 1


def upgrade(tables: Tables, version: int) -> None:
    try:
        for older in range(version, NEWEST):
            _STEPS[older](tables)
    except (AttributeError, LookupError, TypeError):  # The tables are checked only afterwards.
        raise damaged(f"its tables are not those of format {version}") from None
