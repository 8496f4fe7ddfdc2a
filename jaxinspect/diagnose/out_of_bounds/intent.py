"""Whether an index is out of bounds on purpose, or to no effect."""

from typing import Any

import jax
import numpy as np

from ...compat import jaxprs, silencing
from ...execute.frames import LOOPS, Frame
from ...model import Node, Value
from ...recorder.entries import Entry, Operation
from .accesses import Access

_MOST_OPERATIONS = 80
_SELECTING = {"select_n", "and", "or"}
_WEIGHTING = {"mul", "dot_general"}
_PASSING = {"squeeze", "reshape", "broadcast_in_dim", "convert_element_type", "add", "subtract"}
_SENTINEL_DEPTH = 16


def is_sentinel(frame: Frame, node: Node, access: Access, index: int) -> bool:
    """Whether a `where` put this very number there, as in `x.at[where(keep, i, len(x))]`."""
    values = [node.inputs[x] for x in access.operands]
    for _ in range(_SENTINEL_DEPTH):
        producers = [x for x in dict.fromkeys(map(frame.producer, values)) if x]
        for producer in producers:
            if producer.op == "jit" and frame.equation(producer).params["name"] == "_where":
                scalars = [x for x in producer.inputs[1:] if not x.shape]
                is_array = any(x.shape for x in producer.inputs[1:])
                if any((is_array or x.literal) and frame.value(x) == index for x in scalars):
                    return True
        values = [x for producer in producers for x in producer.inputs]
    return False


def may_be_masked(entry: Entry, operation: Operation) -> bool:
    """Without a replay, anything around a loose operation that could be a mask counts as one."""
    position = next(i for i, x in enumerate(entry.operations) if x is operation)
    names = [x.params.get("name", x.primitive.name) for x in entry.operations]
    if names[position] == "scatter-add" and not np.all(np.asarray(operation.args[2])):
        return True
    before = names[max(position - _SENTINEL_DEPTH, 0) : position]
    return "_where" in before or not set(names[position + 1 :]) <= _PASSING


def is_masked(frame: Frame, node: Node, access: Access, is_bad: Any) -> bool:
    """Change what the bad indices gave, and see whether a mask hides the change."""
    operands = [frame.value(x) for x in node.inputs]
    result = frame.value(node.outputs[0])
    if jax.dtypes.issubdtype(result.dtype, jax.dtypes.extended):
        return False
    if node.op == "gather":
        options = {"mode": jax.lax.GatherScatterMode.FILL_OR_DROP, "fill_value": False}
        eqn = access.eqn.replace(params=access.eqn.params | options)
        affected = ~np.asarray(silencing.apply(eqn, [np.ones(access.shape, bool), operands[1]])[0])
    elif node.op == "jit":
        affected = np.expand_dims(is_bad, access.axes[0])
    elif node.op == "scatter-add" and _adds_nothing(np.asarray(operands[2]), is_bad):
        return True
    elif is_bad.all():
        affected = np.array(True)
    else:
        return False
    plain = np.asarray(result)
    other = ~plain if plain.dtype == bool else np.where(plain == plain, plain, 0) + 1
    changed = np.where(affected, other, plain).astype(plain.dtype)
    return _Spread().is_hidden(frame, node, {node.outputs[0]: changed})


def _adds_nothing(updates: Any, is_bad: Any) -> bool:
    return updates.shape[: is_bad.ndim] == is_bad.shape and not updates[is_bad].any()


class _Spread:
    """Follows a change through the operations after it."""

    def __init__(self) -> None:
        self._room = _MOST_OPERATIONS
        self._has_mask = False

    def is_hidden(self, frame: Frame, start: Node, changed: dict[Value, Any]) -> bool:
        touched = set(changed)
        for node in frame.body.nodes[frame.body.nodes.index(start) + 1 :]:
            if touched.isdisjoint(node.inputs):
                continue
            touched.update(node.outputs)
            eqn = frame.equation(node)
            ops = {node.op} | {
                x[-1].primitive.name for _, y in jaxprs.bodies_of(eqn) for x in jaxprs.walk(y)
            }
            self._has_mask |= bool(ops & _SELECTING)
            if changed.keys().isdisjoint(node.inputs):
                continue
            self._room -= 1
            if self._room < 0 or node.op in LOOPS or silencing.obstacle_of(eqn):
                return False
            operands = [changed[x] if x in changed else frame.value(x) for x in node.inputs]
            results = zip(node.outputs, silencing.apply(eqn, operands), strict=True)
            differing = {x: y for x, y in results if not _is_same(y, frame.value(x))}
            self._has_mask |= not differing and bool(ops & _WEIGHTING)
            changed |= differing
        return self._leave(frame, changed)

    def _leave(self, frame: Frame, changed: dict[Value, Any]) -> bool:
        body, parent, holder = frame.body, frame.parent, frame.node
        if changed.keys().isdisjoint(body.outputs):
            return self._has_mask
        if parent is None or holder is None or any(end in changed for end, _ in body.carries):
            return False
        pairs = zip(holder.outputs, body.outputs, strict=True)
        outer = {x: changed[y] for x, y in pairs if y in changed}
        if holder.op == "scan":
            for value, row in outer.items():
                outer[value] = np.array(parent.value(value))
                outer[value][parent.loop(holder).row_of(frame.step)] = row
        return self.is_hidden(parent, holder, outer)


def _is_same(ours: Any, theirs: Any) -> bool:
    if jax.dtypes.issubdtype(ours.dtype, jax.dtypes.extended):
        return bool((ours == theirs).all())
    ours, theirs = np.asarray(ours), np.asarray(theirs)
    return bool(((ours == theirs) | ((ours != ours) & (theirs != theirs))).all())
