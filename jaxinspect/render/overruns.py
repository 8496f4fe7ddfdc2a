"""How a recording went over a limit, and at which lines. Empty text where it did not."""

from collections import Counter
from collections.abc import Iterator, Sequence

from ..model import CacheEntry, Location, Log, Trace
from ..model.collectives import ShardingReport
from ..model.memory import Memory
from ..model.text import printable
from . import tables, units
from .collectives import report_text
from .rows import residuals_text

_MOST_CAUSES = 10
_MOST_LIBRARY_LINES = 5


def of_traces(log: Log, limit: int) -> str:
    entries = {x.trace: x for x in log.cache_entries if x.cache == "trace" and not x.reuse}
    traces = [x for x in log.traces if not x.warm and x.parent is None]
    causes = [_cause(x.name, x.location, _why_traced(x, entries.get(x))) for x in traces]
    return _overrun(len(traces), limit, "trace", causes)


def _why_traced(trace: Trace, entry: CacheEntry | None) -> str:
    return tables.reason_of(entry) if entry else f"{trace.kind} was called outside jit"


def of_compiles(log: Log, limit: int) -> str:
    entries = tables.compiles_in(log)
    causes = [_cause(x.name, x.location, tables.reason_of(x)) for x in entries]
    overrun = _overrun(len(entries), limit, "compile", causes)
    return overrun and "\n".join([overrun, *map(printable, _library_compiles(log))])


def _library_compiles(log: Log) -> Iterator[str]:
    lines = tables.library_compiles_in(log)
    if total := sum(map(len, lines.values())):
        yield f"Not counted in that, JAX and libraries made {units.count(total, 'compile')}:"
    for at, entries in [*lines.items()][:_MOST_LIBRARY_LINES]:
        name = Counter(x.name for x in entries).most_common(1)[0][0]
        names = name + (" and others" if any(x.name != name for x in entries) else "")
        seconds = units.duration(sum(x.seconds for x in entries))
        yield from _cause(names, at, f"{units.count(len(entries), 'compile')}, {seconds}")
    if len(lines) > _MOST_LIBRARY_LINES:
        yield f"  … and {units.count(len(lines) - _MOST_LIBRARY_LINES, 'more line')}"


def of_callback_calls(log: Log, limit: int) -> str:
    called = sorted((x for x in log.callbacks if x.calls), key=lambda x: -x.calls)
    causes = [_cause(x.name, x.location, units.count(x.calls, f"{x.kind} call")) for x in called]
    return _overrun(sum(x.calls for x in called), limit, "callback call", causes)


def of_residual_bytes(log: Log, limit: int) -> str:
    graphs = [x.graph for x in log.traces if x.graph]
    totals = [sum(x.nbytes for x in graph.residuals) for graph in graphs]
    if (most := max(totals, default=0)) <= limit:
        return ""
    graph = graphs[totals.index(most)]
    heading = f"Expected at most {limit:,.0f} bytes of residuals, but {graph.name} has {most:,}."
    return f"{printable(heading)}\n{residuals_text(graph.residuals)}"


def of_peak_bytes(reports: Sequence[tuple[Trace, Memory | None]], limit: int) -> str:
    """A function that could not be measured does not pass."""
    expected = f"Expected a peak of at most {limit:,.0f} bytes, but"
    worst = max((x for _, x in reports if x), key=lambda x: x.peak_bytes, default=None)
    if worst and worst.peak_bytes > limit:
        return printable(f"{expected} {worst.name} needs {worst.peak_bytes:,}.") + f"\n{worst}"
    return _unmeasured(reports, expected)


def of_collective_bytes(reports: Sequence[tuple[Trace, ShardingReport | None]], limit: int) -> str:
    """A function that could not be measured does not pass."""
    expected = f"Expected at most {limit:,.0f} bytes of collectives in a call, but"
    worst = max((x for _, x in reports if x), key=lambda x: x.total_bytes, default=None)
    if worst and worst.total_bytes > limit:
        heading = printable(f"{expected} {worst.name} has {worst.total_bytes:,}.")
        return f"{heading}\n{report_text(worst)}"
    return _unmeasured(reports, expected)


def _unmeasured(reports: Sequence[tuple[Trace, object]], expected: str) -> str:
    lost = ", ".join(dict.fromkeys(trace.name for trace, x in reports if x is None))
    remedy = "Keep the jitted function in a variable until the block ends."
    return lost and printable(f"{expected} JAX no longer has the jaxpr of {lost}. {remedy}")


def _cause(name: str, at: Location | None, reason: str) -> Sequence[str]:
    source = [f"      {units.shorten(at.text, 100)}"] if at and at.text else []
    return [f"  {name}{f' at {at}' if at else ''}: {reason}", *source]


def _overrun(seen: int, limit: int, noun: str, causes: Sequence[Sequence[str]]) -> str:
    if seen <= limit:
        return ""
    lines = [f"Expected at most {units.count(limit, noun)}, but saw {seen:,}:"]
    lines += [line for cause in causes[:_MOST_CAUSES] for line in cause]
    lines += [f"  … and {len(causes) - _MOST_CAUSES:,} more"] if len(causes) > _MOST_CAUSES else []
    return "\n".join(map(printable, lines))
