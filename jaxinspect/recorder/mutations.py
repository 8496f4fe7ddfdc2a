"""Logs what each call does to the mutable arrays that it is given, as a pure operation.

That operation takes their contents in their place, and returns the new contents after its results.
It is logged just before the call itself, and a replay of it touches none of the program's arrays.
"""

import threading
from collections.abc import Sequence
from typing import Any

from ..hooks import executables
from ..hooks.events import handles, recording_ended
from ..hooks.executables import mutated, will_mutate
from ..jaxpr.jaxprs import Jaxpr, consts_of
from ..runtime.arrays import is_ref
from .call_buffer import CallBuffer


class Mutations:
    def __init__(self, call_buffer: CallBuffer) -> None:
        self._call_buffer, self._log = call_buffer, call_buffer.log
        self._seen = -1
        """`executables.mutation_count()` after the last call that was logged."""
        self._running: dict[int, list[int]] = {}
        """By thread, the log's numbers for the arguments of the call that is running."""

    @handles(will_mutate)
    def on_will_mutate(self, args: Sequence[Any], jaxpr: Jaxpr) -> None:
        self._running.pop(threading.get_ident(), None)
        if not self._call_buffer.budget or self._log.is_shared:
            return
        if executables.mutation_count() != self._seen:  # Something that was not recorded wrote.
            self._log.forget_contents()
        self._call_buffer.flush()
        operands = [*args, *filter(is_ref, consts_of(jaxpr))]
        self._running[threading.get_ident()] = self._log.numbers_before_mutation(operands)

    @handles(mutated)
    def on_mutated(self, args: Sequence[Any], jaxpr: Jaxpr, results: Sequence[Any]) -> None:
        if (numbers := self._running.pop(threading.get_ident(), None)) is None:
            return
        references = [*filter(is_ref, (*args, *consts_of(jaxpr)))]
        counts = len(numbers), len(results) + len(references)
        if kernel := self._call_buffer.kernels.get(executables.MUTATION, {"jaxpr": jaxpr}, counts):
            self._log.add_mutation(kernel, numbers, results, references)
        self._seen = executables.mutation_count()

    @handles(recording_ended)
    def on_recording_ended(self, _: BaseException | None) -> None:
        self._log.forget_contents()
