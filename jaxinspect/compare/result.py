"""The `Diff` that a user holds, as text and as HTML."""

import base64
import re
from collections.abc import Sequence
from html import escape
from typing import Any

from ..model import Finding
from ..model.text import for_stdout, printable
from ..render import units
from ..render.rows import Rows, findings_text
from .changes import Change
from .comparison import Comparison
from .figures import Figure, figures_text

_MOST_CHANGES = 30
_MOST_EFFECTS = 3


class Diff:
    """What `jaxinspect.diff` found. It is false if nothing but time differs.

    It prints as a list of changes, and in a notebook it displays with the coloured graphs.
    """

    def __init__(
        self,
        comparisons: Sequence[Comparison],
        functions: Sequence[Change],
        figures: Sequence[Figure],
        new_findings: Sequence[Finding],
        resolved_findings: Sequence[Finding],
        notes: Sequence[str],
        not_compared: Sequence[str],
    ) -> None:
        self._comparisons = comparisons
        self._functions = functions
        self._notes = notes
        self.not_compared: list[str] = list(not_compared)
        """A sentence for each kind of thing that could differ unseen."""
        # A function that was traced ten times has its one change in each trace.
        self._changed: list[Comparison] = []
        seen: set[object] = set()
        for comparison in comparisons:
            if new := {_identity(x) for x in comparison.changes} - seen:
                self._changed.append(comparison)
                seen |= new
        found = [change for comparison in self._changed for change in comparison.changes]
        self.changes: list[Change] = Rows([*found, *functions], _lines)
        """The added, removed and changed boxes, arguments and functions."""
        self.figures: list[Figure] = Rows(figures, figures_text)
        """Counts, residual bytes and times, before and after."""
        self.new_findings: list[Finding] = Rows(new_findings, findings_text)
        self.resolved_findings: list[Finding] = Rows(resolved_findings, findings_text)

    def __bool__(self) -> bool:
        return bool(self.changes or self.new_findings or self.resolved_findings or self._moved)

    @property
    def _moved(self) -> list[Figure]:
        return [x for x in self.figures if x.unit != "seconds" and x.before != x.after]

    def to_svg(self) -> str:
        """Both graphs side by side, at each level where something changed."""
        from .pictures import to_svg  # It loads Graphviz, which text does not need.

        if not self._comparisons:
            raise ValueError("The two sides have no function in common, so there is no picture.")
        return to_svg(self._changed or self._comparisons[:1])

    def to_html(self) -> str:
        """The text and the picture as one self-contained page."""
        return page(self._summary(), self._html())

    def _html(self) -> str:
        from .pictures import to_svg

        picture = to_svg(self._changed, follows_theme=True) if self._changed else None
        return fragment(str(self), picture)

    def _repr_mimebundle_(self, **_: Any) -> dict[str, str]:
        return {"text/plain": str(self), "text/html": self._html()}

    def _summary(self) -> str:
        parts = [units.count(len(self.changes), "change")] if self.changes else []
        parts += [units.count(len(self.new_findings), "new finding")] if self.new_findings else []
        parts += [f"{len(self.resolved_findings):,} resolved"] if self.resolved_findings else []
        if parts or self._moved:
            return " · ".join(parts) or "Only counts differ"
        return (
            "No graph to compare"
            if self.not_compared and not self._comparisons
            else "No differences"
        )

    @for_stdout
    def __str__(self) -> str:
        parts = [self._summary(), *map(_comparison_text, self._changed), _lines(self._functions)]
        if self.not_compared:
            parts.append("\n  ".join(["Not compared", *self.not_compared]))
        parts.append(str(self.figures))
        if self.new_findings:
            parts += ["New findings", str(self.new_findings)]
        if self.resolved_findings:
            resolved = [
                f"{x.severity}: {x.title}  {x.location or ''}" for x in self.resolved_findings
            ]
            parts.append(
                "\n  ".join(["Resolved findings", *map(printable, map(str.strip, resolved))])
            )
        return "\n\n".join(filter(None, [*parts, *self._notes]))

    def __repr__(self) -> str:
        return f"<Diff: {self._summary()}>"


def _identity(change: Change) -> object:
    """A key that is equal for the same change in two traces of a function.

    Shapes are left out, as they differ from trace to trace.
    """
    detail = re.sub(r"\[[\d,]*\]", "", change.detail)
    return change.function, change.kind, change.name, change.location, detail


def _lines(changes: Sequence[Change]) -> str:
    return "\n".join(map(str, changes))


def effects_text(comparison: Comparison) -> list[str]:
    effects, lines = comparison.effects, []
    if comparison.retyped:
        lines.append(f"{units.count(comparison.retyped, 'operation')} on other types")
    lines += map(str, effects[:_MOST_EFFECTS])
    if rest := sum(x.count for x in effects[_MOST_EFFECTS:]):
        lines.append(f"… and {rest:,} more")
    return lines


def _comparison_text(comparison: Comparison) -> str:
    changes, effects = comparison.changes, effects_text(comparison)
    lines = [printable(comparison.after.graph.name), *map(str, changes[:_MOST_CHANGES])]
    lines += (
        [f"… and {len(changes) - _MOST_CHANGES:,} more"] if len(changes) > _MOST_CHANGES else []
    )
    lines += ["\n    ".join(["As a result:", *effects])] if effects else []
    return "\n  ".join(lines)


_POLICY = "default-src 'none'; style-src 'unsafe-inline'; img-src data:"
_SCHEMES = (
    ".ji-diff {color-scheme: light} .ji-page .ji-diff {color-scheme: light dark} "
    ':is([data-jp-theme-light="false"], .vscode-dark, [theme="dark"]) .ji-diff {color-scheme: dark}'
)


def fragment(text: str, picture: str | None) -> str:
    """The text and the picture as HTML.

    The picture is an image, which notebook viewers keep where they would strip inline SVG.
    """
    parts = [f'<pre style="white-space:pre-wrap">{escape(text)}</pre>']
    if picture:
        source = f"data:image/svg+xml;base64,{base64.b64encode(picture.encode()).decode()}"
        description = "The graphs before and after"
        parts.append(
            f'<style>{_SCHEMES}</style><img class="ji-diff" src="{source}" alt="{description}" '
            'style="max-width:100%;margin-top:1em">'
        )
    return f"<div>{''.join(parts)}</div>"


def page(title: str, body: str) -> str:
    return (
        '<!doctype html>\n<html lang="en"><head><meta charset="utf-8">'
        f'<meta http-equiv="Content-Security-Policy" content="{_POLICY}">'
        '<meta name="viewport" content="width=device-width, initial-scale=1">'
        '<meta name="color-scheme" content="light dark"><link rel="icon" href="data:,">'
        f"<title>{escape(title)} · jaxinspect</title></head>\n"
        f'<body class="ji-page" style="margin:24px">{body}'
        "</body></html>\n"
    )
