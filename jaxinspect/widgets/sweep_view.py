"""A sweep in a notebook: its live table, and under it the panel of the chosen task."""

import threading
from collections.abc import Sequence
from html import escape
from typing import Any

import ipywidgets  # type: ignore[import-untyped]
from IPython.display import display

from ..extras.sweeps.board import Board, Slot
from ..extras.sweeps.results import headline
from ..extras.sweeps.table import table_text
from ..model.text import printable
from . import cells
from .panel import Panel
from .still import new_marker
from .sweep_table import SweepTable

_REFRESH_S = 0.3
_STILL_REFRESH_S = 5


class _TableAndPanel(ipywidgets.VBox):  # type: ignore[misc]
    children: Sequence[Any]

    def __init__(self, board: Board, marker: str) -> None:
        self._board = board
        self._table = SweepTable(board, marker)
        super().__init__([self._table])
        self._table.displayed_id = self.model_id
        self._table.on_msg(self._receive)
        threading.Thread(target=self._follow, name="jaxinspect table", daemon=True).start()

    def _follow(self) -> None:
        while self.comm is not None and not self._board.over.wait(_REFRESH_S):
            self._table.refresh()
        self._table.refresh()

    def _receive(self, _widget: Any, request: dict[str, Any], _buffers: Any) -> None:
        closing, index = self.children[1:], request["open"]
        self.children = [self._table]
        for panel in closing:
            panel.close()
        opened = {} if index is None else self._open(self._board.slots[index])
        self._table.opened = {"index": index, "ticket": request["ticket"], **opened}

    def _open(self, slot: Slot) -> dict[str, str]:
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
            return opened | {"note": f"The panel could not be opened. {headline(error)}"}
        return opened

    def close(self) -> None:
        if self.comm is not None:
            for widget in (*self.children, self.layout):
                widget.close()
        super().close()

    def __repr__(self) -> str:
        return "<jaxinspect sweep: run the cell to follow it>"


class SweepView:
    """Each cell that displays it gets widgets of its own, which go with that cell's output."""

    def __init__(self, board: Board) -> None:
        self._board = board
        self._marker = ""

    def _ipython_display_(self) -> None:
        self._marker = new_marker()
        widget = _TableAndPanel(self._board, self._marker)
        cells.close_with_output(widget.close)
        display(widget)

    def display_still(self) -> None:
        """The table as text, which outlives the kernel. The live table above hides it.

        It follows a sweep that goes on in the background, so that a saved notebook has its end.
        """
        board, marker = self._board, self._marker
        if board.over.is_set():
            display(_still(board, marker), raw=True)
            return
        summary = board.summary()
        output = display(_still(board, marker), raw=True, display_id=True)

        def follow(shown: str) -> None:
            while not board.over.wait(_STILL_REFRESH_S):
                if (latest := board.summary()) != shown:
                    output.update(_still(board, marker), raw=True)
                    shown = latest
            output.update(_still(board, marker), raw=True)

        threading.Thread(
            target=follow, args=[summary], name="jaxinspect still", daemon=True
        ).start()


def _still(board: Board, marker: str) -> dict[str, str]:
    is_over = board.over.is_set()
    text = table_text(board, board.slots)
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
