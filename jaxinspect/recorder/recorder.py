"""Listens to JAX for the span of one recording."""

import warnings
from contextlib import ExitStack
from itertools import chain

import jax

from .._jax import Feature
from ..hooks import events, executables, fastpath, patches
from ..hooks.callbacks import wait_for_calls
from ..hooks.jit_caches import looked_up
from ..hooks.replaying import inspecting
from ..model import Log
from .alive_arrays import AliveSampler
from .caches import Caches, Qjits
from .call_buffer import CallBuffer
from .callbacks import Callbacks
from .compiled_calls import CompiledCalls
from .jit_requests import JitRequests
from .keys import Keys
from .log_writer import Limits, LogWriter
from .memos import Memos
from .mutations import Mutations
from .operations import Operations
from .templates import Templates
from .timeline import TimelineRecorder
from .traces import Traces


class Recorder:
    """Installs the hooks, and subscribes the parts that write the log to their events."""

    def __init__(self, log: Log, limits: Limits) -> None:
        self.writer = writer = LogWriter(log, limits)
        self.listener = listener = events.Listener()
        self._undo = ExitStack()
        keys = Keys()
        self.traces = traces = Traces(writer, keys)
        callbacks = Callbacks(writer, keys, traces)
        caches = Caches(writer, keys, traces, callbacks, listener)
        memos = Memos(writer, traces)
        qjits = Qjits(writer, keys, traces, callbacks)
        for part in (keys, traces, callbacks, caches, memos, qjits):
            self._undo.callback(part.clear)

        self.call_buffer = call_buffer = CallBuffer(
            limits, traces, caches, listener.emitter(looked_up), writer.sites
        )
        self.templates = Templates(traces, caches)
        self.requests = JitRequests(caches, call_buffer.functions)
        self.alive = AliveSampler(caches, call_buffer)
        """Whoever owns the recorder subscribes this, last of all."""
        call_buffer.on_checkpoint = self.alive.on_checkpoint
        call_buffer.on_new_donations = listener.shortcuts.clear
        operations = Operations(call_buffer, traces, writer.sites)
        compiled_calls = CompiledCalls(call_buffer, operations, writer.sites)
        self.timeline = TimelineRecorder(writer, call_buffer, listener)
        # The later ones read what the earlier ones have made of the same event.
        for subscriber in (
            *(self.timeline, traces, caches, callbacks, qjits, memos),
            *(
                operations,
                compiled_calls,
                Mutations(call_buffer),
                call_buffer,
                call_buffer.callback_results,
                call_buffer.functions,
                self.templates,
                self.requests,
            ),
        ):
            listener.subscribe(subscriber)

    def start(self) -> None:
        try:
            events.add_listener(self.listener, self._undo)
            self.listener.unsupported |= patches.install_all(self._undo)
            fastpath.chain()
            if self.call_buffer.budget and Feature.DONATIONS not in self.listener.unsupported:
                events.guarded(executables.expose_first_donations)
            self.listener.dispatch(events.recording_started, self._undo)
        except BaseException:
            self._undo.close()
            raise

    def stop(self, error: BaseException | None) -> None:
        with self._undo:
            may_wait = not (isinstance(error, KeyboardInterrupt) or self.call_buffer.log.is_shared)
            if self.writer.log.callbacks and may_wait:
                events.guarded(wait_for_calls)
            self.writer.log.seconds = self.writer.now()
            with inspecting():
                self.listener.dispatch(events.recording_ended, error)
        # Only now: where warnings are errors, one raised from a hook would change the program.
        for message in self._warnings():
            try:
                warnings.warn(message, RuntimeWarning, stacklevel=4)
            except RuntimeWarning:
                if error is None:  # Else the program's own error is the one to see.
                    raise

    def _warnings(self) -> list[str]:
        messages = []
        if unsupported := self.listener.unsupported:
            features = ", ".join(x.value for x in unsupported)
            names = ", ".join(dict.fromkeys(chain(*unsupported.values())))
            messages.append(
                f"jaxinspect could not record {features}, since JAX {jax.__version__} lacks "
                f"{names}. Your program was not affected. Upgrade jaxinspect, or use a JAX that "
                "it supports."
            )
        if self.listener.first_error:
            messages.append(
                "jaxinspect had an internal error. Your program was not affected, but the "
                f"recording may be incomplete. Please report this.\n{self.listener.first_error}"
            )
        if dropped := self.writer.log.dropped:
            counts = ", ".join(f"{count:,} {what}" for what, count in dropped.items())
            messages.append(
                f"jaxinspect reached a limit and did not record {counts}. To keep more, raise "
                "max_traces or max_equations in jaxinspect.record()."
            )
        return messages
