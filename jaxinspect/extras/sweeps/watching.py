"""Shows a sweep while it runs: a bar on a terminal, and the live table in a notebook."""

from contextlib import ExitStack, suppress
from typing import TYPE_CHECKING

from ...render.progress import is_on_terminal, notebook
from .board import Board

if TYPE_CHECKING:
    from ...widgets.sweep_view import SweepView


class Watcher:
    def __init__(self, board: Board, is_wanted: bool, is_foreground: bool) -> None:
        self._board, self._is_wanted, self._is_foreground = board, is_wanted, is_foreground
        self._undo = ExitStack()
        self._view: SweepView | None = None
        self._cell: object = None
        """The run of the cell that last showed the table."""

    def start(self) -> None:
        if not (self._is_wanted and self._board.slots):
            return
        with suppress(ImportError):  # A host with only JAX and NumPy can still sweep.
            if notebook() and self._is_foreground:
                self._undo.callback(self._display().display_still)
            elif notebook():
                self._display().display_still()
            elif self._is_foreground and is_on_terminal():
                from .bar import shown_bar

                self._undo.enter_context(shown_bar(self._board))

    def stop(self) -> None:
        self._undo.close()

    def show(self, text: str) -> None:
        """As a cell's result. A cell that shows the table already gets no second one."""
        from IPython.display import display

        if not (notebook() and self._board.slots):
            display({"text/plain": text}, raw=True)
        elif self._cell != _current_cell():
            self._display().display_still()

    def _display(self) -> "SweepView":
        from IPython.display import display

        from ...widgets.sweep_view import SweepView

        self._view, self._cell = self._view or SweepView(self._board), _current_cell()
        display(self._view)
        return self._view


def _current_cell() -> object:
    return notebook().get_parent().get("header", {}).get("msg_id")
