"""What must hold between rows, so that whatever reads a loaded log comes to an end."""

from collections.abc import Iterator, Mapping, Sequence
from typing import Any

from ..model import Body, Graph, Node
from ..model.memory import ROLES
from . import limits
from .limits import damaged, past_limit


def check_rows(rows: Mapping[str, Sequence[Any]]) -> None:
    """Check the rows of all tables. The inside of a graph is left to `check_graph`."""
    if len(rows["log"]) != 1:
        raise damaged("it should hold exactly one log")
    _check_depths(rows["traces"], limits.DEPTH, "traces")
    if len({trace.id for trace in rows["traces"]}) < len(rows["traces"]):
        raise damaged("two traces have one id")
    if not all(0 <= source.length <= limits.LINES for source in rows["sources"]):
        raise past_limit(f"a source file has more than {limits.LINES:,} lines")
    if not all(0 <= x.rank < x.size <= limits.RANKS for x in rows["processes"]):
        raise damaged(f"a process should be one of at most {limits.RANKS:,} ranks")
    for curves in rows.get("history.curves", ()):
        if any(x.shape != (curves.count,) for x in curves.results.values()):
            raise damaged("a history should have one value of each result for each call")
    for memory in rows.get("memory.reports", ()):
        lengths = {len(memory.schedule.get(role, ())) for role in ROLES}
        if len(lengths) > 1 or not 0 <= memory.peak_point < lengths.pop():
            raise damaged("a memory report should have a curve for each role, with its peak")
    for alive in rows.get("alive.samples", ()):
        lengths = {len(alive.calls), len(alive.nbytes), *(len(x.counts) for x in alive.groups)}
        if len(lengths) > 1 or not alive.calls:
            raise damaged("the arrays that stay alive should be counted in each sample")
    for host in rows.get("timeline.host", ()):
        lengths = {len(host.ends), len(host.doing), len(host.overheads), len(host.device)}
        if len(lengths) > 1 or host.ends != sorted(host.ends):
            raise damaged("a timeline should describe each of its stretches, in order")
    for steps in rows.get("timeline.steps", ()):
        if not len(steps.numbers) == len(steps.starts) == len(steps.seconds) > 0:
            raise damaged("a timeline should have the start and the time of each listed step")
    if not all(x.transfers for x in rows.get("sharding.collectives", ())):
        raise damaged("a collective should have an array")
    if sum(len(graph.nodes) for graph in rows["graphs"]) != len(rows["nodes"]):
        raise damaged("each node should be in exactly one graph")
    if sum(len(node.bodies) for node in rows["nodes"]) + len(rows["graphs"]) != len(rows["bodies"]):
        raise damaged("each body should be in exactly one node or graph")


def check_graph(graph: Graph) -> None:
    count, walk = len(graph.nodes), _walk(graph.body, 1)
    for number, node in enumerate(graph.nodes):
        if next(walk, None) is not node or node.id != number:
            raise damaged("a graph's nodes are not those of its bodies, in order")
    if next(walk, None):
        raise damaged("a graph lacks a node of its bodies")
    numbers = {x.primal for x in graph.nodes} | {x.node for x in graph.residuals}
    numbers |= {value.producer for x in graph.nodes for value in (*x.inputs, *x.outputs)}
    if not all(number is None or 0 <= number < count for number in numbers):
        raise damaged("a graph refers to a node that it does not have")
    calls = [node.call for node in graph.nodes]
    if any(call.kind != "operation" for call in calls):
        raise damaged("a node is not within an operation")
    scopes = max((len(node.scopes) for node in graph.nodes), default=0)
    _check_depths(calls, limits.CALL_DEPTH, "calls and scopes", scopes)


def _walk(body: Body, depth: int) -> Iterator[Node]:
    if depth > limits.DEPTH:
        raise past_limit(f"its jaxprs are nested more than {limits.DEPTH} deep")
    for node in body.nodes:
        yield node
        for inner in node.bodies:
            yield from _walk(inner, depth + 1)


def _check_depths(items: Sequence[Any], limit: int, noun: str, start: int = 0) -> None:
    """Check that no chain of parents is too long, or runs in a circle."""
    level = set(items)
    for _ in range(start, limit):
        level = {item.parent for item in level} - {None}
        if not level:
            return
    raise past_limit(f"its {noun} are nested more than {limit} deep")
