"""`diff()`: pairs the graphs and findings of two recordings or programs. It imports no JAX."""

from collections import Counter, defaultdict
from collections.abc import Hashable, Iterator, Sequence
from dataclasses import dataclass, field, replace
from typing import TYPE_CHECKING, Any

from .compare.alignment import LEAST_LIKENESS
from .compare.changes import Change, Kind, likeness
from .compare.comparison import Comparison
from .compare.figures import (
    Measures,
    collective_measures,
    figures_of,
    graph_measures,
    log_measures,
    peak_measures,
    timeline_measures,
)
from .compare.outlines import stem_of
from .compare.result import Diff
from .model import Finding, Graph, Trace
from .model.findings import repeatable
from .model.memory import Memory
from .model.text import printable
from .recording import Recording, graph_in, log_in, without_source
from .render import tables, units
from .render.collectives import Collectives

if TYPE_CHECKING:
    from .program import Program


@dataclass(frozen=True)
class _Side:
    graphs: list[Graph]
    main: Graph | None
    measures: Measures = field(default_factory=dict)
    findings: Sequence[Finding] = ()
    is_diagnosed: bool = False
    jax: str = ""
    """Its version."""
    eager: frozenset[str] = frozenset()
    """The operations that ran outside any jit."""
    gaps: int = 0
    """The traces whose graph was not kept."""
    has_tape: bool = False
    """Whether a transformation such as `grad` ran outside jit."""
    memory: Sequence[Memory] = ()
    collectives: Sequence[Collectives] = ()


def diff(
    before: "Recording | Program | Trace | Graph", after: "Recording | Program | Trace | Graph"
) -> Diff:
    """What changed between two recordings, two programs, or two traces of one function.

        print(jaxinspect.diff(jaxinspect.load("before.jir"), recording))

    Boxes are matched by what they do, so an inserted layer is one change and a moved line is none.
    The result is false if nothing but time differs. In a notebook it displays as coloured graphs.
    """
    is_whole = isinstance(before, Recording) and isinstance(after, Recording)
    if is_whole:
        before, after = _equally_shared(before, after)
    old, new = _side_of(before, "before", is_whole), _side_of(after, "after", is_whole)
    old, new = _with_memory(old, before, after), _with_memory(new, after, before)
    old, new = _with_collectives(old, before, after), _with_collectives(new, after, before)
    pairs, unpaired = _pair_graphs(old, new)
    measures = [side.measures | graph_measures(side.graphs) for side in (old, new)]
    for own, peaks in zip(measures, peak_measures(old.memory, new.memory), strict=True):
        own |= peaks
    for own, sent in zip(
        measures, collective_measures(old.collectives, new.collectives), strict=True
    ):
        own |= sent
    if isinstance(before, Recording) and isinstance(after, Recording):
        timed = timeline_measures(before.timeline, after.timeline)
        measures = [own | times for own, times in zip(measures, timed, strict=True)]
    comparisons = [Comparison(*pair) for pair in pairs]
    # An edit under an eager `grad` or `vmap` shows in its graph already.
    is_told = any(x.changes for x in comparisons) and (old.has_tape or new.has_tape)
    return Diff(
        comparisons,
        unpaired + ([] if is_told else _eager_changes(old.eager, new.eager)),
        figures_of(*measures),
        _unmatched(new.findings, old.findings),
        _unmatched(old.findings, new.findings),
        list(_caveats(old, new)),
        list(_not_compared(old, new)),
    )


def _with_memory(side: _Side, given: object, other: object) -> _Side:
    """Two programs are compared by their peaks once `memory()` has been called on either."""
    if isinstance(given, Recording) and isinstance(other, Recording):
        return replace(side, memory=given.memory_reports)
    asked = [getattr(x, "_has_memory", None) for x in (given, other)]
    program: Any = given
    return replace(side, memory=[program.memory()]) if any(asked) and None not in asked else side


def _with_collectives(side: _Side, given: Any, other: object) -> _Side:
    """Likewise, once `collectives()` has been called on either."""
    if isinstance(given, Recording) and isinstance(other, Recording):
        return replace(side, collectives=given.collective_reports)
    asked = [getattr(x, "_has_collectives", None) for x in (given, other)]
    is_wanted = any(asked) and None not in asked
    return replace(side, collectives=[given.collectives()]) if is_wanted else side


def _caveats(old: _Side, new: _Side) -> Iterator[str]:
    names = [{x.name for x in side.collectives} for side in (old, new)]
    if names[0] != names[1] and not len(old.collectives) == len(new.collectives) == 1:
        yield "The collectives of some functions are known on only one side, and are not compared."
    if {x.name for x in old.memory} != {x.name for x in new.memory} and (
        len(old.memory) != 1 or len(new.memory) != 1
    ):
        yield "The memory of some functions was measured on only one side, and is not compared."
    if old.memory and new.memory and old.memory[0].backend != new.memory[0].backend:
        yield "The peaks are of different back ends, which alone can change them."
    if old.is_diagnosed != new.is_diagnosed:
        yield "Only one side was diagnosed, so the other may lack findings that need a replay."
    if old.jax and new.jax and old.jax != new.jax:
        yield printable(f"JAX was {old.jax} and is {new.jax}, which alone can change a graph.")


def _not_compared(old: _Side, new: _Side) -> Iterator[str]:
    graphs = [*old.graphs, *new.graphs]
    if old.eager or new.eager:
        yield (
            "Operations outside any transformation are compared by name only, not by their "
            "operands or order. Put them in a function under jax.jit to compare them in full."
        )
    if old.gaps or new.gaps or any(x.dropped or x.partial for x in graphs):
        yield "Some equations were not recorded, past a limit or after an error."
    nodes = [node for graph in graphs for node in graph.nodes]
    bodies = [*(x.body for x in graphs), *(body for node in nodes for body in node.bodies)]
    if not all(x.has_digests for x in graphs):
        yield (
            "A file in format 1 lacks captured arrays' contents, callbacks' code and the last "
            "digits of constants, so those were not compared. Record it again to compare them."
        )
    elif any(not x.digest for body in bodies for x in body.constants):
        yield "The contents of some captured arrays could not be read, and were not compared."
    if any(node.op.endswith("_callback") and node.outputs for node in nodes):
        yield "Callbacks are compared by their code, not by the files or the state that they read."


def _eager_changes(old: frozenset[str], new: frozenset[str]) -> list[Change]:
    kinds: dict[Kind, frozenset[str]] = {"removed": old - new, "added": new - old}
    return [
        Change(kind, units.shorten(", ".join(sorted(names)), 80), "outside jit")
        for kind, names in kinds.items()
        if names
    ]


def _equally_shared(*sides: Any) -> list[Any]:
    """Beside a copy without source, the other side loses the same names and parameters."""
    if all(log_in(x).has_source for x in sides):
        return list(sides)
    return [without_source(x) if log_in(x).has_source else x for x in sides]


def _side_of(given: object, role: str, is_whole: bool) -> _Side:
    """Beside a single graph, a recording stands for its main one."""
    if isinstance(given, Recording):
        log = log_in(given)
        if not is_whole:
            graph = graph_in(log)
            return _Side([graph], graph)
        outermost = [x for x in log.traces if _is_outermost(x)]
        graphs = [x.graph for x in outermost if x.graph]
        eager = frozenset(
            x.name.lstrip("_") for x in log.internal_cache_entries if x.cache == "compile"
        )
        gaps = len(outermost) - len(graphs) + log.dropped["traces"]
        has_tape = any(x.kind != "jit" for x in outermost)
        main = tables.main_trace(log)
        shown = main.graph if main else None
        measures, jax = log_measures(log), log.versions.get("jax", "")
        findings, is_diagnosed = repeatable(given.findings), log.is_diagnosed
        return _Side(graphs, shown, measures, findings, is_diagnosed, jax, eager, gaps, has_tape)
    if isinstance(given, Trace):
        if given.graph is None:
            raise ValueError(f"{given!r} has no graph to compare. {given.note}".strip())
        return _Side([given.graph], given.graph, {("tracing", "seconds"): given.seconds})
    found = getattr(given, "graph", given)
    if isinstance(found, Graph):
        return _Side([found], found)
    from .pysource.sites import at_user

    raise TypeError(
        f"{at_user()}jaxinspect.diff compares recordings, programs or traces, but `{role}` is "
        f"{units.shorten(repr(given), 80)}. Pass jaxinspect.load(path) for a file, or "
        "jaxinspect.inspect(f, *args) for a function."
    )


def _is_outermost(trace: Trace) -> bool:
    """The graph of a trace within another is part of that one's."""
    parent = trace.parent
    while parent and not parent.has_graph:
        parent = parent.parent
    return parent is None


def _pair_graphs(old: _Side, new: _Side) -> tuple[list[tuple[Graph, Graph]], list[Change]]:
    before, after = _by_name(old.graphs), _by_name(new.graphs)
    if old.main and new.main and not before.keys() & after.keys():  # It was renamed.
        after[old.main.name] = after.pop(new.main.name, [new.main])
        before.setdefault(old.main.name, [old.main])
    for name in [x for x in after if x not in before]:
        ops = [node.op for node in after[name][0].nodes]
        gone = {
            x: likeness([node.op for node in graphs[0].nodes], ops)
            for x, graphs in before.items()
            if x not in after
        }
        if gone and max(gone.values()) >= LEAST_LIKENESS:
            before[name] = before.pop(max(gone, key=gone.__getitem__))
    pairs = [pair for name in after for pair in _pair_traces(before.get(name, []), after[name])]
    return pairs, [*_only_in(before, after, "removed"), *_only_in(after, before, "added")]


def _by_name(graphs: Sequence[Graph]) -> dict[str, list[Graph]]:
    groups: dict[str, list[Graph]] = {}
    for graph in graphs:
        groups.setdefault(graph.name, []).append(graph)
    return groups


def _only_in(
    one: dict[str, list[Graph]], other: dict[str, list[Graph]], kind: Kind
) -> list[Change]:
    return [
        Change(kind, name, f"a function of {units.count(len(graph.nodes), 'equation')}", name)
        for name, (graph, *_) in one.items()
        if name not in other
    ]


def _pair_traces(before: list[Graph], after: list[Graph]) -> Iterator[tuple[Graph, Graph]]:
    """Those with equal arguments, then the rest in order. Any more show in the counts."""

    def signature(graph: Graph) -> Hashable:
        return tuple([(value.name, value.shape, value.dtype) for value in graph.inputs])

    waiting: dict[Hashable, list[Graph]] = defaultdict(list)
    for graph in reversed(before):
        waiting[signature(graph)].append(graph)
    rest = []
    for graph in after:
        if equal := waiting[signature(graph)]:
            yield equal.pop(), graph
        else:
            rest.append(graph)
    left = {graph for graphs in waiting.values() for graph in graphs}
    yield from zip([graph for graph in before if graph in left], rest, strict=False)


def _unmatched(findings: Sequence[Finding], others: Sequence[Finding]) -> list[Finding]:
    """The findings that `others` lack. One is the same though its line or its numbers changed."""
    without_causes = {x.kind for x in (*findings, *others) if not x.cause}  # As in format 1.

    def key(finding: Finding) -> Hashable:
        function = finding.location and finding.location.function
        common = finding.kind, finding.severity, finding.phase, function
        if finding.kind in without_causes:
            return common
        return common, finding.cause, stem_of(finding.subject)

    known = Counter(map(key, others))
    unmatched = []
    for finding in findings:
        known[key(finding)] -= 1
        if known[key(finding)] < 0:
            unmatched.append(finding)
    return unmatched
