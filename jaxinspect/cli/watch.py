"""Records a script from its own `import jax` on, and keeps the recording safe meanwhile."""

import math
import os
import sys
import threading
import time
from collections.abc import Callable
from contextlib import suppress

from ..model import Log
from ..model.processes import SILENT_AFTER_S, STALLED_AFTER_S
from ..pysource.import_watcher import ImportWatcher
from ..recording import Recording, idle_s_in, record, set_state
from .signals import FatalSignals

_LOOK_EVERY_S, _SHORTEST_WAIT_S = 0.5, 2.0
_WAIT_PER_SAVE = 50
"""So that saving takes at most 2% of the time."""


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

    `save` is called now and then on a thread, and `last_words` before a signal kills.
    """

    def __init__(
        self,
        save: Callable[[Recording], None] | None,
        last_words: Callable[[Recording], object],
        packages: tuple[str, ...],
    ) -> None:
        self._packages = packages
        self.recording = Recording(Log(is_diagnosed=True))
        """Empty until JAX is imported."""
        self.fault: Exception | None = None
        """Why recording could not begin."""
        self.signals = FatalSignals(self._before_dying)
        self._save, self._last_words = save, last_words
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
        self.signals.listen()
        if self._save:
            self._saver.start()

    def _keep_saving(self) -> None:
        from ..runtime.ranks import is_rank_known

        schedule = SaveSchedule()
        while self._save and not self._ended.wait(_LOOK_EVERY_S):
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
        failure = None if isinstance(error, SystemExit) else error
        with suppress(RuntimeWarning):  # Where the script has made errors of warnings.
            self.recording.__exit__(None, failure, None)

    def _before_dying(self) -> None:
        self._stop_saving()
        set_state(self.recording, "killed")
        self._last_words(self.recording)
