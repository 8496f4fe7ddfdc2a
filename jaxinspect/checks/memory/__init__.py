"""A program runs out of memory, or a loop saves most of its peak for the backward pass."""

from collections.abc import Iterator
from functools import cache, partial

from ...execute import allowance
from ...hooks.active_traces import ActiveTrace
from ...hooks.events import handles, recording_ended
from ...hooks.jit_caches import Compilation, compiled
from ...model.progress import Progress
from ...runtime.allocation import is_outside_the_pool
from ..check import Evidence, Outcome, Unchecked
from ..exceptions import ErrorCheck, Failure, LazyFinding
from .exhaustion import Exhaustion, LargePrograms, explained, outside_the_pool
from .loops import eager_loop_notes, loop_note, may_save_much


class MemoryFaults(ErrorCheck):
    kind = "memory"

    def __init__(self, evidence: Evidence) -> None:
        super().__init__(evidence)
        self._alive = evidence.alive
        self._large = LargePrograms(self.compiled)

    @handles(compiled)
    def on_compiled(self, request: Compilation) -> None:
        self._large.add(request, self.sites)

    @handles(recording_ended)
    def on_recording_ended(self, error: BaseException | None) -> None:
        super().on_recording_ended(error)
        self._large.clear()

    def explain(self, failure: Failure, active: ActiveTrace | None) -> LazyFinding:
        location = failure.site.location if failure.site else None
        if is_outside_the_pool(failure.text):
            return cache(partial(outside_the_pool, location))
        exhaustion = Exhaustion.of(failure.text, location, self._large, self._alive.held_now())
        return cache(partial(explained, exhaustion))

    def findings(self) -> Iterator[Outcome]:
        yield from filter(None, [self.fatal()])
        yield from self.caught()

    def diagnose(self, progress: Progress) -> Iterator[Outcome]:
        found = [*self.findings()]
        yield from found
        told = {getattr(x, "location", None) for x in found}
        notes, lost = [*eager_loop_notes(self.log.traces)], 0
        for trace, program in self.compiled.all():
            if program is None or program.jaxpr is None:
                lost += not trace.graph or may_save_much(trace.graph)
                continue
            try:
                notes += filter(None, [loop_note(trace, program, allowance.checking(progress))])
            except allowance.OutOfTime:
                lost += 1
        yield from (x for x in notes if x.location not in told)
        yield Unchecked("the memory of", lost)
