"""Records a script from its own `import jax` on, and keeps the recording safe meanwhile."""

import linecache
import math
import os
import sys
import threading
import time
import traceback
from collections.abc import Callable
from contextlib import suppress
from functools import partial
from pathlib import Path

from ..model import Location, Log
from ..model.launch import launched
from ..model.processes import HEARTBEAT_S, SILENT_AFTER_S, STALLED_AFTER_S, Process, State
from ..pysource.import_watcher import ImportWatcher
from ..recording import Recording, describe_with, idle_s_in, process_in, record
from ..storage.claims import Claim
from .launch import status_of
from .signals import FatalSignals

_LOOK_EVERY_S, _SHORTEST_WAIT_S = 0.5, 2.0
_WAIT_PER_SAVE = 50
"""So that saving takes at most 2% of the time."""
_LONGEST_MESSAGE = 300


class SaveSchedule:
    """A large program is saved only every few minutes, but its hang must show sooner."""

    def __init__(self) -> None:
        self._last, self._wait = -math.inf, 0.0
        self._idle_s = self._longest_pause = 0.0
        self._is_stall_saved = False

    def is_due(self, now: float, idle_s: float) -> bool:
        if idle_s < self._idle_s:
            self._longest_pause = max(self._longest_pause, self._idle_s)
            self._is_stall_saved = False
        self._idle_s, wait = idle_s, self._wait
        if self._is_stalled:
            wait = min(wait, SILENT_AFTER_S / 2) if self._is_stall_saved else 0.0
        return now - self._last >= wait

    def add_save(self, now: float, cost_s: float) -> None:
        self._last, self._wait = now, max(_SHORTEST_WAIT_S, _WAIT_PER_SAVE * cost_s)
        self._is_stall_saved = self._is_stalled

    @property
    def _is_stalled(self) -> bool:
        """A pause like an earlier one is most likely only a long step."""
        return self._idle_s >= max(STALLED_AFTER_S, 2 * self._longest_pause)


class ScriptRecorder:
    """Records a script from the moment that it imports JAX.

    With a `claim`, it calls `save` now and then on a thread. It calls `last_words` before a signal
    kills.
    """

    def __init__(
        self,
        claim: Claim | None,
        save: Callable[[Recording], None],
        last_words: Callable[[Recording], object],
        packages: tuple[str, ...],
    ) -> None:
        self._packages = packages
        self.recording = Recording(Log(is_diagnosed=True))
        """Empty until JAX is imported."""
        self.fault: Exception | None = None
        """Why recording could not begin."""
        self.signals = FatalSignals(self._before_dying)
        self._claim, self._save, self._last_words = claim, save, last_words
        self._state: State = "running"
        self._error: BaseException | None = None
        self._launched, self._began = launched(), time.time()
        self._nonce = int.from_bytes(os.urandom(4))
        describe_with(self.recording, self._processes)
        self._pid = os.getpid()
        self._ended = threading.Event()
        self._saver = threading.Thread(target=self._keep_saving, name="jaxinspect", daemon=True)
        # Our own modules count too: one of them may be what imports JAX, and is then half run.
        self._imports = ImportWatcher(
            lambda name: name == "jax" or name.startswith("jaxinspect."), lambda _: self._begin()
        )

    @property
    def is_in_fork(self) -> bool:
        return os.getpid() != self._pid

    def start(self) -> None:
        if self._claim:
            self._claim.announce()
        self.signals.catch()
        self._imports.start()
        self._begin()

    def _begin(self) -> None:
        if "jax" not in sys.modules:
            return
        self._imports.stop()
        try:
            self.recording = record(packages=self._packages).__enter__()
        except Exception as error:  # The script's own import must succeed all the same.
            self.fault = error
            return
        describe_with(self.recording, self._processes)
        self.signals.listen()
        if self._claim:
            self._saver.start()
            beat = partial(self._keep_beating, self._claim)
            threading.Thread(target=beat, name="jaxinspect", daemon=True).start()

    def _processes(self) -> list[Process]:
        process = process_in(self.recording, self._state) or Process(
            0, 1, self._state, self._began, time.time(), launched=self._launched
        )
        process.has_heartbeat, process.nonce = True, self._nonce
        if process.has_ended and (error := self._error):
            process.location = process.location or _own_line(error)
            process.inside, process.error = type(error).__name__, _message(error)
        return [process] if process.size > 1 or self._state != "ended" or self._error else []

    def _keep_beating(self, claim: Claim) -> None:
        """On a thread of its own, since it must go on through a long save and the diagnosis."""
        while self._state not in ("ended", "killed"):
            claim.touch()
            time.sleep(HEARTBEAT_S)

    def _keep_saving(self) -> None:
        from ..runtime.ranks import is_rank_known

        schedule = SaveSchedule()
        while not self._ended.wait(_LOOK_EVERY_S):
            if not is_rank_known():  # It might write over the file of rank 0.
                continue
            if not schedule.is_due(time.monotonic(), idle_s_in(self.recording)):
                continue
            began = time.thread_time()
            with suppress(Exception):  # The last save will say what is wrong, if it still is.
                self._save(self.recording)
            schedule.add_save(time.monotonic(), time.thread_time() - began)

    def _stop_saving(self) -> None:
        self._ended.set()
        if self._saver.is_alive():
            self._saver.join()

    def stop(self, error: BaseException | None) -> None:
        self._imports.stop()
        self._stop_saving()
        self._state, self._error = "diagnosing", error if status_of(error) else None
        failure = None if isinstance(error, SystemExit) else error
        with suppress(RuntimeWarning):  # Where the script has made errors of warnings.
            self.recording.__exit__(None, failure, None)

    def finish(self) -> None:
        self._state = "ended"

    def _before_dying(self) -> None:
        self._stop_saving()
        self._state = "killed"
        self._last_words(self.recording)


def _own_line(error: BaseException) -> Location | None:
    """The innermost line outside Python's installation. It needs no JAX, which may have failed."""
    folders = sys.prefix, sys.base_prefix, Path(__file__).parents[1]
    others = ("<", *(os.path.join(x, "") for x in folders))
    for frame, line in reversed([*traceback.walk_tb(error.__traceback__)]):
        if not (file := frame.f_code.co_filename).startswith(others):
            lines = [x.rstrip("\n") for x in linecache.getlines(file)]
            return Location(file, line, frame.f_code.co_name, lines=lines)
    return None


def _message(error: BaseException) -> str:
    if isinstance(error, SystemExit) and isinstance(error.code, int):
        return f"exit status {error.code}"
    with suppress(Exception):  # Its `__str__` is the user's.
        return str(error).strip().partition("\n")[0][:_LONGEST_MESSAGE]
    return ""
