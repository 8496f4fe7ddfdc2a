"""Makes one log of those of a job's ranks. What several ranks have in common is there once."""

from collections import Counter
from collections.abc import Callable, Hashable, Iterator, Mapping, Sequence
from dataclasses import replace
from typing import TypeVar

from ..model import CacheEntry, Callback, Finding, Log, Trace
from ..model.findings import STOPPED, ranked
from ..model.history import Curves
from .disagreements import disagreements

Item = TypeVar("Item", Trace, CacheEntry, Callback)


def merged(logs: Sequence[Log], left_out: Mapping[int, str]) -> Log:
    """The first log, with what only the others have. It takes their objects over.

    `left_out` says, for each rank whose file is not among them, why.
    """
    whole, between = logs[0], [*disagreements(logs, left_out)]
    twins: dict[Trace | None, Trace | None] = {}
    for log in logs[1:]:
        _add(whole, log, twins)
    own = [x for x in _folded(logs) if not _is_left_waiting(x, between)]
    findings = [replace(x, trace=twins.get(x.trace, x.trace)) for x in (*between, *own)]
    counts = (Counter(x.unchecked) for x in logs)
    return replace(
        whole,
        findings=ranked(findings),
        processes=[x.processes[0] for x in logs],
        seconds=max(x.seconds for x in logs),
        is_diagnosed=all(x.is_diagnosed for x in logs),
        has_source=all(x.has_source for x in logs),
        unchecked=dict(_greatest(counts)),
        dropped=_greatest(x.dropped for x in logs),
    )


def _add(whole: Log, log: Log, twins: dict[Trace | None, Trace | None]) -> None:
    """`twins` gets the trace of `whole` that stands for each of `log`'s."""
    twins.update(_take(whole.traces, log.traces, _trace_key).items())
    entries = _take(whole.cache_entries, log.cache_entries, _entry_key)
    _take(whole.callbacks, log.callbacks, lambda x: (x.name, x.kind, x.location, x.arguments))
    for trace in log.traces:
        trace.parent = twins.get(trace.parent, trace.parent)
    for entry in log.cache_entries:
        entry.trace = twins.get(entry.trace)
        entry.previous = entry.previous and entries.get(entry.previous)
    for callback in log.callbacks:
        callback.trace = twins.get(callback.trace)
    for contents in log.contents:
        whole.contents.append(replace(contents, trace=twins.get(contents.trace)))
    charted = {x.trace.name for x in whole.section(Curves)}
    whole.section(Curves).extend(
        x for x in log.section(Curves) if x.trace.name not in charted and twins[x.trace] is x.trace
    )
    for finding in log.findings:  # It may be about one of JAX's own traces, which are not merged.
        twins.setdefault(finding.trace, None)


def _take(
    ours: list[Item], theirs: list[Item], key: Callable[[Item], Hashable]
) -> dict[Item, Item]:
    """Add those of `theirs` that `ours` lacks, and give the item that stands for each."""
    known = dict(zip(_numbered(ours, key), ours, strict=True))
    last = max((x.id for x in ours), default=-1)
    twins = {}
    for name, item in zip(_numbered(theirs, key), theirs, strict=True):
        twins[item] = known.get(name, item)
        if twins[item] is item:
            item.id = last = last + 1
            ours.append(item)
    return twins


def _numbered(items: Sequence[Item], key: Callable[[Item], Hashable]) -> Iterator[Hashable]:
    seen = Counter[Hashable]()
    for name in map(key, items):
        seen[name] += 1
        yield name, seen[name]


def _trace_key(trace: Trace) -> Hashable:
    shapes = tuple(map(str, trace.arguments.values()))
    return trace.name, trace.kind, trace.location, shapes, trace.size, trace.error


def _entry_key(entry: CacheEntry) -> Hashable:
    return entry.cache, entry.name, entry.location, str(entry.key)


def _folded(logs: Sequence[Log]) -> list[Finding]:
    """One finding for each fault, in the words of the rank that met it first."""
    groups: dict[Hashable, list[tuple[int, Finding]]] = {}
    for log in logs:
        for x in log.findings:
            key = x.kind, x.cause, x.subject, x.severity, x.location, x.phase
            groups.setdefault(key, []).append((log.processes[0].rank, x))
    return [
        replace(
            min((x for _, x in group), key=lambda x: x.step or 0),
            ranks=tuple(sorted({rank for rank, _ in group})),
            count=max(x.count for _, x in group),
        )
        for group in groups.values()
    ]


def _is_left_waiting(finding: Finding, between: Sequence[Finding]) -> bool:
    """True for JAX's error on ranks that only lost their connection to one that fell behind."""
    behind = {rank for x in between if x.cause == "unreached-call" for rank in x.ranks}
    return finding.cause == STOPPED and bool(behind) and behind.isdisjoint(finding.ranks)


def _greatest(counts: Iterator[Counter[str]]) -> Counter[str]:
    greatest = Counter[str]()
    for each in counts:
        greatest |= each
    return greatest
