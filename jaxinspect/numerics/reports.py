"""Puts what a search found into the user's terms."""

import math
from collections.abc import Callable, Iterable, Sequence
from typing import Any

import jax.numpy as jnp

from ..model import Graph, Node, Value
from ..model.partings import Operand, Parting
from ..model.primitives import LOOPS
from ..render.numbers import distinct_texts
from ..render.partings import error_text
from .origins import Cause, Origin, Reading
from .sweeps import Observation, Place

_MOST_OPERANDS = 4


def result_names(graph: Graph) -> list[str]:
    names, count = graph.body.output_names, len(graph.outputs)
    if len(names) == count and all(names):
        return list(names)
    return ["result"] if count == 1 else [f"result[{n}]" for n in range(count)]


def operation(node: Node) -> str:
    """Such as "`sub`", or "`mul` in the derivative of `tanh`"."""
    name = node.title or node.op
    within = node.call.name if node.call.kind == "operation" else ""
    if node.phase == "backward" and node.role != "recomputed":
        return f"`{name}` in the derivative" + (f" of `{within}`" if within else "")
    return f"`{name}`"


def loop_steps(graph: Graph, place: Place) -> dict[int, int]:
    pairs = zip(place[::2], place[1::2], strict=True)
    return {number: step for number, step in pairs if graph.nodes[number].op in LOOPS}


def parting_at(
    graph: Graph, node: Node | None, place: Place, cause: str, message: str, error: float
) -> Parting:
    parting = Parting(cause, message, error, loop_steps=loop_steps(graph, place))
    if node:
        parting.node, parting.location = node.id, node.location
        parting.path, parting.phase = node.module, node.phase
    return parting


def texts_of(*readings: Reading) -> list[str]:
    """Ours and theirs, for each reading in turn."""
    numbers = [
        x if reading.value.type.is_inexact or not math.isfinite(abs(x)) else int(x.real)
        for reading in readings
        for x in reading[1:]
    ]
    return distinct_texts(numbers)


def _name_of(graph: Graph, value: Value) -> str:
    maker = "" if value.producer is None else graph.nodes[value.producer].op
    return f"{value.name or maker or 'constant'} {value.type}"


def operands_of(graph: Graph, readings: Sequence[Reading]) -> list[Operand]:
    shown = readings[:_MOST_OPERANDS]
    texts = iter(texts_of(*shown))
    return [Operand(_name_of(graph, x.value), next(texts), next(texts)) for x in shown]


def element(index: Sequence[int]) -> str:
    return f" at {list(index)}" if index else ""


def explanation(origin: Origin, other: str = "float64") -> str:
    """What the operation does to the error, with its numbers."""
    hop, node, related = origin.hop, origin.hop.at.node, origin.rounded_at
    dtype, (ours, theirs) = hop.result.value.dtype, texts_of(hop.result)
    gives = f"{ours}{element(hop.index)}, where {other} gives {theirs}"
    later = f"The {operation(related)} at {related.location} magnifies that." if related else ""
    if node is None:
        name = hop.at.value.name or "an argument"
        return f"`{name}` is rounded to {dtype} on the way in: it becomes {gives}. {later}".strip()
    op = operation(node)
    inherits = f"Its operands were off by only {error_text(hop.inherited)}."
    inherits = inherits if hop.inherited else "Its operands are the same on both sides."
    if origin.cause in (Cause.CANCELLATION, Cause.NOISE):
        terms = " and ".join(texts_of(*hop.operands)[::2])
        what = "its terms nearly cancel" if hop.is_cancelling else f"{terms} nearly cancel"
        return (
            f"Cancellation in {op}: {what}, which leaves mostly the rounding of {dtype}. "
            f"It gives {gives}. {inherits}"
        )
    if origin.cause is Cause.OVERFLOW:
        limit = float(jnp.finfo(dtype).max)
        return f"{op} overflows {dtype}, which ends at {limit:.5g}. It gives {gives}."
    if origin.cause is Cause.UNDERFLOW:
        limit = float(jnp.finfo(dtype).tiny)
        return f"{op} underflows {dtype}, which loses digits below {limit:.2g}. It gives {gives}."
    if origin.cause is Cause.WRAPPED:
        gives = gives.replace("float64", "int64")
        return f"{op} overflows the integer type {dtype}, and wraps round. It gives {gives}."
    return {
        Cause.ROUNDED: f"{op} rounds to {dtype}, and loses digits: it gives {gives}. {later}",
        Cause.AMPLIFIED: f"{op} magnifies the rounding of its operand, which has lost the digits "
        f"that matter in {dtype}. It gives {gives}. {inherits}",
        Cause.ACCUMULATED: f"{op} adds small terms to a large sum in {dtype}, and their rounding "
        f"piles up. It gives {gives}.",
        Cause.INEXACT: f"{op} itself loses digits in {dtype}. It gives {gives}. {inherits}",
        Cause.THRESHOLD: f"An operand of {op} is within rounding of a threshold, and falls on the "
        f"other side of it. It gives {gives}.",
        Cause.STEPS: f"The loop takes another number of steps, and gives {gives}.",
    }.get(
        origin.cause,
        f"No one operation makes the error. Rounding grows little by little, and at {op} it is "
        f"more than {dtype} explains. It gives {gives}.",
    ).strip()


def parting_of(graph: Graph, origin: Origin, message: str) -> Parting:
    hop = origin.hop
    parting = parting_at(
        graph, hop.at.node, hop.at.place, origin.cause.value, message, origin.error
    )
    parting.inherited = hop.inherited if hop.at.node else 0.0
    parting.operands = operands_of(graph, hop.operands)
    if hop.at.node is None and origin.rounded_at:
        parting.location = origin.rounded_at.location
    return parting


def errors_by_node(
    observations: Iterable[Observation], error_of: Callable[[Observation], Any]
) -> dict[int, float]:
    """The largest of each node's errors, over its results and the steps of its loops."""
    found: dict[int, float] = {}
    for at in observations:
        if at.node and at.value in at.node.outputs and (error := error_of(at)) is not None:
            found[at.node.id] = max(found.get(at.node.id, 0.0), error)
    return found
