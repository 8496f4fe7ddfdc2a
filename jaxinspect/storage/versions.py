"""Brings a file of an older format up to the newest. docs/format.md says how to add one."""

from collections.abc import Callable

from .limits import damaged
from .tables import Document

STEPS: list[Callable[[Document], Document]] = []
"""From format 1 to 2, from 2 to 3, and so on. A step spells out the names and values that it needs,
since the schema and the model will move on."""

NEWEST = 1 + len(STEPS)


def upgraded(document: Document, version: int) -> Document:
    try:
        for step in STEPS[version - 1 :]:
            document = step(document)
    except (AttributeError, LookupError, TypeError, ValueError):  # It is checked only afterwards.
        raise damaged(f"its tables are not those of format {version}") from None
    return document
