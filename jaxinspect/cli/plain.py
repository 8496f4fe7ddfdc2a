"""What `--json` prints."""

import math
from collections.abc import Sequence
from typing import Any

from ..compare.result import Diff
from ..model import Finding, Location, Trace
from ..model.collectives import PlacedArray, ShardingReport, Transfer
from ..model.history import Curves
from ..model.memory import AliveArrays, Memory
from ..model.partings import ComparedRun
from ..model.roofline import Roofline
from ..recording import Recording, histories_in, log_in
from ..render import tables
from ..render.timeline import Step, Timeline

Json = dict[str, Any]

_FINDING = (
    "kind cause severity title message remedy phase count is_lower_bound step location trace "
    "details module library_lines ranks"
)
_TRACE = "id name kind parent location seconds warm error"
_ENTRY = "cache name hits miss_reason seconds warm location trace"
_PROCESS = "rank size state calls idle_s location inside error"
_CALLBACK = "name kind calls errors seconds location trace"
_COLLECTIVE = "kind axes nbytes count is_count_exact is_written location node phase"
_THROUGHPUT = "name location seconds flops nbytes flops_per_s bytes_per_s bound of_limit"
_CHANGE = "kind name detail function path count location"


def recording_data(recording: Recording) -> Json:
    log = log_in(recording)
    return {
        "findings": _findings(recording.findings),
        "summary": tables.summary(log),
        "diagnosed": log.is_diagnosed,
        "traces": [_fields(x, _TRACE) for x in log.traces],
        "cache_entries": [_fields(x, _ENTRY) for x in log.cache_entries],
        "callbacks": [_fields(x, _CALLBACK) for x in log.callbacks],
        "unchecked": log.unchecked,
        "timeline": (timeline := recording.timeline) and _timeline(timeline),
        "histories": [*map(_history, histories_in(recording))],
        "memory": [*map(_memory, recording.memory_reports)],
        "collectives": [*map(_sharding, log.sections.get(ShardingReport, ()))],
        "comparisons": [*map(_comparison, log.sections.get(ComparedRun, ()))],
        "rooflines": [_roofline(x.roofline) for x in log.profiles if x.roofline],
        "alive_arrays": (alive := recording.alive_arrays) and _alive(alive),
        "processes": [_fields(x, _PROCESS) for x in recording.processes],
        "dropped": recording.dropped,
        "versions": recording.versions,
    }


def diff_data(diff: Diff) -> Json:
    return {
        "differs": bool(diff),
        "changes": [_fields(x, _CHANGE) for x in diff.changes],
        "figures": [_fields(x, "name before after unit") for x in diff.figures],
        "not_compared": diff.not_compared,
        "new_findings": _findings(diff.new_findings),
        "resolved_findings": _findings(diff.resolved_findings),
    }


def _timeline(timeline: Timeline) -> Json:
    def breakdown(x: Timeline | Step) -> Json:
        own = _fields(x, "seconds by_kind overhead_s paused_s unattributed_s")
        return own | {"by_line": [_fields(row, "location seconds kind") for row in x.by_line]}

    steps = {"typical_step": timeline.typical_step, "slowest_step": timeline.slowest_step}
    steps_data = {name: x and _fields(x, "name number") | breakdown(x) for name, x in steps.items()}
    return breakdown(timeline) | _fields(timeline, "samples device_busy_s") | steps_data


def _memory(memory: Memory) -> Json:
    own = "name trace backend devices peak_bytes by_role by_module flops is_estimate unread notes"
    advice = [_fields(x, "location action peak_bytes flops") for x in memory.advice or ()]
    return _fields(memory, own) | {
        "by_line": [_fields(x, "name nbytes role location count module") for x in memory.by_line],
        "advice": None if memory.advice is None else advice,
    }


def _sharding(report: ShardingReport) -> Json:
    def arrays(placed: Sequence[PlacedArray]) -> list[Json]:
        texts = ({"type": str(x.type), "layout": x.layout and x.layout.text} for x in placed)
        return [_fields(x, "name nbytes") | y for x, y in zip(placed, texts, strict=True)]

    def transfer(x: Transfer) -> Json:
        sides = {"before": arrays(x.before), "after": arrays(x.after)}
        return _fields(x, "name nbytes location node phase") | sides

    rows = [
        _fields(x, _COLLECTIVE) | {"transfers": [*map(transfer, x.transfers)]}
        for x in report.collectives
    ]
    ends = {"arguments": arrays(report.arguments), "results": arrays(report.results)}
    return _fields(report, "name trace backend mesh total_bytes notes") | ends | {"rows": rows}


def _comparison(compared: ComparedRun) -> Json:
    def fields(item: object, names: str) -> Json:
        return {name: _finite(x) for name, x in _fields(item, names).items()}

    first = None
    if parting := compared.first:
        own = "cause message node location path phase step error inherited other_location"
        operands = [_fields(x, "name ours theirs") for x in parting.operands]
        first = fields(parting, own) | {"operands": operands, "lines": _plain((*parting.lines,))}
    results = [fields(x, "name error differs node") for x in compared.results]
    own = "name trace step against tolerance last_matched notes"
    return _fields(compared, own) | {"first": first, "results": results}


def _roofline(roofline: Roofline) -> Json:
    return {
        **_fields(roofline.profile, "name device trace"),
        **_fields(roofline, "flops_per_s bytes_per_s"),
        "whole": _fields(roofline.whole, _THROUGHPUT),
        "by_box": [_fields(x, _THROUGHPUT) for x in roofline.by_box],
        "by_line": [_fields(x, _THROUGHPUT) for x in roofline.by_line],
    }


def _alive(alive: AliveArrays) -> Json:
    groups = [{"type": str(x.type)} | _fields(x, "counts growth like") for x in alive.groups]
    return _fields(alive, "calls nbytes growth") | {"groups": groups}


def _history(curves: Curves) -> Json:
    """A function's curves and layers as JSON.

    JSON has no NaN or infinity, so those are text. A step that lacks a result has null.
    """
    results = {path: [*map(_finite, curve.tolist())] for path, curve in curves.results.items()}
    for path, steps in curves.gaps.items():
        for step in steps.tolist():
            results[path][step] = None
    names = ["step", "path", "activation", "gradient", "update"]
    layers = [{name: _finite(getattr(x, name)) for name in names} for x in curves.layers]
    return {
        "trace": curves.trace.id,
        "name": curves.trace.name,
        "results": results,
        "layers": layers,
    }


def _finite(value: object) -> object:
    is_unwritable = isinstance(value, complex) or (
        isinstance(value, float) and not math.isfinite(value)
    )
    return str(value) if is_unwritable else value


def _findings(findings: list[Finding]) -> list[Json]:
    return [_fields(x, _FINDING) for x in findings]


def _fields(item: object, names: str) -> Json:
    return {name: _plain(getattr(item, name)) for name in names.split()}


def _plain(value: object) -> object:
    if isinstance(value, Location):
        return _fields(value, "file line function text")
    if isinstance(value, tuple):
        return [*map(_plain, value)]
    return value.id if isinstance(value, Trace) else value
