"""The state of a sweep. An engine writes it, and the handle and the views read it."""

import threading
import time
from array import array
from collections import Counter
from collections.abc import MutableSequence
from concurrent.futures import CancelledError
from dataclasses import dataclass, field

from ...render import units
from .results import Result, summary_of
from .tasks import Task, label_of


@dataclass(eq=False)
class TaskSlot:
    """One task, with its progress and, in the end, its result."""

    task: Task
    label: str
    began: float | None = None
    losses: MutableSequence[float] = field(default_factory=lambda: array("d"))
    result: Result | None = None

    @property
    def state(self) -> str:
        if self.result is None:
            return "waiting" if self.began is None else "running"
        if isinstance(self.result.error, CancelledError | KeyboardInterrupt):
            return "cancelled"
        return "done" if self.result.error is None else "failed"

    @property
    def seconds(self) -> float:
        """The time since the task began."""
        return 0.0 if self.began is None else time.monotonic() - self.began


class SweepState:
    """A slot for each task. Its methods may be called from any thread."""

    def __init__(self, name: str, tasks: list[Task], is_named: bool) -> None:
        self.name, self.is_named = name, is_named
        self.slots = [TaskSlot(task, label_of(task, is_named)) for task in tasks]
        self.over = threading.Event()
        """Set once every slot has its result. An engine then stops what is still running."""
        self._left = len(tasks)
        self._lock = threading.RLock()
        if not tasks:
            self.over.set()

    def begin(self, slot: TaskSlot) -> None:
        slot.began = time.monotonic()

    def finish(self, slot: TaskSlot, result: Result) -> None:
        """Store a result. The first one wins: a task that timed out may still finish later."""
        with self._lock:
            if slot.result is None:
                result.key, slot.result = slot.task.key, result
                self._left -= 1
                if not self._left:
                    self.over.set()

    def fail(self, slot: TaskSlot, error: BaseException) -> None:
        self.finish(slot, Result(error=error, run_s=slot.seconds))

    def time_out(self, slot: TaskSlot, timeout: float) -> None:
        message = f"The task did not finish within {timeout:g} s. Raise `timeout` to wait longer."
        self.fail(slot, TimeoutError(message))

    def cancel(self, how: str = "cancelled") -> None:
        with self._lock:
            for slot in self.slots:
                when = "began" if slot.began is None else "finished"
                self.fail(slot, CancelledError(f"The sweep was {how} before this task {when}."))

    def summary(self) -> str:
        states = Counter(slot.state for slot in self.slots)
        order = "done", "failed", "cancelled", "running", "waiting"
        parts = [f"{states[state]:,} {state}" for state in order if states[state]]
        if found := sum(bool(x.result and summary_of(x.result).findings) for x in self.slots):
            parts.append(f"{found:,} with findings")
        return " · ".join([units.count(len(self.slots), "task"), *parts])
