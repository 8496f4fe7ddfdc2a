"""A sweep under way, as its user holds it."""

from ...model.text import for_stdout, printable
from .runner import Runner
from .shapes import Results
from .table import table_text


class Sweep:
    """What `sweep(..., wait=False)` returns. In a notebook it displays as the live table."""

    def __init__(self, runner: Runner) -> None:
        self._runner, self._board = runner, runner.board

    def results(self) -> Results:
        """Those that have finished, in the order of the tasks. It never waits."""
        return self._runner.results()

    def done(self) -> bool:
        """Whether every task has its result."""
        return self._board.over.is_set()

    def cancel(self) -> None:
        """Stop the tasks that have not finished, and keep the others' results. It never waits."""
        self._board.cancel()

    def wait(self, timeout: float | None = None) -> Results:
        """Every result. After a `TimeoutError` or an interrupt, the sweep goes on."""
        self._runner.wait(timeout)
        return self.results()

    @for_stdout
    def __str__(self) -> str:
        return table_text(self._board, self._board.slots)

    def __repr__(self) -> str:
        return printable(f"<Sweep of {self._board.name}: {self._board.summary()}>")

    def _ipython_display_(self) -> None:
        self._runner.watcher.show(repr(self))
