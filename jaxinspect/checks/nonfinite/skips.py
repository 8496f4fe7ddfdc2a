"""Tells a step that the program skips on purpose, as loss scaling does, from a fault."""

import itertools
from collections.abc import Iterable

from ...execute.runs import Runs
from ...model import Graph, Value
from ...recorder.entries import Entry, readable
from ...replay.plans import OutOfReachError
from ...transforms.dependence import spread_from_within
from .elements import is_finite

_MOST_SKIPPED = 50
"""In a row. Halving a scale so often takes any float32 gradient back into range."""
_NEAR = 4
"""How many calls after a gradient's the update may come."""


class _Flags(set[Value]):
    """What a test decides, up to where it selects numbers."""

    def update(self, *groups: Iterable[Value]) -> None:
        super().update(x for group in groups for x in group if not x.type.is_inexact)


def is_guarded(graph: Graph, suspects: Iterable[Value] = ()) -> bool:
    """Whether a test for finiteness decides what becomes of its gradients, or of `suspects`."""
    flags = _Flags()
    for node in graph.nodes:
        if node.op == "is_finite" or (node.op in ("ne", "eq") and len({*node.inputs}) == 1):
            flags.update(node.outputs)
    if not flags:
        return False
    tainted = {x for node in graph.nodes if node.phase == "backward" for x in node.outputs}
    tainted.update(suspects)
    spread_from_within(graph, tainted)
    spread_from_within(graph, flags)
    return any(
        node.inputs[0] in flags and not tainted.isdisjoint(node.inputs[1:])
        for node in graph.nodes
        if node.op in ("select_n", "cond") and node.phase != "backward"
    )


def is_skipped(entry: Entry, entries: list[Entry], runs: Runs) -> bool:
    """Whether a guard kept this run's bad values out of the state, and training went on."""
    series = entry.series
    if series.last_good < entry.number and series.count - 1 - series.last_good > _MOST_SKIPPED:
        return False
    calls = (x for x in entries[entries.index(entry) :] if x.is_call)
    for update in itertools.islice(calls, _NEAR):
        graph = runs.run_of(update).graph
        taken = [] if update is entry else _taken_from(entry, update, runs)
        if (update is entry or taken) and is_guarded(graph, [graph.inputs[n] for n in taken]):
            fed_back = {(x.shape, x.dtype) for x in graph.inputs if x.shape}
            state = [
                x for _, x in readable(update.results()) if (x.shape, str(x.dtype)) in fed_back
            ]
            return series.last_good > entry.number or all(map(is_finite, state))
    return False


def _taken_from(entry: Entry, later: Entry, runs: Runs) -> list[int]:
    """The positions of the arguments of a later call that come of a run."""
    if entry.index is None or later.index is None:
        return []
    try:
        return [
            n for n, is_fed in enumerate(runs.steps.log.fed_by(later.index, entry.index)) if is_fed
        ]
    except OutOfReachError:
        return []
