"""Writes the sentences of a copy without source, from nothing but that copy's own fields."""

from collections.abc import Iterator

from ..model import CacheEntry, Finding, Key, Log

_TITLES = {
    "retrace": "A function is traced or compiled again",
    "trace-error": "JAX could not trace a function",
    "leak": "A tracer outlives its trace",
    "stale-value": "A value changed after it was traced",
    "nonfinite": "NaN or infinity reaches a result",
    "divergence": "A loss grows without bound",
    "replay": "A replay is limited, or differs from the run",
    "internal-error": "Internal error in jaxinspect",
    "zero-gradient": "An input gets no gradient",
    "wrong-gradient": "A derivative rule disagrees with its function",
    "callback": "A problem with a callback",
    "out-of-bounds": "An index is out of bounds",
    "key-reuse": "A random key is used twice",
    "donation": "A problem with a donated array",
    "memory": "A program needs much memory",
    "sharding": "A large array is not split",
    "precision": "A result loses its digits",
    "unrecorded": "An exception in code that was not recorded",
    "ranks": "The ranks of a job disagree",
    "host-sync": "A loop waits for the device at each step",
    "eager-loop": "A loop sends many small operations one by one",
    "both-branches": "Under vmap, a cond runs every branch",
    "bloat": "A program is needlessly large",
    "broadcast": "A column and a row broadcast to a table",
    "lost-update": "An update is thrown away",
}
_MOST_CHANGES = 3


def retell(log: Log) -> None:
    for trace in (*log.traces, *log.internal_traces):
        trace.note = "Its graph was not kept." if trace.note else ""
        for node in trace.graph.nodes if trace.graph else ():
            node.params = node.safe_params
    for entry in (*log.cache_entries, *log.internal_cache_entries):
        entry.miss_reason = entry.miss_reason and _miss_reason(entry)
    for finding in log.findings:
        finding.title = _TITLES.get(finding.kind, f"A finding of the kind {finding.kind}")
        finding.message = f"{finding.title}{_place_of(finding)}."
        finding.remedy = "See the original recording. A copy without source has no details."


def _place_of(finding: Finding) -> str:
    trace, number = finding.trace, finding.node
    if trace is None:
        return ""
    place = f", in `{trace.name}`"
    if trace.graph and number is not None and 0 <= number < len(trace.graph.nodes):
        node = trace.graph.nodes[number]
        operands = ", ".join(str(value.type) for value in node.inputs[:_MOST_CHANGES])
        place += f", at `{node.op}` of {operands or 'nothing'}"
    return place + (f", in the {finding.phase} pass" if finding.phase else "")


def _miss_reason(entry: CacheEntry) -> str:
    changes = list(_changes(entry.previous.key, entry.key)) if entry.previous else []
    return "; ".join(changes[:_MOST_CHANGES]) or "a copy without source does not say why"


def _changes(old: Key, new: Key) -> Iterator[str]:
    for path, now in new.arguments.items():
        if (was := old.arguments.get(path, now)) != now:
            is_alike = str(was) == str(now)
            yield f"`{path}` " + (
                "changed its type or place" if is_alike else f"was {was}, now {now}"
            )
    texts = ("static argument", old.static, new.static), ("config option", old.config, new.config)
    for noun, before, after in texts:
        yield from (f"the {noun} `{x}` changed" for x in after if before.get(x) != after[x])
    if old.structure != new.structure or old.arguments.keys() != new.arguments.keys():
        yield "the pytree structure changed"
