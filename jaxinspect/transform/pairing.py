"""Ties each equation of a backward pass to the forward equation that it differentiates.

Tags say so exactly. They are missing where JAX reused a derivative that it worked out before the
recording, and there `inference` takes over.
"""

from bisect import bisect
from collections import defaultdict
from collections.abc import Iterable
from dataclasses import dataclass
from itertools import groupby, takewhile

from ..compat.tags import Tag
from ..model import Body, Node, Value
from .calls import Stack
from .inference import infer_pairs

Path = tuple[Tag, ...]


@dataclass(slots=True)
class Clues:
    """What is known of a node beyond the model."""

    own_tags: Path
    path: Path
    """Its tags, behind those of the equations that hold it."""
    stack: Stack
    holder: Node | None
    is_differentiated: bool


def pair(root: Body, nodes: list[Node], clues: list[Clues]) -> int:
    """Set `primal` on each backward node. Returns how many of those were inferred."""
    pairing = _Pairing(nodes, clues)
    pairing.pair_body(root, None)
    return pairing.inferred


class _Pairing:
    def __init__(self, nodes: list[Node], clues: list[Clues]) -> None:
        self.inferred = 0
        self._nodes, self._clues = nodes, clues
        self._by_path: dict[Path, list[Node]] = defaultdict(list)
        self._by_last_tag: dict[Tag, list[Node]] = defaultdict(list)
        self._consumed: set[Path] = set()
        self._serials: list[tuple[int, int]] = []
        self._readers: dict[Value, list[Node]] = defaultdict(list)

    def pair_body(self, body: Body, holder: Node | None) -> None:
        forward: list[Node] = []
        for is_backward, run in groupby(body.nodes, lambda node: node.phase == "backward"):
            nodes = list(run)
            if is_backward:
                self._pair_run(nodes, forward or self._forward_twin_of(holder, body), holder)
            else:
                forward += nodes
            for node in nodes:
                if not is_backward:
                    self._index(node)
                for inner in node.bodies:
                    self.pair_body(inner, node)

    def _index(self, node: Node) -> None:
        path = self._clues[node.id].path
        for value in node.inputs:
            self._readers[value].append(node)
        for end in range(1, len(path) + 1):
            if path[:end] in self._consumed:  # The same jaxpr, called a second time.
                self._consumed.discard(path[:end])
                self._by_path[path[:end]] = []
            self._by_path[path[:end]].append(node)
        if own := self._clues[node.id].own_tags:
            self._by_last_tag[own[-1]].append(node)
            self._serials.append((own[0].serial, node.id))

    def _forward_twin_of(self, holder: Node | None, body: Body) -> list[Node]:
        """The forward equations that those in a backward equation's body can come from."""
        if holder is None or holder.primal is None:
            return []
        twin = self._nodes[holder.primal]
        if len(twin.bodies) == len(holder.bodies) and twin.op == holder.op:
            hoisted = takewhile(
                lambda x: x.call is twin.call, (self._nodes[i] for i in reversed(range(twin.id)))
            )
            before = list(hoisted)[::-1] if twin.op == "scan" else []
            return before + twin.bodies[holder.bodies.index(body)].nodes
        # A checkpoint's forward pass was inlined.
        level = self._clues[twin.id].holder
        tagged = self._by_path.get(self._clues[holder.id].path)
        return [
            x
            for x in tagged or self._nodes[: twin.id + 1]
            if x.phase != "backward" and self._clues[x.id].holder is level
        ]

    def _pair_run(self, run: list[Node], forward: list[Node], holder: Node | None) -> None:
        for _, same in groupby(run, lambda node: self._clues[node.id].own_tags):
            nodes = list(same)
            clues = self._clues[nodes[0].id]
            if not clues.own_tags:
                self._infer(nodes, forward)
            elif candidates := self._tagged_like(clues.path):
                self._choose(nodes, candidates, clues.own_tags[-1])
            elif neighbour := self._nearest_in_time(clues.own_tags[0], holder):
                _set_primal(nodes, neighbour)
        for node in run:
            if node.primal is None and holder:
                node.primal = holder.primal

    def _tagged_like(self, path: Path) -> list[Node]:
        if path not in self._by_path and path[-1] in self._by_last_tag:
            # Moved out of, or into, another jaxpr: the likeliest is the one with most tags in common.
            found, marks = self._by_last_tag[path[-1]], set(path)
            own = [node for node in found if node.op == path[-1].op] or found
            return [
                max(reversed(own), key=lambda x: len(marks.intersection(self._clues[x.id].path)))
            ]
        for end in range(len(path), 0, -1):
            if path[:end] in self._by_path:
                self._consumed.add(path[:end])
                found = self._by_path[path[:end]]
                level = self._clues[found[0].id].holder
                return [node for node in found if self._clues[node.id].holder is level]
        return []

    def _choose(self, nodes: list[Node], candidates: list[Node], tag: Tag) -> None:
        """One forward operation leaves its own equation, and those that compute what it saves."""
        own = [
            x for x in candidates if x.op == tag.op and self._clues[x.id].own_tags[-1:] == (tag,)
        ]
        if own or len(candidates) == 1:
            _set_primal(nodes, (own or candidates)[0])
        elif tag.op == "jit":  # A `jnp` function, inlined.
            self._infer(nodes, candidates)
        else:
            _set_primal(nodes, self._result_among(candidates))

    def _result_among(self, candidates: list[Node]) -> Node:
        inside = set(candidates)
        results = [node for node in candidates if node.role != "residual"] or candidates
        passed_on = (
            x
            for x in reversed(results)
            for v in x.outputs
            if not inside.issuperset(self._readers[v])
        )
        return next(passed_on, results[-1])

    def _nearest_in_time(self, tag: Tag, holder: Node | None) -> Node | None:
        """A custom rule that computes nothing forwards goes with the operation before it."""
        if (holder and holder.primal is not None) or not self._serials:
            return None
        serials = (
            sorted(x for x in self._serials if self._clues[x[1]].holder is holder) or self._serials
        )
        return self._nodes[serials[max(bisect(serials, (tag.serial, 0)) - 1, 0)][1]]

    def _infer(self, nodes: list[Node], forward: list[Node]) -> None:
        differentiated = [node for node in forward if self._clues[node.id].is_differentiated]
        self.inferred += infer_pairs(nodes, differentiated, lambda node: self._clues[node.id].stack)


def _set_primal(nodes: Iterable[Node], primal: Node) -> None:
    for node in nodes:
        node.primal = primal.id
