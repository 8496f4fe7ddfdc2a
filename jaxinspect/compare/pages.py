"""A comparison as HTML, for a notebook or a file."""

import base64
from html import escape

_POLICY = "default-src 'none'; style-src 'unsafe-inline'; img-src data:"
_SCHEMES = (
    ".ji-diff {color-scheme: light} .ji-page .ji-diff {color-scheme: light dark} "
    ':is([data-jp-theme-light="false"], .vscode-dark, [theme="dark"]) .ji-diff {color-scheme: dark}'
)


def fragment(text: str, picture: str | None) -> str:
    """The picture is an image, which notebook viewers keep where they would strip inline SVG."""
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
