"""The panel as a Jupyter widget."""

from functools import partial
from typing import Any

import traitlets

from ..model.progress import Progress
from ..render.subject import Subject
from . import assets
from .base import LiveWidget
from .catalog import Json
from .page import framed_page
from .report import packed_report
from .sessions import trace_of
from .tabs import Report, request_handlers
from .tabs.graph import drawn_graphs
from .tabs.python import python_data
from .worker import Worker, answer_of, listen_for_cancels

_MOST_MEASURED = 12


class Panel(LiveWidget):
    """The live panel.

    It comes with the first graph, and asks the kernel for each other one when it is chosen.
    """

    _bulk = ("bundle", "report")

    report = traitlets.Unicode().tag(sync=True)
    has_history = traitlets.Bool().tag(sync=True)
    """Whether the kernel has answers that `report` lacks, for a page that is reloaded."""

    def __init__(self, subject: Subject, marker: str) -> None:
        report = Report(subject, [subject.main] if subject.main else [], is_live=True)
        super().__init__("widget.js", marker, report=packed_report(report))
        self._subject = subject
        self._history: Json = {"diagnosis": None, "measured": [], "layers": []}
        self._worker = Worker(self.send)
        self.on_msg(self._receive)
        listen_for_cancels()

    def _receive(self, _widget: Any, request: Json, _buffers: Any) -> None:
        ticket, what, params = request["ticket"], request["what"], request.get("params", {})
        if what == "cancel":
            self._worker.cancel(ticket)
        elif what in request_handlers():
            self._worker.start(ticket, partial(self._serve, what, params))
        else:  # These need no device, so they wait for no replay.
            self.send({"ticket": ticket} | answer_of(partial(self._look_up, what, params)))

    def _serve(self, what: str, params: Json, progress: Progress) -> Json:
        answer = request_handlers()[what](self._subject, params, progress)
        if what == "diagnose":
            self._history["diagnosis"], self.has_history = answer, True
        elif what == "layers" and "unavailable" not in answer:
            self._history["layers"], self.has_history = [*self._history["layers"], answer], True
        elif what in ("time", "profile") and "unavailable" not in answer:
            measured = [*self._history["measured"], answer][-_MOST_MEASURED:]
            self._history["measured"], self.has_history = measured, True
        return answer

    def _look_up(self, what: str, params: Json) -> Json:
        if what == "history":
            return self._history
        if what == "python":
            return python_data(self._subject, params["trace"])
        return drawn_graphs([trace_of(self._subject, params["trace"])])

    def close(self) -> None:
        if self.comm is not None:
            self._worker.cancel_all()
        super().close()

    def __repr__(self) -> str:
        return "<jaxinspect panel: run the cell to explore it>"

    def _repr_mimebundle_(self, **options: Any) -> Any:
        data, metadata = super()._repr_mimebundle_(**options)  # type: ignore[misc]
        # A front end that cannot run widgets takes the page. It then hides the still output.
        page = framed_page(self._subject, only_main=True)
        page += f"<style>:has(.ji-frame) .{self.marker} {{display: none}}</style>"
        return data | {"text/plain": repr(self), "text/html": page}, metadata


class ShadowPanel(Panel):
    """For marimo, which draws a widget in a shadow DOM that the document's styles do not reach."""

    _css = assets.style()
