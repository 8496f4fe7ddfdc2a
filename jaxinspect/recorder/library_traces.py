"""Decides which of a library's own traces the user should see, and names them in their words."""

import sys
import weakref
from collections.abc import Iterable, Iterator, Sequence
from itertools import takewhile
from types import CodeType
from typing import NamedTuple

from ..graph.calls import function_name, module_of
from ..hooks.active_traces import ActiveTrace
from ..hooks.tags import marks_of
from ..jaxpr import jaxprs
from ..jaxpr.bodies import walk
from ..jaxpr.jaxprs import Equation, Equations, Jaxpr
from ..model import Trace
from ..pysource.frames import Owner, frames_of, outward, owner_of, starts_staging
from ..pysource.sites import Sites
from .graphs import Graphs
from .log_writer import LogWriter


class _LibraryGradient(NamedTuple):
    trace: Trace
    equations: Equations
    outer: Sequence[CodeType]


class LibraryTraces:
    def __init__(self, writer: LogWriter, graphs: Graphs) -> None:
        self._writer, self._graphs = writer, graphs
        self._gradients = weakref.WeakKeyDictionary[ActiveTrace, _LibraryGradient]()
        """For a library's outermost trace, the first gradient that it took of the user's code."""
        self._functions: dict[str, str] = {}
        """The library's function that each name stands for."""
        self.adopted: set[Trace] = set()

    def note_gradient(self, active: ActiveTrace, trace: Trace, outer: Sequence[CodeType]) -> None:
        """Keep a library's first gradient of the user's code: it shows the model without loops."""
        outer_call = active
        while outer_call.parent:
            outer_call = outer_call.parent
        known = self._gradients.get(
            outer_call
        )  # A gradient closes twice, after each of its passes.
        if (known and known.trace is not trace) or jaxprs.is_checking_leaks():
            return
        if (equations := active.equations()) and _users_function_in(equations.eqns):
            self._gradients[outer_call] = _LibraryGradient(trace, equations, outer)

    def adopt(self, active: ActiveTrace | None, trace: Trace, jaxpr: Jaxpr) -> bool:
        """Make a trace the user's if it runs their code or trains. A loop may be shown already.

        `active` is None for one that JAX made before the recording.
        """
        writer, gradient = self._writer, self._gradients.pop(active, None) if active else None
        is_outermost = active is None or active.parent is None
        inside = writer.traces_since(trace)
        if inside and not (is_outermost and trace.kind == "jit"):
            return False
        name = _users_name_for(jaxpr, trace)
        if not (name and writer.adopt(trace)):
            return False
        self.adopted.add(trace)
        trace.name, trace.note = self._distinct_name(name, trace.name), ""
        for inner in (x for x in inside if x.parent is None and x.thread == trace.thread):
            inner.parent = trace
        if gradient and not inside and writer.adopt(model := gradient.trace):
            model.name, model.parent, model.note = name, trace, ""
            self._graphs.attach(model, gradient.equations, outer=gradient.outer)
        return True

    def _distinct_name(self, name: str, function: str) -> str:
        """One call of a library may run the same code in several programs, as to train and test."""
        outer_call = _library_function_called(self._writer.sites)
        short = " in ".join(filter(None, [name, outer_call]))
        if self._functions.setdefault(short, function) == function:
            return short
        return " in ".join(filter(None, [name, function, outer_call]))

    def clear(self) -> None:
        self._gradients.clear()


def _users_name_for(jaxpr: Jaxpr, trace: Trace) -> str | None:
    """The user's function that ran in a library's jaxpr.

    Without one, a scan goes by the layer that it repeats, and a training step by its own name.
    """
    equations = [path[-1] for path in walk(jaxpr)]
    if users_name := _users_function_in(equations):
        return users_name
    if trace.kind == "scan":
        return next(filter(None, map(module_of, _codes_in(equations))), trace.name)
    is_training = any(marks_of(x.source_info.name_stack).is_backward for x in equations)
    return trace.name if is_training else None


def _users_function_in(equations: Sequence[Equation]) -> str | None:
    """The first function of the user's that wrote any of them."""
    users = (x for x in _codes_in(equations) if owner_of(x.co_filename) is Owner.USER)
    code = next(users, None)
    return (module_of(code) or function_name(code)) if code else None


def _codes_in(equations: Iterable[Equation]) -> Iterator[CodeType]:
    """For each traceback, the code that ran within its jaxpr, outermost first."""
    for traceback in dict.fromkeys(eqn.source_info.traceback for eqn in equations):
        codes = (code for code, _ in frames_of(traceback))
        inside = takewhile(lambda code: not starts_staging(code), codes)
        yield from reversed([x for x in inside if owner_of(x.co_filename) is not Owner.JAX])


def _library_function_called(sites: Sites) -> str:
    """What the user's running line calls, such as `mcmc.run`. Empty if it has no name."""
    frames = outward(sys._getframe())
    frame = next((x for x in frames if owner_of(x.f_code.co_filename) is Owner.USER), None)
    callee = sites.at(frame.f_code, frame.f_lasti).callee if frame else ""
    return callee.removeprefix("self.").removeprefix(".")
