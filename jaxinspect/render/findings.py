"""Findings as text."""

from collections.abc import Sequence

from ..model import Finding


def findings_text(findings: Sequence[Finding]) -> str:
    return "\n\n".join(map(str, findings)) or "No findings."
