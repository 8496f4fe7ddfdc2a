"""The summary, findings and picture that need no script, for a reopened notebook or a viewer."""

import base64
import uuid
from html import escape

from ..model.text import printable
from ..render import picture
from ..render.subject import Subject

_MOST_FINDINGS = 10
_CAPTION = (
    "This is a still picture. If the kernel that made it is still running, the live panel returns "
    "as soon as that kernel is free. Otherwise, running the cell makes a new one."
)
_WRAPPED = "white-space:pre-wrap;word-break:normal;overflow-wrap:anywhere;margin:0 0 1em"


def new_marker() -> str:
    """A class for one still output, by which its live widget hides it."""
    return f"ji-{uuid.uuid4().hex}"


def still_html(subject: Subject, marker: str) -> str:
    """The summary, findings and picture as HTML that needs no script.

    The picture is an image, which notebook viewers keep where they would strip inline SVG.
    """
    trace, findings = subject.main, subject.log.findings
    parts = [
        f"<p><b>{escape(printable(trace.name))}</b> " if trace else "<p>",
        escape(subject.summary),
        "</p>",
    ]
    parts += [
        f'<pre style="{_WRAPPED}">{escape(str(finding))}</pre>'
        for finding in findings[:_MOST_FINDINGS]
    ]
    if omitted := len(findings[_MOST_FINDINGS:]):
        parts.append(f"<p>and {omitted:,} more</p>")
    if trace and trace.graph:
        image = base64.b64encode(picture.to_svg(trace.graph).encode()).decode()
        description = escape(f"The graph of {printable(trace.name)}")
        source = f"data:image/svg+xml;base64,{image}"
        parts.append(f'<img src="{source}" alt="{description}" style="max-width:100%">')
    # Without its kernel, the widget below leaves only "model not found".
    row = ".jp-OutputArea-child"
    failed = f"{row}:has(.{marker}) + {row}:not(:has(.ji-panel, .ji-frame))"
    parts.append(f"<style>{failed} {{display: none}}</style>")
    parts.append(f"<p><small>{_CAPTION}</small></p>")
    return f'<div class="ji-still {marker}">{"".join(parts)}</div>'
