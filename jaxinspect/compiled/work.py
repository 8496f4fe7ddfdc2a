"""What is to be compiled: a run or a part of one, safe to repeat. It needs only shapes."""

import itertools
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from typing import Any

from ..execute.runs import Run
from ..jaxpr.jit_options import placement_of
from ..model import Node
from ..render.box import last_inside
from .annotation import annotate_node_ids
from .parts import Part, part_of


@dataclass(frozen=True)
class Work:
    name: str
    run: Run
    part: Part
    jaxpr: Any
    """A copy of the part's, without side effects, whose compiled form names its nodes."""
    left_out: list[Node]
    """The effects that the copy lacks."""
    pure_callbacks: list[Node]
    effectful: list[Node]
    """The effects that could not be left out, since results depend on them."""

    @property
    def shardings(self) -> list[Any]:
        """Where each argument lives, if it is committed there."""
        return [*map(placement_of, self.part.inputs)]


def work_of(run: Run, nodes: Sequence[int] = (), name: str = "") -> Work:
    """The work of a whole run, or of some of its nodes on the values that reached them."""
    graph = run.graph
    if nodes:
        part = part_of(run, nodes)
        numbers: Iterable[int] = (n for x in part.nodes for n in range(x.id, last_inside(x) + 1))
    else:
        part, numbers = Part(run.jaxpr, graph.body.nodes, run.inputs), itertools.count()
    copy = annotate_node_ids(part.jaxpr, iter(numbers))
    left_out, callbacks, effectful = (
        [graph.nodes[x] for x in found if x < len(graph.nodes)]
        for found in (copy.left_out, copy.pure_callbacks, copy.effectful)
    )
    return Work(name or run.name, run, part, copy.jaxpr, left_out, callbacks, effectful)
