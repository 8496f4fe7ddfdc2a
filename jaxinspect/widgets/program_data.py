"""What the panel shows of a program alone: its stages, and their Python."""

from collections.abc import Sequence

from ..model import Trace
from ..render.highlight import highlight
from ..render.subject import Subject
from .catalog import Json

# Writing Python takes longer than drawing, so a page does it only for programs of a readable size.
_MOST_EQUATIONS = 3000


def program_data(subject: Subject, written: Sequence[Trace]) -> Json:
    """The Python of the stages `written` is included."""
    if subject.source_of is None:
        return {"isProgram": subject.is_program}
    small = [x for x in written if x.graph and len(x.graph.nodes) <= _MOST_EQUATIONS]
    return {
        "isProgram": True,
        "python": {trace.id: _python_or_error(subject, trace.id) for trace in small},
    }


def python_data(subject: Subject, number: int) -> Json:
    assert subject.source_of
    source = subject.source_of(number)
    return {"text": source.text, "runs": highlight(source.text.splitlines()), "lines": source.lines}


def _python_or_error(subject: Subject, number: int) -> Json:
    try:
        return python_data(subject, number)
    except Exception as error:  # The rest of the page is still worth having.
        return {"error": f"{type(error).__name__}: {error}"}
