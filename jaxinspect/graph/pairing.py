"""Ties each equation of a backward pass to the forward equation that it differentiates.

Tags say so exactly. They are missing where JAX reused a derivative that it worked out before the
recording, and there `inference` takes over.
"""

from bisect import bisect, bisect_left
from collections import defaultdict
from dataclasses import dataclass
from itertools import groupby, takewhile

from ..hooks.tags import Tag
from ..model import Body, Node, Value
from ..pysource.stacks import Stack
from .inference import infer_pairs

Path = tuple[Tag, ...]
_REACH = 5000
"""How many nodes back to look for the inlined forward pass of an untagged checkpoint."""


@dataclass(slots=True)
class PairingInfo:
    """What pairing needs to know about a node, and the model does not keep."""

    own_tags: Path
    path: Path
    """The tags of the equations that enclose it, then its own."""
    stack: Stack
    holder: Node | None
    is_differentiated: bool


def pair(root: Body, nodes: list[Node], info: list[PairingInfo]) -> int:
    """Set `primal` on each backward node. Returns how many of those were inferred."""
    pairing = _Pairing(nodes, info)
    pairing.pair_body(root, None)
    return len(pairing.inferred)


class _Pairing:
    def __init__(self, nodes: list[Node], info: list[PairingInfo]) -> None:
        self.inferred: set[int] = set()
        self._nodes, self._info = nodes, info
        self._under: dict[Path, list[Node]] = defaultdict(list)
        """The forward nodes, by each prefix of their path."""
        self._own: dict[Path, list[Node]] = defaultdict(list)
        """The tagged operation's own equation, by its whole path and by its last tag alone."""
        self._readers: dict[Value, list[Node]] = defaultdict(list)

    def pair_body(self, body: Body, holder: Node | None) -> None:
        forward: list[Node] = []
        for is_backward, run in groupby(body.nodes, lambda node: node.phase == "backward"):
            nodes = list(run)
            if is_backward:
                self._pair_run(nodes, forward or self._forward_twin_of(holder, body), holder)
            for node in nodes:
                if not is_backward:
                    forward.append(node)
                    self._index(node)
                for inner in node.bodies:
                    self.pair_body(inner, node)

    def _index(self, node: Node) -> None:
        info = self._info[node.id]
        for value in node.inputs:
            self._readers[value].append(node)
        for end in range(1, len(info.path) + 1):
            self._under[info.path[:end]].append(node)
        if info.own_tags and info.path[-1].op == node.op and node.role != "residual":
            for key in {info.path, info.path[-1:]}:
                same = self._own[key]
                # A derivative rule may use the operation again. The first is the function's own.
                if not (same and same[-1].call is node.call):
                    same.append(node)

    def _forward_twin_of(self, holder: Node | None, body: Body) -> list[Node]:
        """The forward equations that those in a backward equation's body can come from."""
        if holder is None or holder.primal is None:
            return []
        twin = self._nodes[holder.primal]
        earlier = (self._nodes[number] for number in range(twin.id - 1, -1, -1))
        if len(twin.bodies) == len(holder.bodies) and twin.op == holder.op:
            hoisted = takewhile(lambda x: twin.op == "scan" and x.call is twin.call, earlier)
            return [*reversed(list(hoisted)), *twin.bodies[holder.bodies.index(body)].nodes]
        # A checkpoint's forward pass was inlined.
        level = self._info[twin.id].holder
        found = self._under.get(self._info[holder.id].path)
        found = found or self._nodes[max(twin.id - _REACH, 0) : twin.id + 1]
        return [x for x in found if x.phase != "backward" and self._info[x.id].holder is level]

    def _pair_run(self, run: list[Node], forward: list[Node], holder: Node | None) -> None:
        if not all(map(self._is_certain, run)):
            self._infer(run, forward)
        groups = groupby(run, lambda node: (self._info[node.id].own_tags, node.primal))
        for nodes in [list(group) for (own_tags, _), group in groups if own_tags]:
            self._pair_by_tag(nodes, forward)
        for node in run:
            if node.op == "add_any" and holder and holder.op == "scan":
                self._pair_sum_over_steps(node)
            if node.primal is None and holder:
                node.primal = holder.primal

    def _pair_sum_over_steps(self, node: Node) -> None:
        """JAX 0.7 gives no source to the sum of a constant's cotangents. It goes with its term."""
        term = node.inputs[1].producer
        if term is None or self._info[node.id].own_tags or not self._info[term].own_tags:
            return
        if (primal := self._nodes[term].primal) is not None:
            self._settle([node], self._nodes[primal], is_exact=term not in self.inferred)

    def _is_certain(self, node: Node) -> bool:
        """Whether a node's tags name one forward node. A cached derivative shares its tags."""
        info = self._info[node.id]
        return (
            bool(info.own_tags)
            and len(self._own.get(info.path, ())) <= 1
            and info.path in self._under
        )

    def _pair_by_tag(self, nodes: list[Node], forward: list[Node]) -> None:
        """Where several forward nodes have the tag, the one nearest the inferred primal wins."""
        path, guess = self._info[nodes[0].id].path, nodes[0].primal
        own = self._own.get(path) or (path not in self._under and self._own.get(path[-1:]))
        if own:
            self._settle(nodes, _nearest(own, guess), is_exact=len(own) == 1)
            return
        prefix = next((path[:n] for n in range(len(path), 0, -1) if path[:n] in self._under), None)
        if prefix is None:
            # A custom rule that computes nothing forwards goes with the operation before it.
            tagged = [x for x in forward if self._info[x.id].own_tags and x.role != "residual"]
            index = bisect(tagged, self._serial(nodes[0]), key=self._serial)
            if tagged:
                self._settle(nodes, tagged[max(index - 1, 0)], is_exact=True)
            return
        under = self._under[prefix]
        level = self._info[under[0].id].holder
        candidates = [node for node in under if self._info[node.id].holder is level]
        if len({node.call for node in candidates}) > 1 and prefix[-1].traceback is None:
            call = _nearest(under, guess).call
            candidates = [node for node in under if node.call is call]
        if prefix[-1].op == "jit" and len(candidates) > 1:  # A `jnp` function, inlined.
            self.inferred.difference_update(node.id for node in nodes)
            self._infer(nodes, candidates)
        else:
            self._settle(nodes, self._result_among(candidates), is_exact=True)

    def _serial(self, node: Node) -> int:
        return self._info[node.id].own_tags[0].serial

    def _result_among(self, candidates: list[Node]) -> Node:
        """The node that gives the result of an inlined custom rule or checkpoint."""
        inside = set(candidates)
        results = [node for node in candidates if node.role != "residual"] or candidates
        passed_on = (
            x
            for x in reversed(results)
            for v in x.outputs
            if not inside.issuperset(self._readers[v])
        )
        return next(passed_on, results[-1])

    def _settle(self, nodes: list[Node], primal: Node, is_exact: bool) -> None:
        for node in nodes:
            node.primal = primal.id
            if is_exact:
                self.inferred.discard(node.id)

    def _infer(self, nodes: list[Node], forward: list[Node]) -> None:
        differentiated = [node for node in forward if self._info[node.id].is_differentiated]
        self.inferred |= infer_pairs(nodes, differentiated, lambda node: self._info[node.id].stack)


def _nearest(nodes: list[Node], number: int | None) -> Node:
    if number is None:
        return nodes[-1]
    index = bisect_left(nodes, number, key=lambda node: node.id)
    return min(nodes[max(index - 1, 0) : index + 1], key=lambda node: abs(node.id - number))
