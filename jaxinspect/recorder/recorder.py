"""Listens to JAX for the span of one recording."""

import traceback
import warnings
from collections.abc import Callable, Mapping
from contextlib import ExitStack
from functools import cache, partial
from typing import Any

import jax

from ..hooks import executables, fastpath, hub
from ..hooks.callbacks import wait_for_calls
from ..hooks.patches import HOOKS
from ..model import Log
from . import adapters
from .caches import Caches
from .callbacks import Callbacks
from .compiled_calls import CompiledCalls
from .journal import Journal
from .keys import Keys
from .ledger import Ledger, Limits
from .memos import Memos
from .operations import Operations
from .qjits import Qjits
from .templates import Templates
from .traces import Traces


class Recorder:
    """Routes each event of `compat` to the parts that hear it."""

    def __init__(self, log: Log, limits: Limits) -> None:
        self.ledger = ledger = Ledger(log, limits)
        self._undo = ExitStack()
        self._fault: str | None = None
        self._missing: list[str] = []
        self._hooks = HOOKS | {"libraries": adapters.install}
        keys = Keys()
        self.traces = traces = Traces(ledger, keys)
        callbacks = Callbacks(ledger, keys, traces)
        caches = Caches(ledger, keys, traces, callbacks, partial(self.hear, "resolved"))
        memos = Memos(ledger, traces)
        qjits = Qjits(ledger, keys, traces, callbacks)
        for part in (keys, traces, callbacks, caches, memos, qjits):
            self._undo.callback(part.clear)

        self.dispatched: Callable[..., None] = caches.dispatched
        self._handlers: dict[str, list[Callable[..., None]]] = {
            "scope_opened": [traces.opened],
            "scope_closed": [traces.closed],
            "scope_staged": [traces.staged],
            "looked_up": [caches.looked_up],
            "looked_up_own": [caches.looked_up_own],
            "compiled": [caches.compiled],
            "callback_bound": [callbacks.bound],
            "callback_ran": [callbacks.ran],
            "subcall_inlined": [callbacks.subcall_inlined],
            "subcall_ran": [callbacks.subcall_ran],
            "qjit_used": [qjits.used],
            "memo_used": [memos.used],
        }
        self.journal = Journal(limits, traces, caches, partial(self.hear, "looked_up"))
        self.templates = Templates(traces, caches)
        operations = Operations(self.journal, traces, ledger.sites)
        hearers = operations, CompiledCalls(self.journal, operations, ledger.sites)
        for keeper in (*hearers, self.journal, self.journal.callback_results, self.templates):
            self.attach(keeper, {})

    def attach(self, part: object, hooks: Mapping[str, hub.Installer]) -> None:
        """Have each method `on_<event>` of `part` hear that event."""
        self._hooks |= hooks
        kind: type = type(part)
        for event in _events_of(kind):
            self._handlers.setdefault(event, []).append(getattr(part, f"on_{event}"))

    def hear(self, event: str, *details: Any) -> None:
        for handler in self._handlers.get(event, ()):
            try:
                handler(*details)
            except Exception as error:
                self.failed(error)

    def start(self) -> None:
        try:
            self._missing = hub.listen(self, self._hooks, self._undo)
            fastpath.chain()
            if self.journal.budget:
                hub.guarded(executables.expose_first_donations)
        except BaseException:
            self._undo.close()
            raise

    def stop(self, error: BaseException | None) -> None:
        with self._undo:
            if self.ledger.log.callbacks and not isinstance(error, KeyboardInterrupt):
                hub.guarded(wait_for_calls)
            self.ledger.log.seconds = self.ledger.now()
            hub.quietly(self.hear, "ended", error)
        # Only now: where warnings are errors, one raised from a hook would change the program.
        for message in self._warnings():
            try:
                warnings.warn(message, RuntimeWarning, stacklevel=4)
            except RuntimeWarning:
                if error is None:  # Else the program's own error is the one to see.
                    raise

    def failed(self, error: Exception) -> None:
        self._fault = self._fault or "".join(traceback.format_exception(error)).rstrip()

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
                "jaxinspect had an internal error. Your program was not affected, but the "
                f"recording may be incomplete. Please report this.\n{self._fault}"
            )
        if dropped := self.ledger.log.dropped:
            counts = ", ".join(f"{count:,} {what}" for what, count in dropped.items())
            messages.append(
                f"jaxinspect reached a limit and did not record {counts}. To keep more, raise "
                "max_traces or max_equations in jaxinspect.record()."
            )
        return messages


@cache
def _events_of(kind: type) -> list[str]:
    return [name.removeprefix("on_") for name in dir(kind) if name.startswith("on_")]
