"""Listens to JAX for the span of one recording."""

import warnings
from collections.abc import Callable
from contextlib import ExitStack

import jax

from ..compat import fastpath, hub
from ..compat.callbacks import wait_for_calls
from ..compat.hooks import HOOKS
from ..model import Log
from . import adapters
from .caches import Caches
from .callbacks import Callbacks
from .keys import Keys
from .ledger import Ledger, Limits
from .memos import Memos
from .qjits import Qjits
from .traces import Traces


class Recorder:
    """Routes each event of `compat` to the part that records it."""

    def __init__(self, log: Log, limits: Limits) -> None:
        self._ledger = ledger = Ledger(log, limits)
        self._undo = ExitStack()
        self._fault: str | None = None
        self._missing: list[str] = []
        keys = Keys()
        traces = Traces(ledger, keys)
        callbacks = Callbacks(ledger, keys, traces)
        caches = Caches(ledger, keys, traces, callbacks)
        memos = Memos(ledger, traces)
        qjits = Qjits(ledger, keys, traces, callbacks)
        for part in (keys, traces, callbacks, caches, memos, qjits):
            self._undo.callback(part.clear)

        self.scope_opened = traces.opened
        self.scope_closed = traces.closed
        self.scope_staged = traces.staged
        self.looked_up = caches.looked_up
        self.compiled = caches.compiled
        self.dispatched: Callable[..., None] = caches.dispatched
        self.callback_bound = callbacks.bound
        self.callback_ran = callbacks.ran
        self.subcall_inlined = callbacks.subcall_inlined
        self.subcall_ran = callbacks.subcall_ran
        self.qjit_used = qjits.used
        self.memo_used = memos.used

    def start(self) -> None:
        try:
            self._missing = hub.listen(self, HOOKS | {"libraries": adapters.install}, self._undo)
            fastpath.chain()
        except BaseException:
            self._undo.close()
            raise

    def stop(self, error: BaseException | None) -> None:
        with self._undo:
            if self._ledger.log.callbacks and not isinstance(error, KeyboardInterrupt):
                hub.guarded(wait_for_calls)
            self._ledger.log.seconds = self._ledger.now()
        # Only now: where warnings are errors, one raised from a hook would change the program.
        for message in self._warnings():
            try:
                warnings.warn(message, RuntimeWarning, stacklevel=3)
            except RuntimeWarning:
                if error is None:  # Else the program's own error is the one to see.
                    raise

    def failed(self, error: Exception) -> None:
        self._fault = self._fault or f"{type(error).__name__}: {error}"

    def _warnings(self) -> list[str]:
        messages = []
        if self._missing:
            messages.append(
                f"jaxinspect could not listen for {', '.join(self._missing)} on JAX "
                f"{jax.__version__}. The rest was recorded. Upgrade jaxinspect, or use a JAX "
                "that it supports."
            )
        if self._fault:
            messages.append(
                f"jaxinspect met a fault of its own ({self._fault}). Your program was not "
                "affected, but the recording may be incomplete. Please report this."
            )
        if dropped := self._ledger.log.dropped:
            counts = ", ".join(f"{count:,} {what}" for what, count in dropped.items())
            messages.append(
                f"jaxinspect reached a limit and did not record {counts}. To keep more, raise "
                "max_traces or max_equations in jaxinspect.record()."
            )
        return messages
