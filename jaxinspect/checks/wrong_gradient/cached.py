"""Finds the custom rules that do not run, since JAX has cached the derivative around them."""

from collections.abc import Sequence
from typing import Any
from weakref import WeakSet

from ...hooks.differentiation import Gradient, is_jaxs_own
from ...jaxpr import jaxprs
from ...jaxpr.bodies import bodies_in, bodies_of, walk
from ...jaxpr.jaxprs import Equation, Jaxpr
from ...model import Location
from ...model.primitives import CUSTOM_CALLS, TRANSPARENT
from ...pysource.sites import Sites
from ...recorder.traces import Traces
from ..locations import EqnFrames


class CachedRules:
    """Observes gradients for a `jit`, loop, branch or checkpoint from before the recording."""

    def __init__(self, traces: Traces, sites: Sites) -> None:
        self._traces, self._sites = traces, sites
        self._walked = WeakSet[Jaxpr]()
        self.locations: set[Location | None] = set()
        """Where those call a function of the user's that has a rule."""

    def operated(self, op: str, _args: Any, params: Any, _results: Any) -> None:
        for _, body in bodies_in(params) if op in TRANSPARENT else ():
            if not (is_jaxs_own(body) or body in self._walked):
                self._walked.add(body)
                calls = (x for *_, x in walk(body) if x.primitive.name in CUSTOM_CALLS)
                self.locations |= {self._line(x) for x in calls if self._is_cached_and_users(x)}

    def renamed(self, old: Any, new: Any) -> None:
        pass

    def returned(self, gradient: Gradient, results: Sequence[Any], aux: Sequence[Any]) -> None:
        pass

    def _is_cached_and_users(self, call: Equation) -> bool:
        """It goes by the lines inside, as a library's decorator may have wrapped the function."""
        (_, function), *_ = bodies_of(call)
        if is_jaxs_own(function) or jaxprs.origin_of(function) in self._traces.by_origin:
            return False
        return any(map(self._line, jaxprs.open_jaxpr(function).eqns))

    def _line(self, eqn: Equation) -> Location | None:
        return EqnFrames.of([eqn.source_info.traceback], self._sites).location
