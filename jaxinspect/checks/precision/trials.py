"""One recorded run, beside what float64 gives for it."""

from collections.abc import Sequence
from itertools import pairwise
from typing import Any, NamedTuple

import numpy as np

from ...execute.frames import UnavailableError
from ...execute.runs import Run
from ...execute.summaries import is_numeric
from ...hooks import tags
from ...jaxpr import jaxprs
from ...model import Finding, Graph, Node, Value
from ...numerics.errors import EPS32, eps_of, on_host
from ...numerics.float64 import Float64
from ...numerics.reports import result_names
from ...numerics.sides import Side, is_sampler
from ...recorder.entries import is_deleted
from ...runtime.arrays import is_key
from ..expansions import RecordedNodes
from ..locations import locate

KIND = "precision"
STEPPED_OPERATIONS = 3_000
"""Compiling a longer loop is quicker than stepping through it."""
_LIVE_ARRAYS = 4


class Result(NamedTuple):
    name: str
    position: int
    value: Value
    real: Any
    exact: Any


def coarsest(graph: Graph) -> float:
    """The largest spacing among the dtypes that it computes in."""
    dtypes = {x.dtype for node in graph.nodes for x in node.outputs if x.type.is_inexact}
    return max(map(eps_of, dtypes), default=0.0)


def is_16_bit(graph: Graph) -> bool:
    return coarsest(graph) > EPS32


def fits(run: Run, budget: int) -> bool:
    """Whether its results, what it saves for a backward pass, and a few more arrays fit, wide."""
    graph = run.graph
    largest = max((x.nbytes for node in graph.nodes for x in node.outputs), default=0)
    held = sum(x.nbytes for x in graph.outputs) + sum(x.nbytes for x in graph.residuals)
    return (4 if is_16_bit(graph) else 2) * (held + _LIVE_ARRAYS * largest) <= budget


def _left_by_differentiation(jaxpr: Any) -> set[int]:
    """The positions of the results that a forward pass outside jit made, other than its loss.

    One that nothing reads is no result: JAX saved it for a derivative that was never needed.
    """
    marked = [(eqn, tags.marks_of(eqn.source_info.name_stack)) for eqn in jaxpr.eqns]
    passes = [(eqn, x.is_backward) for eqn, x in marked if x.is_differentiated or x.is_backward]
    left: set[Any] = set()
    for (eqn, is_backward), (_, is_next_backward) in pairwise([*passes, (None, False)]):
        if eqn and not is_backward:
            left.update(x for x in eqn.outvars if x.aval.shape or not is_next_backward)
    return {n for n, x in enumerate(jaxpr.outvars) if type(x) is not jaxprs.Literal and x in left}


class Trial:
    def __init__(self, run: Run, recorded: Run | None = None) -> None:
        """It raises `NotReplayableError`. `recorded` is the run that `run` was rewritten from."""
        self.run, self.recorded = run, recorded or run
        jaxpr = jaxprs.open_jaxpr(run.jaxpr)
        self.own, self.wide = Side(run, STEPPED_OPERATIONS), Float64(run, STEPPED_OPERATIONS)
        # Outside jit, the random numbers are at hand.
        drawn = (x for eqn in jaxpr.eqns for x in eqn.outvars if is_sampler(eqn) or is_key(x.aval))
        known = {x: run.seen[x] for x in drawn if x in run.seen and not is_deleted(run.seen[x])}
        self.own.known = self.wide.known = known
        values: Sequence[Value | None] = run.graph.outputs
        names = result_names(run.graph)
        if run.names is not None:
            values = [run.values.get(x) for x in jaxpr.outvars]  # type: ignore[arg-type]
            names = ["the result"] * len(values)
        rows = [
            (name, position, value, real)
            for position, (name, value, real) in enumerate(
                zip(names, values, run.outputs, strict=False)
            )
            if value and self.are_at_hand([real])
        ]
        dropped = (
            _left_by_differentiation(jaxpr)
            if run.trace is None and run.names is not None
            else set()
        )
        wanted = [x for x in rows if is_numeric(x[3]) and x[1] not in dropped]
        exact = self.wide.frame(0).values([x[2] for x in wanted])
        self.results = [
            Result(*row, array)
            for row, array in zip(wanted, exact, strict=True)
            if not isinstance(array, UnavailableError)
        ]
        self.is_blind = bool(run.outputs) and not self.results and (bool(wanted) or not rows)
        """Whether it has results to judge, and none could be."""

    @staticmethod
    def are_at_hand(arrays: Sequence[Any]) -> bool:
        return not any(
            x is None or is_deleted(x) or not getattr(x, "is_fully_addressable", True)
            for x in arrays
        )

    def recorded_node(self, node: Node) -> Node | None:
        if self.run is self.recorded:
            return node
        return RecordedNodes(self.recorded).twin_of(node, self.run)

    def sizes(self) -> dict[str, float]:
        return {x.name: float(np.abs(on_host(x.exact)).max(initial=0)) for x in self.results}


def finding_at(run: Run, node: Node | None, cause: str, *words: str) -> Finding:
    """`words` are its title, message and remedy."""
    title, message, remedy = words
    at = (node and node.location) or run.location
    finding = Finding(KIND, "warning", at, title, message, remedy, cause=cause, trace=run.trace)
    finding.step = run.number if run.trace else None
    if node:
        finding.phase = node.phase
        finding.node = node.id if run.trace and run.trace.graph is run.graph else None
        locate(finding, node)
    return finding
