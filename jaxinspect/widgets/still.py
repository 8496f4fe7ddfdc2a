"""The summary and picture that need no script, for a reopened notebook or a page without one."""

import base64
from html import escape

from ..model import Trace
from ..model.text import printable
from ..render import picture


def still_html(summary: str, trace: Trace | None, marker: str) -> str:
    """The picture is an image, which notebook viewers keep where they would strip inline SVG."""
    parts = [
        f"<p><b>{escape(printable(trace.name))}</b> " if trace else "<p>",
        escape(summary),
        "</p>",
    ]
    if trace and trace.graph:
        image = base64.b64encode(picture.to_svg(trace.graph).encode()).decode()
        description = escape(f"The graph of {printable(trace.name)}")
        source = f"data:image/svg+xml;base64,{image}"
        parts.append(f'<img src="{source}" alt="{description}" style="max-width:100%">')
    # Without its kernel, the widget below leaves only "model not found".
    row = ".jp-OutputArea-child"
    parts.append(
        f"<style>{row}:has(.{marker}) + {row}:not(:has(.ji-panel)) {{display: none}}</style>"
    )
    parts.append("<p><small>Run the cell to explore this in the live panel.</small></p>")
    return f'<div class="ji-still {marker}">{"".join(parts)}</div>'
