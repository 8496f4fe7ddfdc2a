"""The live table of a sweep, as a Jupyter widget."""

import threading
from dataclasses import asdict
from typing import Any

import traitlets

from ..extras.sweeps.board import Board
from ..extras.sweeps.table import table_row
from ..model.text import printable
from .base import LiveWidget

_FEWEST_CHANGES = 32


class SweepTable(LiveWidget):
    """An update sends `changes`, the rows that differ from `rows`, so that it stays small."""

    heading = traitlets.Dict().tag(sync=True)
    rows: "traitlets.List[Any]" = traitlets.List().tag(sync=True)
    changes = traitlets.Dict().tag(sync=True)
    opened = traitlets.Dict().tag(sync=True)
    """The `index` of the row whose panel is below, with its `traceback` and a `note`."""

    def __init__(self, board: Board, marker: str) -> None:
        rows = [asdict(table_row(board, slot)) for slot in board.slots]
        super().__init__("sweep-widget.js", marker, rows=rows)
        self._board = board
        self._lock = threading.Lock()
        self.refresh()

    def refresh(self) -> None:
        with self._lock, self.hold_sync():
            board, changes = self._board, dict(self.changes)
            for index, slot in enumerate(board.slots):
                shown, state = changes.get(str(index), self.rows[index])["state"], slot.state
                if state != shown or state == "running":
                    changes[str(index)] = asdict(table_row(board, slot))
            if len(changes) > max(_FEWEST_CHANGES, len(self.rows) ** 0.5):
                self.rows = [changes.get(str(index), row) for index, row in enumerate(self.rows)]
                changes = {}
            self.changes = changes
            self.heading = {"name": printable(board.name), "summary": board.summary()}
