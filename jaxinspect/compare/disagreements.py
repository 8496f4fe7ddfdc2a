"""Where the ranks of a job disagree. Each finding is of the kind `ranks`."""

from collections import Counter, defaultdict
from collections.abc import Iterable, Iterator, Mapping, Sequence
from itertools import zip_longest
from statistics import median
from typing import NamedTuple

from ..model import CacheEntry, Finding, Location, Log
from ..model.findings import Severity
from ..model.processes import SILENT_AFTER_S, Process, SharedCall, ranks_text
from ..model.timeline import HostTime, Kind
from ..render import tables, units
from ..render.processes import missing_ranks, standing

_OWN_WORK: tuple[Kind, ...] = ("python", "eager", "transfer")
_WAITING: tuple[Kind, ...] = ("waiting", "dispatch")
_LEAST_LAG_S, _LEAST_LAG_SHARE = 1.0, 0.2


def disagreements(logs: Sequence[Log], left_out: Mapping[int, str]) -> Iterator[Finding]:
    processes = [x.processes[0] for x in logs]
    names = dict.fromkeys(x.name for process in processes for x in process.shared_calls)
    calls = {
        name: {x: [y for y in x.shared_calls if y.name == name] for x in processes}
        for name in names
    }
    lags = {name: lag for name, made in calls.items() if (lag := _lag(made))}
    waiting = {lag.leader for lag in lags.values()}
    for name, made in calls.items():
        yield from _other_shapes(name, made)
        if name in lags:
            yield from _unreached(name, made, lags[name], waiting)
    yield from _recompiles(logs, names.keys())
    # A rank that hangs inside an eager collective seems to work on the host.
    hanging = {(x.location, (x.rank,)) for x in waiting}
    stragglers = _straggler(logs) if names else ()
    yield from (x for x in stragglers if (x.location, x.ranks) not in hanging)
    yield from _missing_ranks(processes, left_out)
    yield from _silent_ranks(processes)


def later_job(left_out: Mapping[int, str]) -> Finding:
    """For a recording that is not one rank's, where ranks have written since."""
    return _finding(
        "later-job",
        "note",
        None,
        (),
        "a later job has files beside this one",
        f"this file is older than that job. {_reasons(left_out)}",
        "To open the files of the other ranks, move this one away.",
    )


def unjoined(dead: Mapping[str, Process], job: Sequence[Process]) -> Iterator[Finding]:
    """One finding for each way in which processes, given by file name, died with no rank."""
    launched = min(x.launched for x in job)
    last = max(dead.values(), key=lambda x: x.saved)
    is_sure = last.saved >= launched
    groups = defaultdict(list)
    for name, process in dead.items():
        if process.saved >= (launched if is_sure else last.launched):
            groups[standing(process)].append(name)
    doubt = (
        f" That was {units.duration(launched - last.saved)} before the first rank here was "
        "launched, so it may have been an earlier attempt."
    )
    for how, names in groups.items():
        process, is_one = dead[names[0]], len(names) == 1
        finding = _finding(
            "unjoined",
            "error" if is_sure and process.has_raised else "note",
            process.location,
            (),
            "a process died before it joined the job"
            if is_one
            else f"{len(names):,} processes died before they joined the job",
            f"{'it' if is_one else 'each'} {how}.{'' if is_sure else doubt} "
            f"{'Its recording' if is_one else 'One of their recordings'} is {names[0]}.",
            "Mend this first, since `jax.distributed.initialize` waits for every rank. The "
            "process's own output has more.",
        )
        finding.subject = how
        yield finding


def _reasons(left_out: Mapping[int, str]) -> str:
    first, *others = left_out.values()
    return first + (f" {units.count(len(others), 'more file')} went unused." if others else "")


def _finding(
    cause: str, severity: Severity, at: Location | None, ranks: Iterable[int], *words: str
) -> Finding:
    title, message, remedy = (x[0].upper() + x[1:] for x in words)
    return Finding(
        "ranks", severity, at, title, message, remedy, cause=cause, ranks=tuple(sorted(ranks))
    )


class _Lag(NamedTuple):
    leader: Process
    behind: list[Process]
    counts: dict[Process, int]


def _lag(calls: dict[Process, list[SharedCall]]) -> _Lag | None:
    """The rank that has made most of a function's calls, and those that it waits for, if any.

    Files of a running job are saved at different moments, so only a rank at rest is behind.
    """
    counts = {process: sum(x.count for x in made) for process, made in calls.items()}
    leader = max(counts, key=counts.__getitem__)
    wanted = set.intersection(*(set(x.ranks) for x in calls[leader]))
    called_by = leader.saved - leader.idle_s
    behind = [
        x
        for x, count in counts.items()
        if x.rank in wanted and count < counts[leader]
        if x.has_ended or (x.is_stalled and x.saved >= called_by)
    ]
    return _Lag(leader, behind, counts) if behind else None


def _unreached(
    name: str, calls: dict[Process, list[SharedCall]], lag: _Lag, waiting: set[Process]
) -> Iterator[Finding]:
    """`waiting` has the ranks that have made some call which another has not reached."""
    leader, behind, counts = lag
    last = min(behind, key=counts.__getitem__)
    # One that has come further and stands still is only waiting for a result.
    behind = [x for x in behind if counts[x] == counts[last] or (x.has_ended and not x.has_raised)]
    surplus = Counter[Location | None]()
    for sign, process in ((1, leader), (-1, last)):
        for call in calls[process]:
            surplus[call.location] += sign * call.count
    who = ranks_text(x.rank for x in behind)
    at = surplus.most_common(1)[0][0]
    # Only a call that was seen running has a line of its own.
    is_exact = at == leader.location or all(x.location != at for x in calls[last])
    is_deadlock = last.state == "running" and last in waiting
    may_come = last.state == "running" and not is_deadlock
    remedy = (
        f"Mend that exception first. The output of rank {last.rank} has more."
        if last.has_raised
        else "Have every rank make this call, as often and in the same order. Look for a test of "
        "`jax.process_index()` around it, or for data that runs out sooner on one rank."
    )
    finding = _finding(
        "unreached-call",
        "error",
        at,
        (x.rank for x in behind),
        f"{who} {'had not yet' if may_come else 'never'} reached a call of `{name}`",
        f"rank {leader.rank} made {units.count(counts[leader], 'call')} of `{name}`, and rank "
        f"{last.rank} made {counts[last]:,}{'' if is_exact else ', the first on this line'}. "
        "Its arrays lie on several ranks, so those that call it wait for the rest. "
        f"Rank {last.rank} {standing(last)}."
        + (" It waits in turn, for a call that only some ranks have made." if is_deadlock else "")
        + (" If that line is only slow, the job will go on." if may_come else ""),
        remedy,
    )
    if last.location:
        finding.related = {f"rank {last.rank}": last.location}
    yield finding


def _other_shapes(name: str, calls: dict[Process, list[SharedCall]]) -> Iterator[Finding]:
    """The executables of a function, in the order of their first calls, must take equal types."""
    members = {rank for made in calls.values() for x in made for rank in x.ranks}
    if any(set(x.ranks) != members for made in calls.values() for x in made):
        return
    distinct = {
        process.rank: [*{_types(x): x for x in made}.values()] for process, made in calls.items()
    }
    for row in zip_longest(*distinct.values()):
        ranks_of = defaultdict(list)
        for rank, call in zip(distinct, row, strict=True):
            if call and call.arguments:
                ranks_of[_types(call)].append(rank)
        if len(ranks_of) > 1:
            usual, odd, *_ = sorted(ranks_of, key=lambda x: -len(ranks_of[x]))
            ours, theirs = next(x for x in zip_longest(usual, odd) if x[0] != x[1])
            call = next(x for x in row if x and _types(x) == odd)
            yield _finding(
                "other-shape",
                "error",
                call.location,
                ranks_of[odd],
                f"`{name}` gets another shape on {ranks_text(ranks_of[odd])}",
                f"an argument of `{name}` is {theirs or 'missing'} on {ranks_text(ranks_of[odd])}, "
                f"and {ours or 'missing'} on {ranks_text(ranks_of[usual])}. The ranks then run "
                "different programs, whose collectives hang, crash or mix up their data.",
                "Give every rank the same shapes: pad a short last batch, or drop it on all ranks.",
            )
            return


def _types(call: SharedCall) -> tuple[str, ...]:
    return tuple(map(str, call.arguments))


def _recompiles(logs: Sequence[Log], shared: Iterable[str]) -> Iterator[Finding]:
    """A function that one rank compiles more often than another which called it as often."""
    compiles: dict[str, dict[Log, list[CacheEntry]]] = defaultdict(lambda: defaultdict(list))
    calls = Counter[tuple[str, Log]]()
    for log in logs:
        for entry in tables.compiles_in(log):
            compiles[entry.name][log].append(entry)
            calls[entry.name, log] += 1 + entry.hits
    for name, by_log in compiles.items():
        most, least = (choose(by_log, key=lambda x: len(by_log[x])) for choose in (max, min))
        is_comparable = least.processes[0].has_ended or calls[name, least] >= calls[name, most]
        if len(by_log[most]) == len(by_log[least]) or not is_comparable:
            continue
        entries = by_log[most]
        ranks = [x.processes[0].rank for x in by_log if len(by_log[x]) == len(entries)]
        extra = entries[len(by_log[least]) :]
        lost = units.duration(sum(x.seconds for x in extra))
        finding = _finding(
            "recompile",
            "warning" if name in shared else "note",
            extra[0].location,
            ranks,
            f"`{name}` compiles again on {ranks_text(ranks)} alone",
            f"`{name}` compiled {len(entries):,} times on {ranks_text(ranks)}, and "
            f"{units.count(len(by_log[least]), 'time')} on rank {least.processes[0].rank}: "
            f"{tables.reason_of(extra[0])}. That took {lost}, for which the other ranks wait at "
            "their next collective.",
            "Call it with the same shapes, dtypes and static values on every rank.",
        )
        finding.trace, finding.subject = extra[0].trace, name
        yield finding


def _side_by_side(logs: Sequence[Log]) -> dict[int, HostTime]:
    """Each rank's time while all were recording. An early one has only waited for the rest."""
    hosts = {x.processes[0]: y for x in logs for y in x.sections.get(HostTime, ())}
    latest = max((x.began for x in hosts), default=0.0)
    starts = {x: latest - x.began for x in hosts}
    if any(starts[x] >= host.seconds for x, host in hosts.items()):  # The clocks disagree.
        starts = dict.fromkeys(hosts, 0.0)
    seconds = min((host.seconds - starts[x] for x, host in hosts.items()), default=0.0)
    return {
        x.rank: HostTime(host.samples, host.within([(starts[x], starts[x] + seconds)]))
        for x, host in hosts.items()
    }


def _straggler(logs: Sequence[Log]) -> Iterator[Finding]:
    """The rank that works longest on the host, if the others spend that time waiting."""
    if len(hosts := _side_by_side(logs)) < 2:
        return
    own, waiting = (
        {rank: sum(x.by_kind("program")[kind] for kind in kinds) for rank, x in hosts.items()}
        for kinds in (_OWN_WORK, _WAITING)
    )
    slowest = max(own, key=own.__getitem__)
    others = hosts.keys() - {slowest}
    lag = own[slowest] - median(own[x] for x in others)
    waited = median(waiting[x] for x in others) - waiting[slowest]
    if min(lag, waited) < max(_LEAST_LAG_S, _LEAST_LAG_SHARE * hosts[slowest].seconds):
        return
    by_line = defaultdict[Location | None, float](float)
    for rank, host in hosts.items():
        for x in host.activities:
            if x.location and x.kind in _OWN_WORK:
                by_line[x.location] += x.seconds if rank == slowest else -x.seconds / len(others)
    at, seconds = max(by_line.items(), key=lambda x: x[1], default=(None, 0.0))
    yield _finding(
        "straggler",
        "note",
        at,
        [slowest],
        f"the other ranks wait for rank {slowest}",
        f"rank {slowest} spent {units.duration(lag)} longer on the host than a typical rank, of "
        f"{units.duration(hosts[slowest].seconds)} in all"
        + (f", and {units.duration(min(seconds, lag))} of that on this line." if at else "."),
        "Share this work out evenly, or move it to a thread. If all ranks do the same here, look "
        "at that rank's machine and its disk.",
    )


def _missing_ranks(processes: Sequence[Process], left_out: Mapping[int, str]) -> Iterator[Finding]:
    if missing := missing_ranks(processes):
        yield _finding(
            "no-file",
            "note",
            None,
            missing,
            f"the recording lacks {ranks_text(missing)}",
            f"there is no recording of {ranks_text(missing)} from this job, so nothing of theirs "
            "was checked or compared." + (f" {_reasons(left_out)}" if left_out else ""),
            "Run every rank under `jaxinspect run -o`, and copy all their files to one folder. A "
            "rank that crashes before its first save has none, so read its output.",
        )


def _silent_ranks(processes: Sequence[Process]) -> Iterator[Finding]:
    newest = max(x.saved for x in processes)
    is_over = all(x.state != "running" for x in processes if x.saved == newest)
    # A large program saves seldom. While one rank goes on with shared calls, none is gone.
    if any(
        x.shared_calls and x.state == "running" and not x.is_stalled and x.saved == newest
        for x in processes
    ):
        return
    for process in (x for x in processes if x.state == "running"):
        if newest - process.saved > (0 if is_over else SILENT_AFTER_S):
            yield _finding(
                "silent",
                "note",
                process.location,
                [process.rank],
                f"rank {process.rank} was last seen running",
                f"its last save is {units.duration(newest - process.saved)} older than another "
                "rank's, and shows this line. It may have crashed or been killed since.",
                "If it is gone, read its own output, and its machine's log for a lack of memory.",
            )
