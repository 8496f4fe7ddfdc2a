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
from .services import REQUESTS, services_data
from .still import still_html
from .worker import Worker, answer_of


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
            data |= program_data(subject, []) | services_data(subject)
            super().__init__(report=pack(data), marker=marker)
        self._subject = subject
        self._worker = Worker(self.send)
        self.on_msg(self._receive)

    def _receive(self, _widget: Any, request: Json, _buffers: Any) -> None:
        ticket, what, params = request["ticket"], request["what"], request.get("params", {})
        if what == "cancel":
            self._worker.cancel(ticket)
        elif what in ("graph", "python"):  # These need no device, so they wait for no replay.
            with collector_paused():
                self.send({"ticket": ticket} | answer_of(lambda: self._draw(what, params["trace"])))
        else:
            self._worker.start(
                ticket, lambda progress: REQUESTS[what](self._subject, params, progress)
            )

    def _draw(self, what: str, number: int) -> Json:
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
    is_blank = subject.log.is_empty and not subject.log.findings
    if is_blank or not hasattr(get_ipython(), "kernel"):
        display({"text/plain": subject.text_twin}, raw=True)
        return
    marker = f"ji-{uuid.uuid4().hex}"
    html = still_html(subject, marker)
    display({"text/plain": subject.text_twin, "text/html": html}, raw=True)
    display(Panel(subject, marker))
