"""The replay behind each graph that a panel has asked the values of."""

from collections.abc import Callable
from functools import wraps
from typing import TYPE_CHECKING
from weakref import WeakKeyDictionary

from ..model import Trace
from ..model.progress import Progress
from ..render.subject import Subject
from .catalog import Json

if TYPE_CHECKING:
    from ..execute.debugger import Debugger

_debuggers: "WeakKeyDictionary[Subject, dict[int, Debugger]]" = WeakKeyDictionary()


def trace_of(subject: Subject, number: int) -> Trace:
    return next(x for x in subject.log.traces + subject.log.internal_traces if x.id == number)


def replayed(
    handle: Callable[["Debugger", Json, Progress], Json],
) -> Callable[[Subject, Json, Progress], Json]:
    """A request about one trace's run. Where there is no such value, the answer says why."""

    @wraps(handle)
    def answer(subject: Subject, params: Json, progress: Progress) -> Json:
        from ..execute.frames import UnavailableError
        from ..execute.places import NotReachedError
        from ..execute.runs import NotReplayableError

        progress("Replaying", None)
        try:
            return handle(_debugger_of(subject, params["trace"]), params, progress)
        except (NotReplayableError, NotReachedError, UnavailableError) as error:
            return {"unavailable": str(error).strip()}

    return answer


def _debugger_of(subject: Subject, number: int) -> "Debugger":
    from ..execute.debugger import Debugger
    from ..execute.runs import NotReplayableError

    known = _debuggers.setdefault(subject, {})
    if subject.debugger:
        known[number] = subject.debugger
    else:
        trace = trace_of(subject, number)
        if subject.kernel is None:
            raise NotReplayableError(trace.name, "a recording from a file holds no code")
        run = subject.kernel.run_of(trace)
        # A diagnosis may have chosen another call since.
        if number not in known or known[number]._replay.run.number != run.number:
            if not trace.graph or len(run.graph.nodes) != len(trace.graph.nodes):
                raise NotReplayableError(trace.name, "what ran is not the graph that is drawn")
            known[number] = Debugger(run)
    # Panels stay for as long as the notebook, so only one replay at a time keeps its arrays.
    for debuggers in _debuggers.values():
        for other in debuggers.values():
            if other is not known[number]:
                other._replay.forget()
    return known[number]
