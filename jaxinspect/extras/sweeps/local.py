"""The engine that runs tasks in this process, one after another."""

import contextvars
import ctypes
import threading
from collections.abc import Callable
from contextlib import nullcontext, suppress
from typing import Any

from ...model.progress import Cancelled
from ...runtime import settings
from .attempt import Attempt
from .board import Board, Slot
from .tasks import Work

_POLL_S = 0.02
_GRACE_S = 0.5


class LocalEngine:
    def __init__(self, work: Work, is_waited_for: bool) -> None:
        self._work, self._timeout, self._is_waited_for = work, work.timeout, is_waited_for

    def run_here(self, board: Board) -> None:
        """On the calling thread, where only an interrupt can stop a task."""
        for slot in board.slots:
            board.begin(slot)
            with settings.restored():
                self._attempt(board, slot, threading.Event())
            if slot.result and isinstance(slot.result.error, KeyboardInterrupt):
                raise KeyboardInterrupt

    def run(self, board: Board) -> None:
        """Each task on a thread of its own, which can be given up."""
        for slot in board.slots:
            if board.over.is_set():
                return
            board.begin(slot)
            # In the background, a change of JAX's options may be the caller's own.
            with settings.restored() if self._is_waited_for else nullcontext():
                self._supervise(board, slot)

    def _supervise(self, board: Board, slot: Slot) -> None:
        has_returned = threading.Event()
        thread = start_thread(self._attempt, board, slot, has_returned)
        while slot.result is None and thread.is_alive():
            thread.join(_POLL_S)
            if self._timeout and slot.seconds > self._timeout and not has_returned.is_set():
                board.time_out(slot, self._timeout)
        if not has_returned.is_set():
            _cancel(thread)
        thread.join(_GRACE_S)

    def _attempt(self, board: Board, slot: Slot, has_returned: threading.Event) -> None:
        attempt = Attempt(self._work, slot.losses)
        attempt.run(slot.task.arguments)
        has_returned.set()
        if slot.result is None:
            board.finish(slot, attempt.result())


def start_thread(work: Callable[..., None], *args: Any) -> threading.Thread:
    """With this thread's JAX options and context variables."""
    options, context = settings.current(), contextvars.copy_context()

    def run() -> None:
        with suppress(Cancelled), settings.applied_to_thread(options):
            context.run(work, *args)

    thread = threading.Thread(target=run, name="jaxinspect sweep", daemon=True)
    thread.start()
    return thread


def _cancel(thread: threading.Thread) -> None:
    """Like an interrupt, it is raised at the thread's next line of Python."""
    if thread.is_alive() and thread.ident:
        ctypes.pythonapi.PyThreadState_SetAsyncExc(
            ctypes.c_ulong(thread.ident), ctypes.py_object(Cancelled)
        )
