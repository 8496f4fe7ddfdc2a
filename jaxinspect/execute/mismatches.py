"""Where a replay, one operation at a time, gives another result than the compiled program.

XLA fuses operations and rounds differently. Cancellation can make that difference large.
"""

from bisect import bisect_left
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import cache
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from ..hooks.replaying import replaying
from ..jaxpr import jaxprs, side_effects
from ..jaxpr.dataflow import GRAPH, backward_slice
from ..model import Node, Value
from ..model.primitives import BRANCHES
from ..model.text import for_stdout, printable
from ..recorder.entries import is_deleted
from ..render.numbers import distinct_texts
from .frames import Frame, UnavailableError, is_call
from .runs import Run
from .summaries import is_numeric

_TOLERANCE = 1e-3
_SAMPLE = 10_000


@dataclass(frozen=True, repr=False)
class Mismatch:
    """A result that the compiled program and the debugger's own steps disagree on."""

    name: str
    index: tuple[int, ...]
    """The element that differs most."""
    compiled: Any
    stepped: Any
    node: Node | None
    """The first operation whose value changes when it is compiled with those before it."""

    @for_stdout
    def __str__(self) -> str:
        compiled, stepped = distinct_texts([self.compiled, self.stepped])
        element = f" at {list(self.index)}" if self.index else ""
        text = (
            f"The compiled run gives {compiled} for {self.name}{element}, "
            f"but one operation at a time gives {stepped}."
        )
        if self.node:
            place = f" at {self.node.location}" if self.node.location else ""
            text += (
                f" They part at node {self.node.id}, the `{self.node.op}`{place}, "
                "where XLA's fused code rounds differently."
            )
        return printable(text)

    def __repr__(self) -> str:
        return printable(f"<Mismatch in {self.name}: {self.compiled}, not {self.stepped}>")


def real_results(run: Run) -> dict[Value, Any]:
    """What the run gave at its top level. Results that were not kept are computed as it ran."""
    if run.names is not None:
        pairs = [(run.values[var], x) for var, x in run.seen.items() if var in run.values]
        return {value: x for value, x in pairs if not is_deleted(x)}
    results = run.outputs
    if not results or any(x is None or is_deleted(x) for x in results):
        results = _run_again(run) or results
    kept = zip(run.graph.outputs, results, strict=False)
    return {value: x for value, x in kept if x is not None and not is_deleted(x)}


def _run_again(run: Run) -> Sequence[Any]:
    """Run the compiled program again. Empty if nothing is jitted, or it needs a callback."""
    is_jitted = run.trace is not None and run.trace.kind == "jit"
    if not (is_jitted or any(node.op == "jit" for node in run.graph.body.nodes)):
        return ()
    if side_effects.has_obstacle(run.jaxpr):
        return ()

    def evaluate(*inputs: Any) -> list[Any]:
        return jaxprs.evaluate(side_effects.strip_effects(run.jaxpr), inputs)

    with replaying(run.context):
        results: list[Any] = (jax.jit(evaluate) if is_jitted else evaluate)(*run.inputs)
    return results


def worst_element(compiled: Any, stepped: Any) -> tuple[tuple[int, ...], Any, Any] | None:
    """The index and both values where two arrays differ most, if by more than rounding."""
    if compiled is stepped or not (is_numeric(compiled) and compiled.size):
        return None
    with replaying():
        a, b = np.asarray(compiled), np.asarray(stepped)
        is_inexact = jnp.issubdtype(a.dtype, jnp.inexact)
        excess = _excess(a, b) if is_inexact else np.where(a != b, np.inf, 0)
    index = np.unravel_index(np.argmax(excess), a.shape)
    if excess[index] <= 1:
        return None
    return tuple(map(int, index)), a[index].item(), b[index].item()


def _excess(a: Any, b: Any) -> Any:
    """Each difference, in units of what rounding alone explains."""
    tolerance = max(_TOLERANCE, 8 * float(jnp.finfo(a.dtype).eps))
    wide = np.result_type(np.float32, a.dtype) if a.dtype.itemsize > 2 else np.float32
    a, b = a.astype(wide), b.astype(wide)
    sizes = np.abs(a.ravel()[:: a.size // _SAMPLE + 1])
    sizes = np.sort(sizes[np.isfinite(sizes) & (sizes > 0)])
    # An element that happens to be near zero is judged by the size of a typical one.
    typical = sizes[(sizes.size - 1) // 2] if sizes.size else 0
    excess = np.abs(a - b) / (tolerance * (np.abs(a) + typical))
    is_same = (a == b) | (np.isnan(a) & np.isnan(b))
    return np.where(is_same, 0, np.where(np.isnan(excess), np.inf, excess))


def first_changed(
    frame: Frame, value: Value, differs: Callable[[Any, Any], object] = worst_element
) -> Node | None:
    """The first node behind `value` whose result changes when it is compiled.

    It bisects, and each trial compiles a part of the program. `differs` takes a compiled result
    and the frame's own.
    """

    @cache
    def is_changed(node: Node) -> bool:
        if frame.obstacle(node):
            return False
        try:
            return any(map(differs, fused_results(frame, node), map(frame.value, node.outputs)))
        except UnavailableError:
            return False

    node = frame.producer(value)
    if node is None or not is_changed(node):
        return None
    while True:
        earlier = _needed_for(frame, node)
        node = earlier[bisect_left(earlier[:-1], True, key=is_changed)]
        # Bisection can land after the first change, since unrelated branches lie between.
        makers = filter(None, map(frame.producer, node.inputs))
        changed = next(filter(is_changed, makers), None)
        if changed is None:
            break
        node = changed
    if is_call(node) or node.op in BRANCHES:
        inner = frame.enter(node)
        inside = (first_changed(inner, x, differs) for x in inner.body.outputs)
        return next(filter(None, inside), node)
    return node


def _needed_for(frame: Frame, last: Node) -> list[Node]:
    """The nodes that `last` depends on, then `last`. A callback's result counts as an input."""
    nodes = [x for x in frame.body.nodes if x.id < last.id and not frame.obstacle(x)]
    return [*(nodes[x] for x in backward_slice(nodes, last.inputs, ir=GRAPH).positions), last]


def fused_results(frame: Frame, last: Node) -> list[Any]:
    """The results of a node, compiled as one program with all that it depends on in its frame."""
    nodes = _needed_for(frame, last)
    made = {value for node in nodes for value in node.outputs}
    taken = dict.fromkeys(x for node in nodes for x in node.inputs if x not in made)
    literals = {x: frame.value(x) for x in taken if x.literal is not None}
    arguments = {x: frame.value(x) for x in taken if x.literal is None}

    def fused(*arrays: Any) -> list[Any]:
        known = literals | dict(zip(arguments, arrays, strict=True))
        for node in nodes:
            results = side_effects.apply_without_effects(
                frame.equation(node), [known[x] for x in node.inputs]
            )
            known.update(zip(node.outputs, results, strict=True))
        return [known[x] for x in last.outputs]

    with replaying(frame.context):
        return [*jax.jit(fused)(*arguments.values())]
