"""The summary and picture that need no script, for a reopened notebook or a page without one."""

import base64
from html import escape

from ..model import Trace
from ..render import picture, units


def still_html(summary: str, trace: Trace | None, marker: str) -> str:
    """The picture is an image, which notebook viewers keep where they would strip inline SVG."""
    parts = [
        f"<p><b>{escape(units.printable(trace.name))}</b> " if trace else "<p>",
        escape(summary),
        "</p>",
    ]
    if trace and trace.graph:
        image = base64.b64encode(picture.to_svg(trace.graph).encode()).decode()
        description = escape(f"The graph of {units.printable(trace.name)}")
        parts.append(
            f'<img src="data:image/svg+xml;base64,{image}" alt="{description}" style="max-width:100%">'
        )
    return f'<div class="ji-still {marker}">{"".join(parts)}</div>'
