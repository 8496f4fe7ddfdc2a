"""Drives an engine, on the caller's thread or on one of its own."""

import atexit
import sys
import threading
from collections.abc import Callable
from contextlib import suppress

from .board import Board
from .local import start_thread
from .shapes import Results, results_of
from .watching import Watcher

Engine = Callable[[Board], None]


class Runner:
    def __init__(self, board: Board, watcher: Watcher) -> None:
        self.board, self.watcher = board, watcher
        self._stopped = threading.Event()
        self._fault: Exception | None = None

    def results(self) -> Results:
        return results_of(self.board, self.watcher)

    def run_here(self, engine: Engine) -> Results:
        self.watcher.start()
        return self._in_foreground(lambda: engine(self.board))

    def start(self, engine: Engine, afterwards: Callable[[], None] | None) -> None:
        def run() -> None:
            try:
                engine(self.board)
            except Exception as error:
                self._fault = error
                for slot in self.board.slots:
                    self.board.fail(slot, error)
            finally:
                if afterwards:
                    afterwards()
                atexit.unregister(self._stop)
                self._stopped.set()

        atexit.register(self._stop)
        self.watcher.start()
        start_thread(run)

    def wait(self, timeout: float | None = None) -> None:
        """It raises the engine's own fault, if that kept every task from running."""
        if not self._stopped.wait(timeout) and not self.board.over.is_set():
            raise TimeoutError(
                f"After {timeout:g} s the sweep is at {self.board.summary()}. "
                "Call results() for those that have finished."
            )
        errors = (slot.result and slot.result.error for slot in self.board.slots)
        if self._fault and all(error is self._fault for error in errors):
            raise self._fault

    def wait_or_cancel(self) -> Results:
        return self._in_foreground(self.wait, self._stop)

    def _stop(self) -> None:
        self.board.cancel()
        self._stopped.wait()

    def _in_foreground(
        self, work: Callable[[], None], stop: Callable[[], None] = lambda: None
    ) -> Results:
        """An interrupt is not raised again, since that would lose the results."""
        notice = ""
        try:
            work()
        except KeyboardInterrupt:
            self.board.cancel("interrupted")
            notice = f"The sweep was interrupted: {self.board.summary()}."
            with suppress(KeyboardInterrupt):  # A second one: the engine stops in its own time.
                stop()
        finally:
            self.watcher.stop()
        if notice:
            print(notice, file=sys.stderr)
        return self.results()
