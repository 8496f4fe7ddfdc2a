"""Two equal starts, of which only one is trained: a target network, or a moving average."""

from collections.abc import Iterable
from typing import Any

from ...execute.runs import Runs
from ...recorder.entries import Entry, strong
from ...runtime.keys import identity_of
from .draws import drawn_by, made_from
from .meetings import History
from .uses import Use

_MOST_GRADIENTS = 4


def is_one_trained(first: Use, second: Use, history: History, runs: Runs) -> bool:
    """Whether a later gradient is taken with respect to what came of just one of two draws."""
    sides = [_given_by(use, runs) for use in (first, second)]
    trained: set[int] = set()
    seen: list[Entry] = []
    for number in range(first.number + 1, len(history)):
        entry, operation = history[number]
        if number > second.number and entry.trace and entry not in seen[-1:]:
            if differentiated := _differentiated(entry):
                seen.append(entry)
                trained |= {i for i, x in enumerate(sides) if not x.isdisjoint(differentiated)}
            if len(seen) >= _MOST_GRADIENTS:
                break
        read = [x for x in sides if not x.isdisjoint(_identities(operation.args))]
        if len(read) == 1 and entry not in seen[-1:]:
            read[0] |= _identities(operation.results)
    return len(trained) == 1


def _given_by(use: Use, runs: Runs) -> set[int]:
    """The results of the use's operation that depend on its draw."""
    if not use.entry.is_call:
        return _identities(use.operation.results)
    run = runs.run_of(use.entry)
    drawn = drawn_by(use, run)
    marked = made_from(drawn, run.graph.body) if drawn else set()
    pairs = zip(run.graph.outputs, use.operation.results, strict=False)
    return _identities(array for value, array in pairs if value in marked)


def _differentiated(entry: Entry) -> set[int]:
    graph = entry.trace.graph if entry.trace else None
    values = [x for x in graph.inputs if x.has_gradient] if graph else []
    if not (graph and values):
        return set()
    if entry.is_call:
        pairs = zip(graph.inputs, entry.operations[0].args, strict=False)
        return _identities(array for value, array in pairs if value.has_gradient)
    return _identities(entry.names.get(x.name) for x in values)


def _identities(arrays: Iterable[Any]) -> set[int]:
    return {identity_of(x) for x in map(strong, arrays) if hasattr(x, "shape")}
