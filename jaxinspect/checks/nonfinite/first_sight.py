"""The findings for bad results whose root cause has not been searched for."""

from dataclasses import replace

import numpy as np

from ...execute.runs import NEEDS_ALL_RANKS
from ...jaxpr import jaxprs
from ...model import Finding
from ...model.findings import SEVERITIES, Severity
from ...recorder.entries import Series
from ...replay.plans import GoneError
from .given import is_reduced_from_data, may_be_given
from .report import cause_of, extent, noun_of
from .results import BadResult
from .selection import BadRuns

KIND = "nonfinite"
HANDLED = "The program masks it, or skips that step."


def severity_of(result: BadResult) -> Severity:
    """Before a replay has found its cause."""
    is_nan = np.isnan(result.number)
    if result.is_handled:
        return "note"
    if not may_be_given(result):
        return "error" if is_nan else "warning"
    return "warning" if is_nan and is_reduced_from_data(result) else "note"


def at_first_sight(result: BadResult, bad_runs: BadRuns) -> Finding:
    """Report a bad result without its root cause."""
    severity = severity_of(result)
    run, noun, value = result.run, noun_of(result.number), result.value
    node = None if value.producer is None else run.graph.nodes[value.producer]
    message = f"There is {'a' if np.isnan(result.number) else 'an'} {noun} in {result.name}"
    message += extent(result.array, result.index)
    if run.trace and result.entry.series.count > 1:
        message += f", first seen at step {run.number}"
    if result.is_handled:
        message += f". {HANDLED}"
    elif severity == "note":
        message += ". It may be intended: an input or a constant can have held it."
    else:
        message += ". An input held one too." if may_be_given(result) else "."
    finding = Finding(
        KIND,
        severity,
        run.location or (node.location if node else None),
        f"{noun[0].upper()}{noun[1:]} in {result.name}",
        message,
        NEEDS_ALL_RANKS
        if run.is_shared
        else "Press Diagnose, or call diagnose() on the recording, to find the line that made it.",
        node.phase if node else None,
        run.trace,
        node.id if node else None,
        step=run.number if run.trace else None,
        loop_steps=_first_bad_row(result),
        cause=cause_of(result.number),
        subject=result.name.subject,
    )
    bad_runs.tell(finding, result)
    return finding


def only_read(series: Series, step: int, has_nan: bool) -> Finding:
    """Report a function whose bad result was seen, but whose run was not kept."""
    function, noun = series.functions[0], "NaN" if has_nan else "infinity"
    trace, has_recovered = function.trace, series.last_good > series.last_bad
    title = f"{noun[0].upper()}{noun[1:]} in a result of `{trace.name}`"
    seen = f"There is {noun} in a result of `{trace.name}`, first seen at step {step}."
    message = f"{seen} That call's arrays were too large to keep within max_bytes."
    program = f"recording.program({trace.name!r}, step={step})"
    program += ".adjoint(with_result=True)" if trace.kind == "grad" else ""
    remedy = (
        f"Find the line with `{program}.diagnose()`, or raise max_bytes in jaxinspect.record()."
    )
    if function.kernel and function.kernel.is_shared:
        message = f"There is {noun} in this rank's shards of a result, first seen at step {step}."
        remedy = NEEDS_ALL_RANKS
    elif trace.kind in ("shard_map", "pmap") and not function.kernel:
        message = f"{seen} Without jit, the operations inside a `{trace.kind}` are not recorded."
        remedy = "Record it again under `jax.jit`, with jit enabled, to find the line."
    elif any(x.kernel and not x.kernel.held_params() for x in series.functions):
        message, remedy = f"{seen} It has no replay, because {GoneError()}.", GoneError.remedy
    # One level lower for an infinity, and one lower if later calls were finite again.
    severity = SEVERITIES[(not has_nan) + has_recovered]
    finding = Finding(KIND, severity, function.location or trace.location, title, message, remedy)
    finding.cause, finding.subject = "nan" if has_nan else "infinity", trace.name
    count = max(n for (_, is_nan), n in series.seen.copy().items() if is_nan == has_nan)
    return replace(finding, trace=trace, step=step, count=count, is_lower_bound=True)


def _first_bad_row(result: BadResult) -> dict[int, int]:
    """Read the first bad step of a scan from its stacked output, without a replay."""
    producer, graph = result.value.producer, result.run.graph
    loop = None if producer is None else graph.nodes[producer]
    if not (loop and loop.op == "scan" and result.index and result.value in loop.outputs):
        return {}
    if loop.outputs.index(result.value) < len(loop.bodies[0].carries):
        return {}
    is_bad = ~np.isfinite(result.array).reshape(len(result.array), -1).all(1)
    eqn = jaxprs.open_jaxpr(result.run.jaxpr).eqns[graph.body.nodes.index(loop)]
    return {loop.id: int(np.argmax(is_bad[::-1] if eqn.params["reverse"] else is_bad))}
