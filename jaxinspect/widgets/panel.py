"""The panel as a Jupyter widget."""

import uuid
from typing import Any

import anywidget
import traitlets
from IPython import get_ipython
from IPython.display import display

from ..model.collector import collector_paused
from ..render.subject import Subject
from . import assets
from .catalog import Json
from .program_data import program_data, python_data
from .report_data import drawn_graphs, pack, report_data
from .still import still_html


class Panel(anywidget.AnyWidget):
    """It comes with the first graph, and asks the kernel for each other one when it is chosen."""

    _esm = assets.script("widget.js")
    _css = assets.style()

    report = traitlets.Unicode().tag(sync=True)
    marker = traitlets.Unicode().tag(sync=True)
    """The class of the still picture that this panel replaces."""

    def __init__(self, subject: Subject, marker: str) -> None:
        with collector_paused():
            data = report_data(subject.log, [subject.main] if subject.main else [], subject.summary)
            super().__init__(report=pack(data | program_data(subject, [])), marker=marker)
        self._subject = subject
        self.on_msg(self._answer)

    def _answer(self, _widget: Any, request: dict[str, Any], _buffers: Any) -> None:
        try:
            with collector_paused():
                answer = {"data": pack(self._fetch(request["what"], request["trace"]))}
        except (
            Exception
        ) as error:  # Else it goes to the kernel's log, and the panel waits for ever.
            answer = {"error": f"{type(error).__name__}: {error}"}
        self.send(request | answer)

    def _fetch(self, what: str, number: int) -> Json:
        if what == "python":
            return python_data(self._subject, number)
        return drawn_graphs([trace for trace in self._subject.log.traces if trace.id == number])

    def __repr__(self) -> str:
        return "<jaxinspect panel: run the cell to explore it>"

    def _repr_mimebundle_(self, **options: Any) -> Any:
        data, metadata = super()._repr_mimebundle_(**options)  # type: ignore[misc]
        return data | {"text/plain": repr(self)}, metadata


def show(subject: Subject) -> None:
    """Display a still output, which outlives the kernel, then the live panel that hides it."""
    if subject.log.is_empty or not hasattr(get_ipython(), "kernel"):
        display({"text/plain": subject.text_twin}, raw=True)
        return
    marker = f"ji-{uuid.uuid4().hex}"
    html = still_html(subject.summary, subject.main, marker)
    display({"text/plain": subject.text_twin, "text/html": html}, raw=True)
    display(Panel(subject, marker))
