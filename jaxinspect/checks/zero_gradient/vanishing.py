"""Follows a gradient that is all zeros up the backward pass, to where it became so."""

from typing import Any, NamedTuple

import numpy as np

from ...execute.frames import Frame
from ...model import Node, Value


class Vanishing(NamedTuple):
    node: Node
    """The backward node that takes a gradient, and gives zeros."""
    zero_factor: Value | None
    """A value of the forward pass that it reads, if that is all zeros."""


def is_zero(array: Any) -> bool:
    return not np.asarray(array).any()


def vanishing_of(frame: Frame, gradient: Value) -> Vanishing | None:
    """None if that lies outside this frame, or is a factor of a literal 0.

    It raises `UnavailableError` for a value that the frame cannot give.
    """
    node = frame.producer(gradient)
    while node:
        taken = [x for x in node.inputs if _is_cotangent(frame, x)]
        if not taken or not all(is_zero(frame.value(x)) for x in taken):
            break
        node = frame.producer(taken[0])
    if node is None or node.phase != "backward":
        return None
    if node.op == "mul" and any(_is_filler(frame, x) for x in node.inputs):
        return None
    factors = (x for x in node.inputs if x.type.is_inexact and not _is_filler(frame, x))
    saved = (x for x in factors if not _is_cotangent(frame, x))
    return Vanishing(node, next((x for x in saved if is_zero(frame.value(x))), None))


def _is_cotangent(frame: Frame, value: Value) -> bool:
    node = frame.producer(value)
    if not (node and value.type.is_inexact) or _is_filler(frame, value):
        return False
    if node.phase == "backward":
        return node.role not in ("residual", "recomputed")
    return node.op.startswith("psum")


def _is_filler(frame: Frame, value: Value) -> bool:
    """True for the zeros that the derivative of a `where` selects in place of a gradient."""
    node = frame.producer(value)
    source = node.inputs[0] if node and node.op == "broadcast_in_dim" else value
    return source.literal is not None and is_zero(frame.value(source))
