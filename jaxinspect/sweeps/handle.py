"""A sweep under way."""

import atexit
import sys
import threading
from collections.abc import Callable
from contextlib import suppress

from ..model.text import printable
from .board import Board
from .local import start_thread
from .shapes import ResultDict, ResultList, results_of
from .table import table_text
from .watching import Watcher

Engine = Callable[[Board], None]


class Sweep:
    """What `sweep(..., wait=False)` returns. In a notebook it displays as the live table."""

    def __init__(self, board: Board, watcher: Watcher) -> None:
        self._board, self._watcher = board, watcher
        self._stopped = threading.Event()
        self._fault: Exception | None = None

    def results(self) -> ResultList | ResultDict:
        """Those that have finished, in the order of the tasks. It never waits."""
        return results_of(self._board, self._watcher)

    def done(self) -> bool:
        """Whether every task has its result."""
        return self._board.over.is_set()

    def cancel(self) -> None:
        """Stop the tasks that have not finished, and keep the others' results. It never waits."""
        self._board.cancel()

    def wait(self, timeout: float | None = None) -> ResultList | ResultDict:
        """Every result. After a `TimeoutError` or an interrupt, the sweep goes on."""
        if not self._stopped.wait(timeout) and not self.done():
            raise TimeoutError(
                f"After {timeout:g} s the sweep is at {self._board.summary()}. "
                "Call results() for those that have finished."
            )
        if self._fault and all(
            x.result and x.result.error is self._fault for x in self._board.slots
        ):
            raise self._fault
        return self.results()

    def _start(self, engine: Engine, afterwards: Callable[[], None] | None) -> None:
        def run() -> None:
            try:
                engine(self._board)
            except Exception as error:
                self._fault = error
                for slot in self._board.slots:
                    self._board.fail(slot, error)
            finally:
                if afterwards:
                    afterwards()
                atexit.unregister(self._stop)
                self._stopped.set()

        atexit.register(self._stop)
        self._watcher.start()
        start_thread(run)

    def _stop(self) -> None:
        self.cancel()
        self._stopped.wait()

    def _run_here(self, engine: Engine) -> ResultList | ResultDict:
        self._watcher.start()
        return self._in_foreground(lambda: engine(self._board))

    def _wait_or_cancel(self) -> ResultList | ResultDict:
        return self._in_foreground(self.wait, self._stop)

    def _in_foreground(
        self, work: Callable[[], object], stop: Callable[[], None] = lambda: None
    ) -> ResultList | ResultDict:
        """An interrupt is not raised again, since that would lose the results."""
        notice = ""
        try:
            work()
        except KeyboardInterrupt:
            self._board.cancel("interrupted")
            notice = f"The sweep was interrupted: {self._board.summary()}."
            with suppress(KeyboardInterrupt):  # A second one: the engine stops in its own time.
                stop()
        finally:
            self._watcher.stop()
        if notice:
            print(notice, file=sys.stderr)
        return self.results()

    def __str__(self) -> str:
        return table_text(self._board, self._board.slots)

    def __repr__(self) -> str:
        return printable(f"<Sweep of {self._board.name}: {self._board.summary()}>")

    def _ipython_display_(self) -> None:
        self._watcher.show(repr(self))
