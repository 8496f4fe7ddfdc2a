"""Runs a sweep in this process, shows its progress, and collects its results."""

import atexit
import contextvars
import ctypes
import math
import sys
import threading
import time
from collections.abc import Callable, Hashable
from contextlib import ExitStack, nullcontext, suppress
from typing import TYPE_CHECKING, Any

from ...model.progress import Cancelled
from ...model.text import for_stdout
from ...render.progress import is_on_terminal, notebook
from ...runtime import settings
from .attempt import Attempt, warm_up
from .results import Result
from .state import SweepState, TaskSlot
from .table import table_text
from .tasks import SharedWork

if TYPE_CHECKING:
    from .widget import SweepView

Engine = Callable[[SweepState], None]
_POLL_S = 0.02
_GRACE_S = 0.5


class ProgressDisplay:
    """Shows a running sweep: a bar on a terminal, or the live table in a notebook."""

    def __init__(self, sweep: SweepState, is_wanted: bool, is_foreground: bool) -> None:
        self._sweep, self._is_wanted, self._is_foreground = sweep, is_wanted, is_foreground
        self._undo = ExitStack()
        self._view: SweepView | None = None
        self._cell: object = None
        """The id of the cell execution that last showed the table."""

    def start(self) -> None:
        if not (self._is_wanted and self._sweep.slots):
            return
        with suppress(ImportError):  # A host with only JAX and NumPy can still sweep.
            if notebook() and self._is_foreground:
                self._undo.callback(self._display().display_still)
            elif notebook():
                self._display().display_still()
            elif self._is_foreground and is_on_terminal():
                from .bar import shown_bar

                self._undo.enter_context(shown_bar(self._sweep))

    def stop(self) -> None:
        self._undo.close()

    def show(self, text: str) -> None:
        """Display the table as a cell's result, unless that cell shows it already."""
        from IPython.display import display

        if not (notebook() and self._sweep.slots):
            display({"text/plain": text}, raw=True)
        elif self._cell != _current_cell():
            self._display().display_still()

    def _display(self) -> "SweepView":
        from IPython.display import display

        from .widget import SweepView

        self._view, self._cell = self._view or SweepView(self._sweep), _current_cell()
        display(self._view)
        return self._view


def _current_cell() -> object:
    return notebook().get_parent().get("header", {}).get("msg_id")


class _PrintsAsTable:
    """Makes a list or a dict of results print as the sweep's table."""

    _sweep: SweepState
    _progress_display: ProgressDisplay

    def _held(self) -> list[Result]:
        raise NotImplementedError

    @for_stdout
    def __str__(self) -> str:
        slots = {id(slot.result): slot for slot in self._sweep.slots}
        return table_text(self._sweep, [slots[id(x)] for x in self._held() if id(x) in slots])

    def _ipython_display_(self) -> None:
        self._progress_display.show(str(self))


class ResultList(_PrintsAsTable, list[Result]):
    def _held(self) -> list[Result]:
        return self

    def __reduce__(self) -> tuple[Any, ...]:
        return list, (list(self),)


class ResultDict(_PrintsAsTable, dict[Hashable, Result]):
    def _held(self) -> list[Result]:
        return list(self.values())

    def __reduce__(self) -> tuple[Any, ...]:
        return dict, (dict(self),)


Results = ResultList | ResultDict


def results_of(sweep: SweepState, progress_display: ProgressDisplay) -> Results:
    finished = [slot.result for slot in sweep.slots if slot.result]
    results = ResultDict({x.key: x for x in finished}) if sweep.is_named else ResultList(finished)
    results._sweep, results._progress_display = sweep, progress_display
    return results


class Runner:
    """Drives an engine, on the caller's thread or in the background."""

    def __init__(self, sweep: SweepState, progress_display: ProgressDisplay) -> None:
        self.sweep, self.progress_display = sweep, progress_display
        self._stopped = threading.Event()
        self._engine_error: Exception | None = None

    def results(self) -> Results:
        return results_of(self.sweep, self.progress_display)

    def run_here(self, engine: Engine) -> Results:
        self.progress_display.start()
        return self._in_foreground(lambda: engine(self.sweep))

    def start(self, engine: Engine, afterwards: Callable[[], None] | None) -> None:
        def run() -> None:
            try:
                engine(self.sweep)
            except Exception as error:
                self._engine_error = error
                for slot in self.sweep.slots:
                    self.sweep.fail(slot, error)
            finally:
                if afterwards:
                    afterwards()
                atexit.unregister(self._stop)
                self._stopped.set()

        atexit.register(self._stop)
        self.progress_display.start()
        start_thread(run)

    def wait(self, timeout: float | None = None) -> None:
        """Wait for the engine. Raise its error if that kept every task from running."""
        if not _wait_for(self._stopped, timeout) and not self.sweep.over.is_set():
            raise TimeoutError(
                f"After {timeout:g} s the sweep is at {self.sweep.summary()}. "
                "Call results() for those that have finished."
            )
        errors = (slot.result and slot.result.error for slot in self.sweep.slots)
        if self._engine_error and all(error is self._engine_error for error in errors):
            raise self._engine_error

    def wait_or_cancel(self) -> Results:
        return self._in_foreground(self.wait, self._stop)

    def _stop(self) -> None:
        self.sweep.cancel()
        _wait_for(self._stopped)

    def _in_foreground(
        self, work: Callable[[], None], stop: Callable[[], None] = lambda: None
    ) -> Results:
        """Run `work`. On an interrupt, cancel the rest and return the results so far."""
        notice = ""
        try:
            work()
        except KeyboardInterrupt:
            self.sweep.cancel("interrupted")
            notice = f"The sweep was interrupted: {self.sweep.summary()}."
            with suppress(KeyboardInterrupt):  # A second one: the engine stops in its own time.
                stop()
        finally:
            self.progress_display.stop()
        if notice:
            print(notice, file=sys.stderr)
        return self.results()


class LocalEngine:
    """Runs tasks in this process, one after another."""

    def __init__(self, work: SharedWork, is_waited_for: bool) -> None:
        self._work, self._timeout, self._is_waited_for = work, work.timeout, is_waited_for

    def run_here(self, sweep: SweepState) -> None:
        """Run the tasks on the calling thread, where only an interrupt can stop one."""
        for slot in sweep.slots:
            sweep.begin(slot)
            with settings.restored():
                self._attempt(sweep, slot, threading.Event())
            if slot.result and isinstance(slot.result.error, KeyboardInterrupt):
                raise KeyboardInterrupt

    def run(self, sweep: SweepState) -> None:
        """Run each task on a thread of its own, which can be abandoned at a timeout."""
        warm_up()
        for slot in sweep.slots:
            if sweep.over.is_set():
                return
            sweep.begin(slot)
            # In the background, a change of JAX's options may be the caller's own.
            with settings.restored() if self._is_waited_for else nullcontext():
                self._supervise(sweep, slot)

    def _supervise(self, sweep: SweepState, slot: TaskSlot) -> None:
        has_returned = threading.Event()
        thread = start_thread(self._attempt, sweep, slot, has_returned)
        while slot.result is None and thread.is_alive():
            thread.join(_POLL_S)
            if self._timeout and slot.seconds > self._timeout and not has_returned.is_set():
                sweep.time_out(slot, self._timeout)
        if not has_returned.is_set():
            _cancel(thread)
        thread.join(_GRACE_S)

    def _attempt(self, sweep: SweepState, slot: TaskSlot, has_returned: threading.Event) -> None:
        attempt = Attempt(self._work, slot.losses)
        attempt.run(slot.task.arguments)
        has_returned.set()
        if slot.result is None:
            sweep.finish(slot, attempt.result())


def start_thread(work: Callable[..., None], *args: Any) -> threading.Thread:
    """Start a daemon thread that inherits this one's JAX options and context variables."""
    options, context = settings.current(), contextvars.copy_context()

    def run() -> None:
        with suppress(Cancelled), settings.applied_to_thread(options):
            context.run(work, *args)

    thread = threading.Thread(target=run, name="jaxinspect sweep", daemon=True)
    thread.start()
    return thread


def _wait_for(event: threading.Event, timeout: float | None = None) -> bool:
    """`event.wait`, in short turns: one long wait can sleep through an interrupt."""
    end = math.inf if timeout is None else time.monotonic() + timeout
    while not event.wait(min(end - time.monotonic(), _POLL_S)):
        if time.monotonic() >= end:
            return False
    return True


def _cancel(thread: threading.Thread) -> None:
    """Raise `Cancelled` in a thread, at its next line of Python."""
    if thread.is_alive() and thread.ident:
        ctypes.pythonapi.PyThreadState_SetAsyncExc(
            ctypes.c_ulong(thread.ident), ctypes.py_object(Cancelled)
        )
