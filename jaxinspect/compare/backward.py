"""What differs in two backward passes beyond what follows from their forward passes."""

from collections.abc import Collection, Mapping

from ..model import Node
from .changes import ops_text
from .outlines import ADJUSTMENTS, BoxedGraph
from .settings import Retyping, settings_of

_OF_BROADCASTING = {*ADJUSTMENTS, "reduce_sum", "reshape", "squeeze"}


def backward_edit(
    before: BoxedGraph, after: BoxedGraph, edited: Collection[int], rewired: Mapping[int, str]
) -> str:
    """Describe a change that is in the backward pass alone.

    A changed derivative rule or checkpoint policy. `edited` are forward nodes that changed.
    """
    old, new = before.graph.nodes, after.graph.nodes
    if len(old) == len(before.nodes) and len(new) == len(after.nodes):
        return ""
    if before.ops != after.ops or len(before.graph.outputs) != len(after.graph.outputs):
        return ""
    old_ops, new_ops = ([node.op for node in nodes] for nodes in (old, new))
    if old_ops != new_ops:
        is_retyped = before.types != after.types
        own = [[x for x in ops if x not in _OF_BROADCASTING] for ops in (old_ops, new_ops)]
        return "" if edited or (is_retyped and own[0] == own[1]) else ops_text(old_ops, new_ops)

    retyping, forward = Retyping(), set(after.nodes)
    for was, now in zip(before.nodes, after.nodes, strict=True):
        retyping.add((*was.inputs, *was.outputs), (*now.inputs, *now.outputs))
    for was, now in zip(old, new, strict=True):
        if now in forward or _may_follow(now, edited):
            continue
        settings = settings_of(was, before.with_digests), settings_of(now, after.with_digests)
        if settings[0] != settings[1] and (edit := next(retyping.edits(*settings, False), "")):
            return edit
        if now.id in rewired and not edited:
            return rewired[now.id]
    return ""


def _may_follow(node: Node, edited: Collection[int]) -> bool:
    return bool(edited) and (node.primal is None or node.primal in edited or bool(node.bodies))
