"""The text twins of the Traces, Caches and Callbacks tabs, and the summary above them."""

from collections import Counter
from collections.abc import Mapping, Sequence

from ..model import CacheEntry, Callback, Location, Log, Tensor, Trace
from ..model.log import NEWER_SECTIONS
from ..model.processes import Process
from ..model.text import printable
from ..model.timeline import HostTime
from . import units
from .processes import job_summary, process_rows

NO_JAX = "jaxinspect saw no JAX activity: nothing was traced, compiled or called."
_MOST_ROWS = 60
_MOST_ARGUMENTS = 3
_FEWEST_SAMPLES = 5


def _dropped_text(what: str, number: int) -> str:
    if what == NEWER_SECTIONS:
        return f"{units.count(number, 'section')} that only a newer jaxinspect can read"
    return f"{number:,} {what} not recorded"


def summary(log: Log, *, is_brief: bool = False) -> str:
    if log.is_empty and not log.findings:
        return NO_JAX
    traced = sum(not trace.warm for trace in log.traces)
    compiles, hits = compiles_in(log), sum(x.hits for x in _executables_in(log))
    parts = [units.count(traced, "trace"), units.count(len(compiles), "compile")]
    if compiles:
        parts[-1] += f", {units.duration(sum(x.seconds for x in compiles))}"
    parts.append(units.count(hits, "cache hit"))
    if log.callbacks:
        parts.append(units.count(sum(x.calls for x in log.callbacks), "callback call"))
    if not (log.traces or log.cache_entries or log.callbacks):
        parts = ["None of your functions was traced"]
    if log.is_empty and any(x.kind == "unrecorded" for x in log.findings):
        parts = ["The last exception, of a cell that was not recorded"]
    parts += job_summary(log.processes)
    parts += [] if is_brief else filter(None, [_library_text(log), _persistent_text(log)])
    parts += [faults] if (faults := _faults(log)) else []
    parts += [_dropped_text(what, number) for what, number in log.dropped.items()]
    leads = filter(None, map(largest_part, log.sections.get(HostTime, ())))
    return " · ".join(parts if is_brief else [*leads, *parts])


def largest_part(host: HostTime) -> str:
    """The kind of work that took the program longest. Empty if too few samples were taken."""
    kind, seconds = max(host.by_kind("program").items(), key=lambda item: item[1])
    if host.samples < _FEWEST_SAMPLES or not seconds:
        return ""
    text = f"{kind} {units.percent(seconds, host.seconds)} of {units.duration(host.seconds)}"
    own = host.seconds_of("jaxinspect")
    return text + (f" (jaxinspect {units.percent(own, host.seconds)})" if own > seconds / 2 else "")


def _executables_in(log: Log) -> list[CacheEntry]:
    """The entries of JAX's compile cache.

    A user's own cache may be called "compile" too.
    """
    return [x for x in log.cache_entries if x.cache == "compile" and not x.reuse]


def compiles_in(log: Log) -> list[CacheEntry]:
    return [x for x in _executables_in(log) if not x.warm]


def library_compiles_in(log: Log) -> dict[Location | None, list[CacheEntry]]:
    """The compiles of JAX's and libraries' own functions, by the user's line, the slowest first."""
    lines: dict[Location | None, list[CacheEntry]] = {}
    for entry in list(log.internal_cache_entries):
        if entry.cache == "compile" and not (entry.warm or entry.reuse):
            lines.setdefault(entry.location, []).append(entry)
    return dict(sorted(lines.items(), key=lambda line: -sum(x.seconds for x in line[1])))


def _library_text(log: Log) -> str:
    if not (lines := library_compiles_in(log)):
        return ""
    entries = [x for line in lines.values() for x in line]
    seconds, slowest = sum(x.seconds for x in entries), next(iter(lines))
    text = f"{units.count(len(entries), 'library compile')}, {units.duration(seconds)}"
    return text + (f", {'most ' if len(lines) > 1 else ''}at {slowest}" if slowest else "")


def _persistent_text(log: Log) -> str:
    entries = (*log.cache_entries, *log.internal_cache_entries)
    found = Counter(x.warm for x in entries if x.cache == "persistent" and not x.reuse)
    if not found:
        return ""
    return f"persistent cache: {found[True]:,} found, {found[False]:,} missed"


def _faults(log: Log) -> str:
    counts = Counter(finding.severity for finding in log.findings)
    # A trace that raised is an error, unless a finding has judged it.
    failed = sum(bool(x.error) and not (x.parent and x.parent.error) for x in log.traces)
    is_judged = counts["error"] or any(x.trace and x.trace.error for x in log.findings)
    faults = {"error": counts["error"] if is_judged else failed, "warning": counts["warning"]}
    return ", ".join(units.count(number, noun) for noun, number in faults.items() if number)


def main_trace(log: Log) -> Trace | None:
    """The trace to show first: one that failed or is at fault, else the largest that ran most."""
    drawn = [trace for trace in log.traces if trace.has_graph]
    if failed := [trace for trace in drawn if trace.error]:
        return max(reversed(failed), key=lambda trace: (trace.size > 0, trace.depth))
    at_fault = (x.trace for x in log.findings if x.is_at_least("warning") and x.trace in drawn)
    if faulty := next(at_fault, None):
        return faulty
    reused = {entry.trace for entry in log.cache_entries if entry.hits and not entry.reuse}
    largest = max(
        drawn,
        # What a Catalyst program calls back is traced while it runs, and so outside it.
        key=lambda x: (x.parent is None, x.kind == "qjit", x.size * (10 if x in reused else 1)),
        default=None,
    )
    # Of `model in mcmc.run`, the user knows the model.
    guests = (x for x in drawn if x.parent and x.parent.name.startswith(f"{x.name} in "))
    return next((x for x in guests if x.parent is largest), largest)


def signature(arguments: Mapping[str, Tensor]) -> str:
    """Arguments in brief: a pytree of many arrays is counted, not listed."""
    by_argument: dict[str, list[str]] = {}
    for path in arguments:
        name = path.partition("[")[0].partition(".")[0]
        by_argument.setdefault(path.partition("]")[0] + "]" if name == "args" else name, []).append(
            path
        )
    parts = [
        ", ".join(f"{path}: {arguments[path]}" for path in paths)
        if len(paths) < _MOST_ARGUMENTS
        else f"{name}: {len(paths)} arrays"
        for name, paths in by_argument.items()
    ]
    return ", ".join(parts[:6] + (["…"] if len(parts) > 6 else []))


def callback_signature(callback: Callback) -> str:
    arguments, results = (
        ", ".join(map(str, x)) if len(x) <= _MOST_ARGUMENTS else f"{len(x)} arrays"
        for x in (callback.arguments, callback.results)
    )
    return f"({arguments}) → {results or '()'}"


def callback_facts(callback: Callback) -> list[str]:
    """Its device, what going there cost, its rules and its failures."""
    facts = [f"on {callback.device}"] if callback.device else []
    if callback.inlined:
        facts.append("inlined")
    if callback.compile_seconds:
        facts.append(f"compiled in {units.duration(callback.compile_seconds)}")
    if callback.bytes_in or callback.bytes_out:
        facts.append(f"{units.size(callback.bytes_in)} in, {units.size(callback.bytes_out)} out")
    facts += [f"{which} {name}" for which, name in callback.rules.items()]
    return facts + ([f"{callback.errors:,} raised"] if callback.errors > 0 else [])


def calls_of(callback: Callback) -> str:
    """A callback's number of calls as text.

    Calls that were inlined cannot be counted.
    """
    return "-" if callback.inlined and not callback.calls else f"{callback.calls:,}"


def reason_of(entry: CacheEntry) -> str:
    reason = entry.miss_reason or (
        "filled before the recording" if entry.warm else "first use in this recording"
    )
    reason += f" ({entry.misses:,} times)" if entry.misses > 1 else ""
    return f"{reason}. {entry.note}" if entry.note else reason


def scope_of(entry: CacheEntry) -> str:
    """Where an entry of a cache of values may be reused."""
    trace = f"trace {entry.trace.id}" if entry.trace else "its trace"
    return {"anywhere": "anywhere", "trace": f"{trace} only", "never": "not kept"}[
        entry.reuse or "never"
    ]


def by_scope(entries: Sequence[CacheEntry]) -> dict[Trace | None, list[CacheEntry]]:
    """The entries of caches of values, under the trace that made them."""
    groups: dict[Trace | None, list[CacheEntry]] = {None: []}
    for entry in entries:
        if entry.reuse:
            groups.setdefault(entry.trace, []).append(entry)
    ordered = sorted(groups, key=lambda trace: -1 if trace is None else trace.id)
    return {trace: groups[trace] for trace in ordered if groups[trace]}


def in_tree_order(traces: Sequence[Trace]) -> list[Trace]:
    """Each trace before its children. Threads can interleave them in time."""
    children: dict[Trace | None, list[Trace]] = {}
    known = set(traces)
    for trace in traces:
        children.setdefault(trace.parent if trace.parent in known else None, []).append(trace)
    ordered, pending = [], children.get(None, [])[::-1]
    while pending:
        ordered.append(trace := pending.pop())
        pending += children.get(trace, [])[::-1]
    return ordered


def traces_text(traces: Sequence[Trace]) -> str:
    rows = [
        (
            f"{'  ' * x.depth}{x.kind} {x.name}",
            "warm" if x.warm else units.duration(x.seconds),
            str(x.location or ""),
            f"raised {x.error.splitlines()[0]}" if x.error else signature(x.arguments),
        )
        for x in in_tree_order(traces)
    ]
    return table(("trace", "time", "called at", "arguments"), rows, "No function was traced.")


def caches_text(entries: Sequence[CacheEntry]) -> str:
    programs, values = [x for x in entries if not x.reuse], _values_text(entries)
    if not values:
        return _programs_text(programs)
    return f"{_programs_text(programs)}\n\n{values}" if programs else values


def _values_text(entries: Sequence[CacheEntry]) -> str:
    rows = [
        (
            "" if index else f"{trace.id} {trace.kind} {trace.name}" if trace else "no trace",
            x.cache,
            x.name,
            f"{x.hits:,}",
            scope_of(x),
            reason_of(x),
        )
        for trace, group in by_scope(entries).items()
        for index, x in enumerate(group)
    ]
    return table(("made in", "cache", "key", "hits", "reused", "why it missed"), rows, "")


def _programs_text(entries: Sequence[CacheEntry]) -> str:
    rows = [
        (
            x.cache,
            x.name,
            f"{x.hits:,}",
            "warm" if x.warm else units.duration(x.seconds),
            str(x.location or ""),
            reason_of(x),
        )
        for x in entries
    ]
    return table(
        ("cache", "function", "hits", "time", "called at", "why it missed"),
        rows,
        "No cache was used.",
    )


def callbacks_text(callbacks: Sequence[Callback]) -> str:
    rows = [
        (
            x.kind,
            x.name,
            calls_of(x),
            units.duration(x.seconds),
            str(x.location or ""),
            " · ".join([callback_signature(x), *callback_facts(x)]),
        )
        for x in callbacks
    ]
    return table(
        ("callback", "function", "calls", "time", "bound at", "types"),
        rows,
        "No callback was bound.",
    )


def processes_text(processes: Sequence[Process]) -> str:
    heading = "rank", "calls", "with other ranks", "where it stands"
    return table(heading, process_rows(processes), "It was one process, which has ended.")


def table(heading: Sequence[str], rows: Sequence[Sequence[str]], when_empty: str) -> str:
    if not rows:
        return when_empty
    cells = [[printable(cell) for cell in row] for row in (heading, *rows[:_MOST_ROWS])]
    widths = [max(map(units.columns, column)) for column in zip(*cells, strict=True)]
    lines = [
        "  ".join(
            cell + " " * (width - units.columns(cell))
            for cell, width in zip(row, widths, strict=True)
        ).rstrip()
        for row in cells
    ]
    return "\n".join(
        lines + ([f"… and {len(rows) - _MOST_ROWS:,} more"] if len(rows) > _MOST_ROWS else [])
    )
