"""A sweep in a notebook: its live table, and under it the panel of the chosen task."""

import threading
from collections.abc import Sequence
from dataclasses import asdict
from html import escape
from traceback import format_exc
from typing import Any

import ipywidgets  # type: ignore[import-untyped]
import traitlets
from IPython.display import display

from ...model.text import printable
from ...widgets import cells
from ...widgets.base import LiveWidget
from ...widgets.panel import Panel
from ...widgets.still import new_marker
from .results import headline
from .state import SweepState, TaskSlot
from .table import table_row, table_text

_FEWEST_CHANGES = 32
_REFRESH_S = 0.3
_STILL_REFRESH_S = 5


class SweepTable(LiveWidget):
    """The live table. An update sends only `changes`, the rows that differ from `rows`."""

    heading = traitlets.Dict().tag(sync=True)
    rows: "traitlets.List[Any]" = traitlets.List().tag(sync=True)
    changes = traitlets.Dict().tag(sync=True)
    opened = traitlets.Dict().tag(sync=True)
    """The `index` of the row whose panel is below, with its `traceback` and a `note`."""

    def __init__(self, sweep: SweepState, marker: str) -> None:
        rows = [asdict(table_row(sweep, slot)) for slot in sweep.slots]
        super().__init__("sweep-widget.js", marker, rows=rows)
        self._sweep = sweep
        self._lock = threading.Lock()
        self.refresh()

    def refresh(self) -> None:
        with self._lock, self.hold_sync():
            sweep, changes = self._sweep, dict(self.changes)
            for index, slot in enumerate(sweep.slots):
                shown, state = changes.get(str(index), self.rows[index])["state"], slot.state
                if state != shown or state == "running":
                    changes[str(index)] = asdict(table_row(sweep, slot))
            if len(changes) > max(_FEWEST_CHANGES, len(self.rows) ** 0.5):
                self.rows = [changes.get(str(index), row) for index, row in enumerate(self.rows)]
                changes = {}
            self.changes = changes
            self.heading = {"name": printable(sweep.name), "summary": sweep.summary()}


class _TableAndPanel(ipywidgets.VBox):  # type: ignore[misc]
    children: Sequence[Any]

    def __init__(self, sweep: SweepState, marker: str) -> None:
        self._sweep = sweep
        self._table = SweepTable(sweep, marker)
        super().__init__([self._table])
        self._table.displayed_id = self.model_id
        self._table.on_msg(self._receive)
        threading.Thread(target=self._follow, name="jaxinspect table", daemon=True).start()

    def _follow(self) -> None:
        while self.comm is not None and not self._sweep.over.wait(_REFRESH_S):
            self._table.refresh()
        self._table.refresh()

    def _receive(self, _widget: Any, request: dict[str, Any], _buffers: Any) -> None:
        closing, index = self.children[1:], request["open"]
        self.children = [self._table]
        for panel in closing:
            panel.close()
        opened = {} if index is None else self._open(self._sweep.slots[index])
        self._table.opened = {"index": index, "ticket": request["ticket"], **opened}

    def _open(self, slot: TaskSlot) -> dict[str, str]:
        if (result := slot.result) is None:
            return {"note": "This task's panel opens when it has finished."}
        failure = result.traceback or ("" if result.error is None else headline(result.error))
        opened = {"traceback": "\n".join(map(printable, failure.rstrip().split("\n")))}
        try:
            if result.recording is None:
                return opened | {"note": "This task left no recording."}
            subject = result.recording._subject()
            if subject.log.is_empty and not subject.log.findings:
                return opened | {"note": subject.summary}
            self.children = [self._table, Panel(subject, self._table.marker)]
        except Exception as error:  # Else it goes to the kernel's log, and the table waits.
            note = f"The panel could not be opened. {headline(error)}"
            return {"note": note, "traceback": f"{opened['traceback']}\n{format_exc()}".strip()}
        return opened

    def close(self) -> None:
        if self.comm is not None:
            for widget in (*self.children, self.layout):
                widget.close()
        super().close()

    def __repr__(self) -> str:
        return "<jaxinspect sweep: run the cell to follow it>"


class SweepView:
    """Displays a sweep. Each cell gets its own widgets, which close with that cell's output."""

    def __init__(self, sweep: SweepState) -> None:
        self._sweep = sweep
        self._marker = ""

    def _ipython_display_(self) -> None:
        self._marker = new_marker()
        widget = _TableAndPanel(self._sweep, self._marker)
        cells.close_with_output(widget.close)
        display(widget)

    def display_still(self) -> None:
        """The table as text, which outlives the kernel. The live table above hides it.

        It follows a sweep that goes on in the background, so that a saved notebook has its end.
        """
        sweep, marker = self._sweep, self._marker
        if sweep.over.is_set():
            display(_still(sweep, marker), raw=True)
            return
        summary = sweep.summary()
        output = display(_still(sweep, marker), raw=True, display_id=True)

        def follow(shown: str) -> None:
            while not sweep.over.wait(_STILL_REFRESH_S):
                if (latest := sweep.summary()) != shown:
                    output.update(_still(sweep, marker), raw=True)
                    shown = latest
            output.update(_still(sweep, marker), raw=True)

        threading.Thread(
            target=follow, args=[summary], name="jaxinspect still", daemon=True
        ).start()


def _still(sweep: SweepState, marker: str) -> dict[str, str]:
    is_over = sweep.over.is_set()
    text = table_text(sweep, sweep.slots)
    if not is_over:
        text += "\nThe sweep was still running when this was written."
    # Without its kernel, the widget above leaves only "model not found".
    row = ".jp-OutputArea-child"
    dead = f"{row}:has(.jupyter-widgets):not(:has(.ji-panel)):has(~ {row} .{marker})"
    html = (
        f'<pre class="ji-still {marker}" style="white-space:pre;overflow:auto">{escape(text)}'
        f"</pre><style>{dead} {{display: none}}</style>"
    )
    return {"text/plain": text, "text/html": html}
