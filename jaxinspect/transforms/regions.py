"""Finds what a checkpoint around part of a forward pass would compute again, and where."""

from collections import defaultdict
from collections.abc import Container, Iterable, Iterator, Sequence
from dataclasses import dataclass, replace

from ..model import Body, Graph, Node, Value
from ..model.primitives import PLAIN_CALLS, links_of_node
from ..render.box import last_inside

_PAIRED = ("scan", "shard_map")
"""A value that leaves one of these must enter its twin, to be what it was."""
_CROSSED = PLAIN_CALLS | {*_PAIRED}
"""A region and its backward pass may each be inside one of these."""
_SHARED = _CROSSED | {"cond", "while"}
"""Both together may be inside one of these."""


@dataclass(frozen=True, eq=False)
class Recomputation:
    forward: Sequence[Node]
    """The nodes to run again, in order. They are in one body."""
    inputs: Sequence[Value]
    """What those read from outside. It is saved in place of the residuals."""
    backward: Sequence[Node]
    """The region's backward pass: consecutive nodes of one body."""
    residuals: dict[Value, Value]
    """The result or input of `forward` that each of some operands of `backward` really is."""
    around: Sequence[Node]
    """The calls and loops that hold both passes, the outermost first."""
    leaves: Sequence[Node]
    """Those that hold only the forward pass."""
    enters: Sequence[Node]
    """Those that hold only the backward pass."""
    chunk: int = 0
    """If the region is one loop, the number of its steps to run again at a time."""


class Regions:
    def __init__(self, graph: Graph) -> None:
        self._nodes = graph.nodes
        self._places = {x.id: (graph.body, n) for n, x in enumerate(graph.body.nodes)}
        self._holders: dict[Body, Node] = {}
        self._twins: dict[int, list[Node]] = defaultdict(list)
        self._passed: dict[Value, tuple[Value, Node]] = {}
        """For an input of a body, the operand behind it, and the node that takes that."""
        for node in graph.nodes:
            if node.primal is not None and node.role != "accumulation":
                self._twins[node.primal].append(node)
            for body, feeds, carry in links_of_node(node) if node.bodies else ():
                self._holders[body] = node
                self._places |= {x.id: (body, n) for n, x in enumerate(body.nodes)}
                for n, feed in enumerate(feeds if node.op in _CROSSED else ()):
                    if feed is not None and n not in carry:
                        self._passed[body.inputs[n]] = node.inputs[feed], node

    def holders_of(self, node: Node) -> list[Node]:
        """The calls, loops and branches around a node, the outermost first."""
        holder = self._holders.get(self._places[node.id][0])
        return [*self.holders_of(holder), holder] if holder else []

    def is_reversed(self, loop: Node) -> bool:
        """Whether a backward pass has a loop that differentiates this one."""
        return any(x.op == "scan" for x in self._twins.get(loop.id, ()))

    def of_nodes(self, region: Sequence[Node]) -> list[Recomputation]:
        """The plans for a checkpoint around some forward nodes of one body.

        There is one for each stretch of a backward pass that reads their results.
        """
        return self._plans(region, self._backward_passes(region))

    def of_loop_body(self, loop: Node) -> list[Recomputation]:
        twins = (x.bodies[0].nodes for x in self._twins[loop.id] if x.op == "scan")
        return self._plans(loop.bodies[0].nodes, filter(None, twins))

    def of_loop_chunks(self, loop: Node, size: int) -> list[Recomputation]:
        plans = [self._plan([loop], [x]) for x in self._twins[loop.id] if x.op == "scan"]
        found = [replace(x, chunk=size) for x in plans if x]
        return found if len(found) == 1 else []

    def _backward_passes(self, region: Sequence[Node]) -> Iterator[Sequence[Node]]:
        inside = (n for x in region for n in range(x.id, last_inside(x) + 1))
        twins = {twin for number in inside for twin in self._twins.get(number, ())}
        positions: dict[Body, list[int]] = defaultdict(list)
        for twin in sorted(twins, key=lambda x: x.id):
            if twins.isdisjoint(self.holders_of(twin)):
                body, position = self._places[twin.id]
                positions[body].append(position)
        return (body.nodes[found[0] : found[-1] + 1] for body, found in positions.items())

    def _plans(
        self, region: Sequence[Node], passes: Iterable[Sequence[Node]]
    ) -> list[Recomputation]:
        """An input that was a residual already is read from its new place, and not saved twice."""
        plans = [*filter(None, (self._plan(region, x) for x in passes))]
        for plan in plans:
            plan.residuals.update(self._sources(plan.backward, set(plan.inputs)))
        return plans

    def _sources(self, readers: Sequence[Node], made: Container[Value]) -> dict[Value, Value]:
        found = ((x, self._source(x, made)) for node in readers for x in node.inputs)
        return {x: source for x, source in found if source}

    def _plan(self, region: Sequence[Node], backward: Sequence[Node]) -> Recomputation | None:
        made = {x for node in region for x in node.outputs}
        residuals = self._sources(backward, made)
        wanted, forward = dict.fromkeys(residuals.values()), list[Node]()
        for node in reversed(region):
            if any(x in wanted for x in node.outputs):
                forward.append(node)
                wanted |= dict.fromkeys(node.inputs)
        if not forward or forward[0].id >= backward[0].id:
            return None
        ours, its = self.holders_of(forward[0]), self.holders_of(backward[0])
        around = [x for x, y in zip(ours, its, strict=False) if x is y]
        leaves, enters = ours[len(around) :], its[len(around) :]
        loops = [
            [x.id for x in leaves if x.op in _PAIRED],
            [x.primal for x in enters if x.op in _PAIRED],
        ]
        can_cross = all(x.op in _CROSSED for x in (*leaves, *enters)) and loops[0] == loops[1]
        if not (can_cross and all(x.op in _SHARED for x in around)):
            return None
        inputs = [x for x in wanted if x not in made]
        return Recomputation(forward[::-1], inputs, backward, residuals, around, leaves, enters)

    def _source(self, value: Value, made: Container[Value]) -> Value | None:
        """The one of `made` that a value is, once followed out of calls and loops and into them."""
        wanted, stacked, mapped = value, 0, 0
        while value not in made:
            holder = None if value.producer is None else self._nodes[value.producer]
            if value in self._passed:
                outer, taker = self._passed[value]
                stacked += len(outer.shape) - len(value.shape)
                value, mapped = outer, mapped + (taker.op == "shard_map")
            elif holder and holder.op in _CROSSED and holder.phase != "backward":
                body, position = holder.bodies[0], holder.outputs.index(value)
                if position < len(body.carries):
                    return None
                value, stacked = body.outputs[position], stacked - (holder.op == "scan")
                mapped -= holder.op == "shard_map"
            else:
                return None
        return None if stacked or mapped or value.shape != wanted.shape else value
