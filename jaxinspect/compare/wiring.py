"""Finds the nodes that read other values than they did."""

from collections import defaultdict
from collections.abc import Hashable, Iterable, Iterator, Sequence

from ..model import Node, Value
from .dataflow import Dataflow, made_by
from .outlines import ADJUSTMENTS, BoxedGraph
from .ports import arguments_of, paired
from .settings import literal_text, literals_of

REWIRED = "it reads other values"
RESULTS = -1
"""Among the ids of nodes, it stands for the graph's results."""


class Wiring:
    """Finds the nodes whose operands come from other nodes than before.

    `found` says how each node of the later graph differs in what it reads, by its id.

    `pairs` are the nodes that correspond. A value that only one side has proves nothing, since
    whatever made it is a change already.
    """

    def __init__(
        self, before: BoxedGraph, after: BoxedGraph, pairs: Sequence[tuple[Node, Node]]
    ) -> None:
        self._before, self._after = before, after
        self._paired = {node for pair in pairs for node in pair}
        self._twins = dict(_twins(before, after, pairs))
        self._known = {*self._twins, *self._twins.values()}
        self._known |= before.flow.constants | after.flow.constants
        # With more or fewer weights, an inserted layer may be taken for its equal neighbour.
        self._has_same_ports = len(arguments_of(before.graph)) == len(arguments_of(after.graph))
        self._digests = {x.digest for x in after.flow.constants}
        self._moves: dict[tuple[Hashable, Hashable], list[int]] = defaultdict(list)
        self.found: dict[int, str] = {}

        for old, new in pairs:
            self._compare(before.flow.reads(old), after.flow.reads(new), new.id)
        self._compare(before.flow.results, after.flow.results, RESULTS)
        for (was, now), readers in self._moves.items():
            if self._has_same_ports or (now, was) in self._moves:
                self.found |= dict.fromkeys(readers, REWIRED)

    def _compare(self, old_reads: list[Value], new_reads: list[Value], reader: int) -> None:
        if len(old_reads) != len(new_reads):
            return
        before, after = self._before.flow, self._after.flow
        for old, new in zip(old_reads, new_reads, strict=True):
            old, new = self._unadjusted(old, before), self._unadjusted(new, after)
            if old in before.constants and new in after.constants:
                self._compare_constants(old, new, reader)
            elif old.literal and new.literal and not (old in self._known and new in self._known):
                was, now = (literal_text(x, self._after.with_digests) for x in (old, new))
                if reader == RESULTS and was != now:  # Any other is among its node's settings.
                    self.found[reader] = f"{was} → {now}"
            elif all(x.literal or x in self._known for x in (old, new)):
                twin = self._twins.get(old, old)
                if twin is not new:
                    self._moves[twin.literal or twin, new.literal or new].append(reader)

    def _unadjusted(self, value: Value, flow: Dataflow) -> Value:
        """The value before any conversion or broadcast that only this side has."""
        for _ in ADJUSTMENTS * 2:
            node = None if value.producer is None else flow.graph.nodes[value.producer]
            if node and node.op in ADJUSTMENTS and node.inputs and node not in self._paired:
                value = flow.source(node.inputs[0])
        return value

    def _compare_constants(self, old: Value, new: Value, reader: int) -> None:
        """Report a changed captured array once, where it is first read."""
        if not (self._after.with_digests and old.digest and new.digest):
            return
        is_shifted = not self._has_same_ports and old.digest in self._digests
        is_retyped = (old.shape, old.dtype) != (new.shape, new.dtype)
        if old.digest != new.digest and not is_shifted and self._twins.get(old) is not new:
            self._twins[old] = new
            other = f"is now {new.type}" if is_retyped else "has other contents"
            self.found[reader] = f"the captured {old.type} {other}"


def _twins(
    before: BoxedGraph, after: BoxedGraph, pairs: Iterable[tuple[Node, Node]]
) -> Iterator[tuple[Value, Value]]:
    old_ports, new_ports = arguments_of(before.graph), arguments_of(after.graph)
    for i, j in paired(old_ports, new_ports):
        if old_ports[i][1] not in before.flow.constants:
            yield old_ports[i][1], new_ports[j][1]
    for old, new in pairs:
        for part in (_outputs, made_by, literals_of) if old.bodies and new.bodies else (_outputs,):
            if len(was := part(old)) == len(now := part(new)):
                yield from zip(was, now, strict=True)


def _outputs(node: Node) -> Sequence[Value]:
    return node.outputs
