"""Whether a mask, such as a `where`, keeps a value from the results."""

from collections.abc import Sequence
from typing import Any

import numpy as np

from ..hooks.replaying import replaying
from ..jaxpr.dataflow import GRAPH, BackwardAnalysis
from ..model import Body, Node, Value
from ..model.primitives import LOOPS
from ..runtime.arrays import numbers_of
from .frames import Frame

_MOST_OPERATIONS = 80
_SELECTING = {"select_n", "and", "or"}
_WEIGHTING = {"mul", "dot_general"}


def is_hidden(frame: Frame, node: Node, changed: dict[Value, Any]) -> bool | None:
    """Whether a mask hides this change to a node's results. None if it cannot be followed.

    It raises `UnavailableError`.
    """
    with replaying(frame.context):
        return _Change().is_hidden(frame, node, dict(changed))


_UNUSED, _SELECTED, _EXPOSED = range(3)


class _Exposure(BackwardAnalysis[int]):
    """Whether a value reaches the results of its body directly, or only through a selection."""

    bottom, ir, entered, visits_unreached = _UNUSED, GRAPH, frozenset(), True

    def join(self, facts: Sequence[int]) -> int:
        return max(facts, default=_UNUSED)

    def transfer(self, eqn: Node, results: Sequence[int]) -> Sequence[int]:
        if "select_n" in _ops_of(eqn) and eqn.op not in LOOPS:
            return [_SELECTED] * len(eqn.inputs)
        return super().transfer(eqn, results)


def guarded_nodes(body: Body) -> set[Node]:
    """The nodes that reach the results of their body only through a selection."""
    analysis, facts = _Exposure(), dict.fromkeys(body.outputs, _EXPOSED)
    analysis.propagate(body.nodes, facts)
    return {
        node
        for node in body.nodes
        if analysis.join([facts.get(value, _UNUSED) for value in node.outputs]) == _SELECTED
    }


def may_be_unselected(frame: Frame, node: Node) -> bool:
    """True if the node feeds only a select, as a branch of a `cond` under `vmap` does."""
    if node in guarded_nodes(frame.body):
        return True
    return bool(frame.parent and frame.node and may_be_unselected(frame.parent, frame.node))


def _ops_of(node: Node) -> set[str]:
    return {node.op}.union(*(_ops_of(inner) for body in node.bodies for inner in body.nodes))


class _Change:
    """Follows a change through the operations after it."""

    def __init__(self) -> None:
        self._room = _MOST_OPERATIONS
        self._has_mask = False

    def is_hidden(self, frame: Frame, start: Node, changed: dict[Value, Any]) -> bool | None:
        touched = set(changed)
        for node in frame.body.nodes[frame.body.nodes.index(start) + 1 :]:
            if touched.isdisjoint(node.inputs):
                continue
            touched.update(node.outputs)
            ops = _ops_of(node)
            self._has_mask |= bool(ops & _SELECTING)
            if changed.keys().isdisjoint(node.inputs):
                continue
            self._room -= 1
            if self._room < 0 or node.op in LOOPS or frame.obstacle(node):
                return None
            operands = [changed[x] if x in changed else frame.value(x) for x in node.inputs]
            results = zip(node.outputs, frame.apply(node, operands), strict=True)
            differing = {x: y for x, y in results if not _is_same(y, frame.value(x))}
            self._has_mask |= not differing and bool(ops & _WEIGHTING)
            changed |= differing
        return self._leave(frame, changed)

    def _leave(self, frame: Frame, changed: dict[Value, Any]) -> bool | None:
        body, parent, holder = frame.body, frame.parent, frame.node
        if changed.keys().isdisjoint(body.outputs):
            return self._has_mask
        if parent is None or holder is None:
            return False
        if any(end in changed for end, _ in body.carries):
            return None
        pairs = zip(holder.outputs, body.outputs, strict=True)
        outer = {x: frame.as_result(x, changed[y]) for x, y in pairs if y in changed}
        return self.is_hidden(parent, holder, outer)


def _is_same(ours: Any, theirs: Any) -> bool:
    ours, theirs = np.asarray(numbers_of(ours)), np.asarray(numbers_of(theirs))
    return bool(((ours == theirs) | ((ours != ours) & (theirs != theirs))).all())
