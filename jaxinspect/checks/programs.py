"""The programs that a recording ran, for checks that read structure and need no values."""

from collections.abc import Callable, Iterator, Sequence
from typing import Any, Generic

from ..execute.runs import Run, Runs
from ..hooks import tags
from ..jaxpr.bodies import bodies_of, walk
from ..jaxpr.dataflow import Fact, ForwardAnalysis
from ..jaxpr.jaxprs import Equation, Jaxpr
from ..pysource.sites import Sites
from ..recorder.entries import RecordedOperation
from .locations import EqnFrames

EAGER_ADDITIONS = frozenset({"add", "sub", "subtract"})
"""The names of the operations that add or subtract outside jit."""
Screen = Callable[[Any, Sequence[tuple[int, ...]]], bool]
"""Takes a primitive and the shapes of its operands."""


def distinct_runs(runs: Runs, screen: Screen) -> Iterator[Run]:
    """A run of each program that holds an equation which passes `screen`, at any depth.

    Building a run costs far more than screening its operations, so few should pass.
    """
    passed: dict[int, bool] = {}
    seen = set()

    def passes(operation: RecordedOperation) -> bool:
        bodies = [body for _, body in bodies_of(operation)]
        for body in (x for x in bodies if id(x) not in passed):
            passed[id(body)] = any(
                screen(eqn.primitive, [getattr(x.aval, "shape", ()) for x in eqn.invars])
                for *_, eqn in walk(body)
            )
        shapes = [getattr(x, "shape", ()) for x in operation.args]
        return screen(operation.primitive, shapes) or any(passed[id(body)] for body in bodies)

    for entry in runs.steps.kept:
        found = [x for x in entry.operations if passes(x)]
        key = frozenset(id(x.params) if entry.is_call else x.source.traceback for x in found)
        if found and key not in seen:
            seen.add(key)
            yield runs.run_of(entry)


def has_backward(jaxpr: Jaxpr) -> bool:
    return any(tags.marks_of(x[-1].source_info.name_stack).is_backward for x in walk(jaxpr))


class LocatingAnalysis(ForwardAnalysis[Fact], Generic[Fact]):
    """An analysis of every equation that knows which equations enclose the current one."""

    visits_unreached = True

    def __init__(self, sites: Sites) -> None:
        self.sites = sites
        self.path: list[Equation] = []
        """The outermost first, and the current equation last."""

    def apply(self, eqn: Equation, operands: Sequence[Fact]) -> Sequence[Fact]:
        self.path.append(eqn)
        results = super().apply(eqn, operands)
        self.path.pop()
        return results

    def frames_of(self, path: Sequence[Equation]) -> EqnFrames:
        return EqnFrames.of([eqn.source_info.traceback for eqn in reversed(path)], self.sites)
