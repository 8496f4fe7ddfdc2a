"""The Python tab: each stage of a program as a module."""

import ast
import sys

from ...model.text import internal_error_text
from ...render import units
from ...render.highlight import highlight
from ...render.subject import Subject
from ..catalog import Json
from . import Report, Tab

# Writing Python takes longer than drawing, so a page does it only for programs of a readable size.
_MOST_EQUATIONS = 3000


def _data(report: Report) -> Json:
    """A page carries the Python of each stage. A widget asks for it."""
    if report.subject.source_of is None:
        return {}
    written = () if report.is_live else report.drawn
    small = [x for x in written if x.graph and len(x.graph.nodes) <= _MOST_EQUATIONS]
    return {"python": {trace.id: _python_or_error(report.subject, trace.id) for trace in small}}


def python_data(subject: Subject, number: int) -> Json:
    assert subject.source_of
    source = subject.source_of(number)
    return {
        "text": source.text,
        "runs": highlight(source.text.splitlines()),
        "lines": source.lines,
        "needs": _what_it_needs(source.text),
    }


def _what_it_needs(module: str) -> str:
    """Whether a copy of the module runs elsewhere, as a sentence."""
    packages, kept = set(), 0
    for node in ast.walk(ast.parse(module)):
        match node:
            case ast.Import(names=names):
                packages |= {x.name.partition(".")[0] for x in names}
            case ast.ImportFrom(module=str(name)):
                packages.add(name.partition(".")[0])
            case ast.Call(func=ast.Name(id="kept") | ast.Attribute(attr="kept")):
                kept += 1
    if kept and "jaxinspect" in packages:
        return (
            f"It runs only in the Python process that made it: `kept(…)` fetches "
            f"{units.count(kept, 'object')} that text cannot hold, such as a large array. "
            "To run it elsewhere, put each object in place of its call."
        )
    if "__main__" in packages:
        return "It imports from `__main__`, so it runs only beside your own definitions."
    others = sorted(packages - {"jax", "numpy", *sys.stdlib_module_names})
    if others:
        return f"A module that needs JAX and {', '.join(f'`{x}`' for x in others)}."
    return "A module that runs by itself."


def _python_or_error(subject: Subject, number: int) -> Json:
    try:
        return python_data(subject, number)
    except Exception as error:  # The rest of the page is still worth having.
        return {"error": internal_error_text("writing Python", error)}


TAB = Tab("Python", 70, _data, lambda _, data: "python" in data)
