"""The Findings tab, and its Diagnose button."""

from ...model import Finding, Log
from ...model.progress import Progress
from ...render import tables
from ...render.rows import unchecked_text
from ...render.subject import Subject
from ..catalog import Catalog, Json
from . import Report, Tab

_MOST_FINDINGS = 200


def _data(report: Report) -> Json:
    log = report.subject.log
    return {"diagnosis": _diagnosis(log, log.findings)}


def _is_shown(report: Report, _data: Json) -> bool:
    subject = report.subject
    can_have_any = not subject.is_program or report.can_replay or bool(subject.log.findings)
    return can_have_any and not subject.debugger


def _diagnose(subject: Subject, _params: Json, progress: Progress) -> Json:
    if subject.kernel is None:
        raise ValueError("A recording from a file holds no arrays to replay.")
    findings = subject.kernel.diagnose(progress)
    summary = subject.summary if subject.is_program else tables.summary(subject.log)
    is_complete = all(x.cause != "no-room-to-replay" for x in findings)
    return _diagnosis(subject.log, findings) | {"isComplete": is_complete, "summary": summary}


def _diagnosis(log: Log, findings: list[Finding]) -> Json:
    catalog = Catalog()
    return {
        "findings": [_finding(finding, catalog) for finding in findings[:_MOST_FINDINGS]],
        "omitted": len(findings[_MOST_FINDINGS:]),
        "unchecked": unchecked_text(log.unchecked),
        "isComplete": log.is_diagnosed,
        **catalog.tables(),
    }


def _finding(finding: Finding, catalog: Catalog) -> Json:
    return {
        "kind": finding.kind,
        "severity": finding.severity,
        "title": finding.title + finding.on_ranks,
        "ranks": finding.ranks,
        "message": finding.message,
        "remedy": finding.remedy,
        "phase": finding.phase,
        "count": finding.count,
        "isLowerBound": finding.is_lower_bound,
        "step": finding.step,
        "loopSteps": finding.loop_steps,
        "at": catalog.place(finding.location),
        "trace": finding.trace and finding.trace.id,
        "node": finding.node,
        "path": finding.path,
        "module": finding.module,
        "libraryLines": [catalog.place(at) for at in finding.library_lines],
        "details": list(finding.details.items()),
        "related": [[part, catalog.place(at)] for part, at in finding.related.items()],
    }


TAB = Tab("Findings", 10, _data, _is_shown, {"diagnose": _diagnose})
