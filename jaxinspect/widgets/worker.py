"""Does a panel's long work off the kernel's own thread, which stays free to hear a cancel."""

import threading
import time
import traceback
import weakref
from collections.abc import Callable
from typing import Any

from IPython import get_ipython

from ..model.progress import Cancelled, Progress
from .catalog import Json, pack

_INTERVAL_S = 0.1
# One job at a time in the process: timings want an idle device, and replays share their caches.
_TURN = threading.Lock()
_workers: "weakref.WeakValueDictionary[str, Worker]" = weakref.WeakValueDictionary()
"""The worker of each open ticket."""


def answer_of(work: Callable[[], Json]) -> Json:
    try:
        return {"data": pack(work())}
    except Exception as error:  # Else it goes to the kernel's log, and the panel waits for ever.
        return {"error": f"{type(error).__name__}: {error}", "traceback": traceback.format_exc()}


def listen_for_cancels() -> None:
    """Receive cancels on ipykernel's control thread, which does not wait for a running cell."""
    kernel = getattr(get_ipython(), "kernel", None)
    getattr(kernel, "control_handlers", {})["jaxinspect_cancel"] = _cancel_on_control_thread


def _cancel_on_control_thread(_stream: Any, _identities: Any, message: Json) -> None:
    ticket = message["content"]["ticket"]
    if worker := _workers.get(ticket):
        worker.cancel(ticket)


class Worker:
    def __init__(self, send: Callable[[Json], None]) -> None:
        self._send = send
        self._wanted: set[str] = set()

    def start(self, ticket: str, work: Callable[[Progress], Json]) -> None:
        self._wanted.add(ticket)
        _workers[ticket] = self
        threading.Thread(
            target=self._run, args=(ticket, work), name="jaxinspect panel", daemon=True
        ).start()

    def cancel(self, ticket: str) -> None:
        """Stop a request when it next reports progress."""
        self._wanted.discard(ticket)

    def cancel_all(self) -> None:
        self._wanted.clear()

    def _run(self, ticket: str, work: Callable[[Progress], Json]) -> None:
        due = 0.0
        said: set[str] = set()

        def progress(doing: str, fraction: float | None) -> None:
            nonlocal due
            if ticket not in self._wanted:
                raise Cancelled
            if doing not in said or time.monotonic() >= due:
                due = time.monotonic() + _INTERVAL_S
                said.add(doing)
                self._send({"ticket": ticket, "progress": [doing, fraction]})

        try:
            with _TURN:
                if ticket in self._wanted:
                    self._send({"ticket": ticket} | answer_of(lambda: work(progress)))
        except Cancelled:
            pass  # The panel has stopped listening.
        finally:
            self._wanted.discard(ticket)
            _workers.pop(ticket, None)
