"""The Memory tab: the peak of a compiled function, advice on it, and what stays alive."""

from dataclasses import replace

from ...model import Location, Trace
from ...model.memory import Advice, AliveArrays, Memory, MemoryRow, count_text, folded_rows
from ...model.progress import Progress
from ...render.memory import extra_work
from ...render.subject import RecordingKernel, Subject
from ..catalog import Json
from ..sessions import trace_of
from . import Report, Tab

_MOST_ROWS = 2000


def _data(report: Report) -> Json:
    log, kernel = report.subject.log, report.subject.kernel
    alive = kernel.alive() if isinstance(kernel, RecordingKernel) else log.sections.get(AliveArrays)
    traces = log.traces if report.can_replay else []
    return {
        "memory": {
            "reports": [*map(_memory_data, log.sections.get(Memory, ()))],
            "alive": _alive_data(alive[0]) if alive else None,
            "compilable": [x.id for x in traces if report.subject.has_stages or _is_jitted(x)],
        }
    }


def _is_jitted(trace: Trace) -> bool:
    return trace.kind == "jit" and trace.has_graph and not trace.error and trace.parent is None


def _is_shown(report: Report, data: Json) -> bool:
    return any(data["memory"].values()) and not report.subject.debugger


def _place(location: Location | None) -> Json:
    return {"at": str(location or ""), "text": location.text if location else ""}


def _row_data(row: MemoryRow) -> Json:
    names = "name", "nbytes", "role", "module", "node"
    return (
        {name: getattr(row, name) for name in names}
        | {"more": count_text(row)}
        | _place(row.location)
    )


def _memory_data(memory: Memory) -> Json:
    arguments = [x for x in memory.by_line if x.role == "arguments"]
    return {
        "trace": memory.trace and memory.trace.id,
        "name": memory.name,
        "heading": memory.heading,
        "backend": memory.backend,
        "peak": memory.peak_bytes,
        "limit": memory.limit_bytes,
        "roles": memory.by_role,
        "schedule": memory.schedule,
        "peakPoint": memory.peak_point,
        "peakAt": _place(memory.peak_location)["at"],
        "lines": [*map(_row_data, folded_rows(memory.by_line)[:_MOST_ROWS])],
        "arguments": [*map(_row_data, arguments[:_MOST_ROWS])],
        "layers": [*memory.by_module.items()][:_MOST_ROWS],
        "byNode": memory.by_node,
        "notes": memory.notes,
        "advice": [_advice_data(memory, x) for x in memory.advice or ()],
    }


def _advice_data(memory: Memory, advice: Advice) -> Json:
    figures = {"peak": advice.peak_bytes, "work": extra_work(memory, advice)}
    return {"action": advice.action, "node": advice.node, **figures, **_place(advice.location)}


def _alive_data(alive: AliveArrays) -> Json:
    groups = [
        {"type": str(x.type), "count": max(x.counts), "nbytes": max(x.counts) * x.type.nbytes}
        | {"growth": x.growth, "like": x.like}
        for x in alive.groups
    ]
    return {
        "heading": alive.heading,
        "calls": alive.calls,
        "nbytes": alive.nbytes,
        "groups": groups,
    }


def _measure(subject: Subject, params: Json, progress: Progress) -> Json:
    """With `budget` among the parameters, even as None, it gives advice too."""
    from ...compiled.memory.advice import adviser_of, memory_of
    from ...execute.runs import NotReplayableError

    assert subject.kernel is not None
    trace = trace_of(subject, params["trace"])
    progress(f"Compiling {trace.name}", None)
    try:
        program = subject.kernel.compiled_of(trace, params.get("call"))
        memory, verdict = memory_of(program), ""
        if "budget" in params:
            found = adviser_of(program).advise(params["budget"], progress)
            verdict = "" if found else str(found)
    except (NotReplayableError, ValueError) as error:
        return {"unavailable": str(error)}
    return _memory_data(replace(memory, trace=memory.trace or trace)) | {"verdict": verdict}


TAB = Tab("Memory", 70, _data, _is_shown, {"memory": _measure})
