"""The replay behind each graph that a panel has asked the values of."""

from collections.abc import Callable
from functools import wraps
from typing import TYPE_CHECKING
from weakref import WeakKeyDictionary

from ..model import Trace
from ..model.progress import Progress
from ..render.subject import RecordingKernel, Subject
from .catalog import Json

if TYPE_CHECKING:
    from ..execute.debugger import Bookmark, Debugger
    from ..execute.runs import Run

_open: "WeakKeyDictionary[Subject, tuple[int, Debugger]]" = WeakKeyDictionary()
"""The latest replay, and its trace's id. Panels last as long as the notebook, so there is one."""
_bookmarks: "WeakKeyDictionary[Subject, dict[int, Bookmark]]" = WeakKeyDictionary()


def trace_of(subject: Subject, number: int) -> Trace:
    return next(x for x in subject.log.traces + subject.log.internal_traces if x.id == number)


def replayed(
    handle: Callable[["Debugger", Json, Progress], Json],
) -> Callable[[Subject, Json, Progress], Json]:
    """Make a request handler of a function that takes the debugger of the requested call.

    A request about a `call` of a `trace`. Where there is no such value, the answer says why.
    """

    @wraps(handle)
    def answer(subject: Subject, params: Json, progress: Progress) -> Json:
        from ..execute.frames import UnavailableError
        from ..execute.places import NotReachedError
        from ..execute.runs import NotReplayableError

        progress("Replaying", None)
        try:
            debugger = _debugger_of(subject, params["trace"], params.get("call"), progress)
            return handle(debugger, params, progress) | {"caveat": debugger._replay.run.caveat}
        except (NotReplayableError, NotReachedError, UnavailableError) as error:
            return {"unavailable": str(error).strip()}

    return answer


def run_at(subject: Subject, trace: Trace, call: int | None, progress: Progress) -> "Run":
    """The run of a call of a trace.

    With no `call`, the one that a finding is about, else the latest.
    """
    from ..execute.runs import NotReplayableError

    kernel = subject.kernel
    if kernel is None:
        raise NotReplayableError(trace.name, "a recording from a file holds no code")
    run: Run = (
        kernel.run_of(trace, call, progress)
        if isinstance(kernel, RecordingKernel)
        else kernel.run_of(trace)
    )
    if call is not None and run.trace is not trace:
        reason = f"step {call:,} ran with other types or static values than this graph has"
        raise NotReplayableError(trace.name, reason, "Choose the step again to see its own graph.")
    return run


def _debugger_of(subject: Subject, number: int, call: int | None, progress: Progress) -> "Debugger":
    from ..execute.debugger import Debugger
    from ..execute.runs import NotReplayableError

    shown, debugger = _open.get(subject, (None, None))
    if debugger and shown == number and call in (None, debugger._replay.run.number):
        return debugger
    del debugger  # Its arrays go before the next step's come.
    _close_replay()
    opened: Debugger | None = subject.debugger
    if opened is None:
        trace, bookmark = trace_of(subject, number), _bookmarks.get(subject, {}).get(number)
        run = run_at(subject, trace, call, progress)
        if not trace.graph or len(run.graph.nodes) != len(trace.graph.nodes):
            raise NotReplayableError(trace.name, "what ran is not the graph that is drawn")
        opened = Debugger(run)
        if bookmark:
            opened._go_on_from(bookmark)
    _open[subject] = number, opened
    return opened


def _close_replay() -> None:
    while _open:
        subject, (number, debugger) = _open.popitem()
        _bookmarks.setdefault(subject, {})[number] = debugger._bookmark()
        debugger._replay.forget()
