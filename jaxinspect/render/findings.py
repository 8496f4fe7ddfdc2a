"""Findings as text."""

from collections.abc import Mapping, Sequence

from ..model import Finding
from . import units


def findings_text(findings: Sequence[Finding], unchecked: Mapping[str, int] | None = None) -> str:
    found = "\n\n".join(map(str, findings))
    if not unchecked:
        return found or "No findings."
    return (f"{found}\n\n" if found else "No findings. ") + unchecked_text(unchecked)


def unchecked_text(unchecked: Mapping[str, int]) -> str:
    parts = [f"{what} {units.count(count, 'call')}" for what, count in unchecked.items()]
    return f"Not checked: {'; '.join(parts)}." if parts else ""
