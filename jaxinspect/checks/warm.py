"""Counts the calls whose gradient was traced before the recording, where no check could watch."""

from collections.abc import Iterator

from ..recorder.entries import RecordedFunction
from .check import Check, Evidence, Unchecked
from .programs import has_backward


class WarmGradients(Check):
    kind = "zero-gradient"

    def __init__(self, evidence: Evidence) -> None:
        super().__init__(evidence)
        self._has_gradient: dict[RecordedFunction, bool] = {}

    def findings(self) -> Iterator[Unchecked]:
        every = (
            x
            for series in [*self.runs.call_buffer.functions.series.values()]
            for x in series.functions
        )
        warm = (x for x in every if x.trace.warm and self._differentiates(x))
        calls = sum(len(self.runs.steps.rows(x).steps) for x in warm)
        yield Unchecked("the derivative rules and unused parameters of", calls)

    def _differentiates(self, function: RecordedFunction) -> bool:
        if function not in self._has_gradient:
            jaxpr = function.kernel and function.kernel.jitted_jaxpr()
            self._has_gradient[function] = bool(jaxpr and has_backward(jaxpr))
        return self._has_gradient[function]
