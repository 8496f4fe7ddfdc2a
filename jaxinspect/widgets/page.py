"""The panel as one self-contained HTML page."""

from dataclasses import replace
from html import escape

from ..model import Trace
from ..model.text import printable
from ..render.subject import Subject
from . import assets
from .report import packed_report
from .tabs import Report

_MOST_GRAPHS = 200
_MOST_EQUATIONS = 200_000
_POLICY = "default-src 'none'; style-src 'unsafe-inline'; script-src 'unsafe-inline'; img-src data:"


def page_html(subject: Subject) -> str:
    head = f'<style>{assets.style()}</style></head>\n<body class="ji-page">'
    return _document(subject, _chosen_graphs(subject), head, assets.script("page.js"))


def framed_page(subject: Subject, *, only_main: bool = False) -> str:
    """The page as an element, for a notebook that cannot run widgets."""
    subject = replace(subject, kernel=None, debugger=None)
    drawn = [*filter(None, [subject.main])] if only_main else _chosen_graphs(subject)
    head = f'</head>\n<body class="ji-page" data-bundle="{assets.bundle("page.js")}">'
    page = escape(_document(subject, drawn, head, assets.script("framed.js")))
    return (
        f'<iframe class="ji-frame" title="jaxinspect" sandbox="allow-scripts allow-downloads" '
        f'style="width:100%;height:560px;border:1px solid #8884" srcdoc="{page}"></iframe>'
    )


def _document(subject: Subject, drawn: list[Trace], middle: str, script: str) -> str:
    """`middle` ends the head and begins the body."""
    report = packed_report(Report(subject, drawn, is_live=False))
    title = f"{printable(drawn[0].name)} · jaxinspect" if drawn else "jaxinspect"
    return (
        '<!doctype html>\n<html lang="en"><head><meta charset="utf-8">'
        f'<meta http-equiv="Content-Security-Policy" content="{_POLICY}">'
        '<meta name="viewport" content="width=device-width, initial-scale=1">'
        f'<title>{escape(title)}</title><link rel="icon" href="data:,">{middle}'
        f'<div id="jaxinspect" data-report="{report}">'
        f"<pre>{escape(subject.text_twin)}</pre></div>\n"
        f'<script type="module">{script}</script></body></html>\n'
    )


def _chosen_graphs(subject: Subject) -> list[Trace]:
    """The traces whose graphs a page carries: those at fault first, then outer ones."""
    log, main = subject.log, subject.main
    at_fault = {finding.trace for finding in log.findings}
    others = [x for x in log.traces if x.has_graph and x is not main]
    others.sort(key=lambda x: (x not in at_fault, x.depth))
    chosen, equations = [], 0
    for trace in [main, *others][:_MOST_GRAPHS] if main else []:
        if equations > _MOST_EQUATIONS:
            break
        chosen.append(trace)
        equations += len(trace.graph.nodes) if trace.graph else 0
    return chosen
