"""The panel as a Jupyter widget."""

import uuid
from typing import Any

import anywidget
import traitlets
from IPython import get_ipython
from IPython.display import display

from ..model import Log
from ..render import tables
from . import assets
from .report_data import drawn_graphs, pack, report_data
from .still import still_html


class Panel(anywidget.AnyWidget):
    """It comes with the first graph, and asks the kernel for each other one when it is chosen."""

    _esm = assets.script("widget.js")
    _css = assets.style()

    report = traitlets.Unicode().tag(sync=True)
    marker = traitlets.Unicode().tag(sync=True)
    """The class of the still picture that this panel replaces."""

    def __init__(self, log: Log, summary: str, marker: str) -> None:
        main = tables.main_trace(log)
        super().__init__(
            report=pack(report_data(log, [main] if main else [], summary)), marker=marker
        )
        self._traces = {trace.id: trace for trace in log.traces}
        self.on_msg(self._answer)

    def _answer(self, _widget: Any, request: dict[str, Any], _buffers: Any) -> None:
        number = request["trace"]
        try:
            self.send({"trace": number, "data": pack(drawn_graphs([self._traces[number]]))})
        except (
            Exception
        ) as error:  # Left alone, it would go to the kernel's log, and the panel would wait.
            self.send({"trace": number, "error": f"{type(error).__name__}: {error}"})

    def __repr__(self) -> str:
        return "<jaxinspect panel: run the cell to explore it>"

    def _repr_mimebundle_(self, **options: Any) -> Any:
        data, metadata = super()._repr_mimebundle_(**options)  # type: ignore[misc]
        return data | {"text/plain": repr(self)}, metadata


def show(log: Log, text_twin: str, summary: str) -> None:
    """Display a still output, which outlives the kernel, then the live panel that hides it."""
    if log.is_empty or not hasattr(get_ipython(), "kernel"):
        display({"text/plain": text_twin}, raw=True)
        return
    marker = f"ji-{uuid.uuid4().hex}"
    html = still_html(summary, tables.main_trace(log), marker)
    display({"text/plain": text_twin, "text/html": html}, raw=True)
    display(Panel(log, summary, marker))
