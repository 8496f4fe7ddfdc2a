"""Has a last word before SIGTERM or SIGHUP ends the process, even in the middle of a compile.

Python runs a handler only between two lines of the main thread. `faulthandler`'s runs at once, and
writes to a pipe, so a thread that reads the pipe can step in. Unlike `signal.set_wakeup_fd`, that
falls silent when the script installs a handler of its own.

To the script, the signals look unclaimed: many install their handler only if there is none.
"""

import ctypes
import faulthandler
import os
import signal
import threading
import time
from collections.abc import Callable
from contextlib import suppress
from functools import partial, wraps
from types import FrameType
from typing import Any

_FATAL = [getattr(signal, x) for x in ("SIGTERM", "SIGHUP") if hasattr(signal, x)]
_set_handler, _get_handler = signal.signal, signal.getsignal
_GRACE_S = 0.5
"""How long the main thread has to answer a signal itself."""
_PATIENCE_S = 60.0
"""How long it then waits for the other thread, which may need a lock that it holds."""


class FatalSignals:
    """Saves the recording before a signal kills the script.

    As without it, no `finally` block and no exit handler of the script's runs.
    """

    def __init__(self, last_words: Callable[[], object]) -> None:
        self._last_words = last_words
        self._dying = threading.Lock()
        self._pipes: dict[int, tuple[int, int]] = {}
        self._caught: set[int] = set()

    def catch(self) -> None:
        self._caught = {x for x in _FATAL if _get_handler(x) is signal.SIG_DFL}
        for number in self._caught:
            if hasattr(faulthandler, "register"):  # Not on Windows.
                self._pipes[number] = os.pipe()
            self._claim(number)
        if self._pipes:
            self._spare_forks()
        self._hide()

    def _claim(self, number: int) -> None:
        _set_handler(number, self._die)
        if number in self._pipes:
            faulthandler.register(number, self._pipes[number][1], all_threads=False, chain=True)

    def _hand_over(self, number: int, handler: Any) -> None:
        if number in self._pipes:
            faulthandler.unregister(number)
        _set_handler(number, handler)

    def _hide(self) -> None:
        @wraps(_get_handler)
        def getsignal(signalnum: int) -> Any:
            handler = _get_handler(signalnum)
            return signal.SIG_DFL if handler == self._die else handler

        @wraps(_set_handler)
        def set_handler(signalnum: int, handler: Any) -> Any:
            previous = _set_handler(signalnum, handler)  # It raises whatever it would.
            if previous == self._die:
                self._hand_over(signalnum, handler)
            if signalnum in self._caught and handler == signal.SIG_DFL:
                self._claim(signalnum)
            return signal.SIG_DFL if previous == self._die else previous

        vars(signal).update(getsignal=getsignal, signal=set_handler)

    def listen(self) -> None:
        """Start the threads. Until JAX has started its own, a script may count on having none."""
        for number, (pipe, _) in self._pipes.items():
            step_in = partial(self._step_in, number, pipe)
            threading.Thread(target=step_in, name="jaxinspect", daemon=True).start()

    def release(self) -> None:
        caught, self._caught = self._caught, set()
        for number in caught:
            if _get_handler(number) == self._die:
                self._hand_over(number, signal.SIG_DFL)

    def _spare_forks(self) -> None:
        """Keep a forked child's signals from reaching this process.

        A child shares the pipes, so its signals must wait until it has let go of them.
        """
        masks = []

        def block() -> None:
            masks.append(signal.pthread_sigmask(signal.SIG_BLOCK, _FATAL))

        def unblock() -> None:
            signal.pthread_sigmask(signal.SIG_SETMASK, masks.pop())

        os.register_at_fork(after_in_child=self.release)
        os.register_at_fork(before=block, after_in_parent=unblock, after_in_child=unblock)

    def _step_in(self, number: int, pipe: int) -> None:
        with suppress(OSError):  # The script may close every descriptor.
            if os.read(pipe, 1):
                time.sleep(_GRACE_S)
                if not self._dying.locked():
                    self._die(number, None)

    def _die(self, number: int, _: FrameType | None) -> None:
        ours = [x for x in _FATAL if _get_handler(x) == self._die]
        if number not in ours:
            return  # The script has installed a handler since.
        for each in ours:  # So that a second signal kills at once. This works on any thread.
            ctypes.pythonapi.PyOS_setsig(each, None)
        try:
            if self._dying.acquire(timeout=_PATIENCE_S):
                self._last_words()
        finally:
            signal.raise_signal(number)
