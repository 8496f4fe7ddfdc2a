"""The Compare tab: where two runs part, the error of each node, and both values of one."""

import math

from ...model.partings import ComparedRun, Parting
from ...model.progress import Progress
from ...render.numbers import json_number
from ...render.partings import error_text, extent, verdict
from ...render.subject import Subject
from ..catalog import Json
from ..values import array_data
from . import Report, Tab

_MOST_COMPARISONS = 8
_MOST_RESULTS = 200


def _data(report: Report) -> Json:
    subject = report.subject
    compared = subject.log.sections.get(ComparedRun, [])[-_MOST_COMPARISONS:]
    data: Json = {"comparisons": [*map(_comparison_data, compared)]}
    data["hasComparedValues"] = report.is_live and subject.comparison is not None
    return data | ({"firstTab": "Compare"} if subject.comparison else {})


def _comparison_data(compared: ComparedRun) -> Json:
    graph = compared.trace.graph if compared.trace else None
    nodes = graph.nodes if graph else []
    points = [
        [x.id, json_number(compared.errors[x.id]), x.phase, f"{x.op} at {x.location or '?'}"]
        for x in nodes
        if not math.isnan(compared.errors.get(x.id, math.nan))
    ]
    # Those that differ come first, and then the largest errors.
    ranked = sorted(compared.results, key=lambda x: (not x.differs, -x.error if x.error > 0 else 0))
    rows = compared.results if compared.last_matched else ranked
    return {
        "trace": compared.trace.id if compared.trace else None,
        "step": compared.step,
        "verdict": verdict(compared),
        "extent": extent(compared),
        "against": compared.against,
        "tolerance": compared.tolerance,
        "first": compared.first and _parting_data(compared.first),
        "points": points,
        "results": [[x.name, error_text(x.error), x.differs, x.node] for x in rows[:_MOST_RESULTS]],
        "omitted": len(rows[_MOST_RESULTS:]),
        "notes": compared.notes,
    }


def _parting_data(parting: Parting) -> Json:
    lines = [*parting.lines, *filter(None, [parting.other_location])]
    return {
        "node": parting.node,
        "where": parting.where,
        "text": parting.location.text if parting.location else "",
        "message": parting.message,
        "loopSteps": parting.loop_steps,
        "operands": [[x.name, x.ours, x.theirs] for x in parting.operands],
        "lines": [[f"{x}" if x in parting.lines else f"Other side, {x}", x.text] for x in lines],
    }


def _values(subject: Subject, params: Json, progress: Progress) -> Json:
    """A node's result on both sides, and their difference, at the element that differs most."""
    from ...numerics import errors

    progress("Evaluating both sides", None)
    steps = {int(loop): int(step) for loop, step in params.get("steps", {}).items()}
    try:
        ours, theirs = subject.comparison.values_of(params["node"], steps)
    except LookupError as error:
        return {"unavailable": str(error)}
    a, b = errors.on_host(ours), None if theirs is None else errors.on_host(theirs)
    if not a.size:
        return {"unavailable": "This operation gives no numbers."}
    if b is None or a.shape != b.shape:
        return {"arrays": [array_data(a, [])], "error": "The other side has no such value."}
    index = list(errors.worst_index(a, b))
    return {
        "arrays": [array_data(x, index[:-2]) for x in (a, b, errors.difference(a, b))],
        "error": f"Relative error {error_text(errors.error_of(ours, theirs))}"
        + (f", most at {index}." if index and not (a == b).all() else "."),
    }


TAB = Tab("Compare", 55, _data, lambda _, data: bool(data["comparisons"]), {"compared": _values})
