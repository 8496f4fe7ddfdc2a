"""Leads from a `shard_map` that was rewritten for one device back to the recorded graph."""

from collections import defaultdict
from collections.abc import Hashable, Mapping, Sequence
from itertools import islice
from typing import Any

from ..execute.runs import Run
from ..hooks import tags
from ..jaxpr.bodies import walk
from ..jaxpr.jaxprs import Equation
from ..jaxpr.mesh_axes import is_named
from ..model import Node
from ..model.primitives import MAPS


class RecordedNodes:
    """A run's nodes, by the tracebacks of their equations, which a rewrite keeps."""

    def __init__(self, run: Run) -> None:
        self._found = defaultdict[Hashable, list[tuple[Node, ...]]](list)
        nested: list[Node] = []
        for node, path in zip(run.graph.nodes, walk(run.jaxpr, revisit=True), strict=False):
            nested[len(path) - 1 :] = [node]
            self._found[_origin_of(path)].append(tuple(nested))

    def of(self, path: Sequence[Equation]) -> tuple[Node, ...]:
        """The node that a rewritten equation comes from, after those around it. It may be empty."""
        found = self._found.get(_origin_of(path), [()])
        return next((x for x in found if x and x[-1].op == path[-1].primitive.name), found[0])

    def twin_of(self, node: Node, rewritten: Run) -> Node | None:
        """The node that one of a rewritten run's comes from."""
        path = next(islice(walk(rewritten.jaxpr, revisit=True), node.id, None))
        return found[-1] if (found := self.of(path)) else None


def _origin_of(path: Sequence[Equation]) -> Hashable:
    """A derivative has the traceback of its forward operation."""
    around = (x for x in path[:-1] if x.primitive.name not in MAPS)
    is_backward = any(tags.marks_of(x.source_info.name_stack).is_backward for x in path)
    return is_backward, *(id(x.source_info.traceback) for x in (*around, path[-1]))


def on_shard(shard: Mapping[Any, int]) -> str:
    """Words for a place along each mesh axis, to follow others. Empty if there is none."""
    axes = ", ".join(f"{x}={n}" if is_named(x) else f"{n}" for x, n in shard.items())
    return f" on shard {axes}" if shard else ""
