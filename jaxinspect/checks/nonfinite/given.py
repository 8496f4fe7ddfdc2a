"""Whether a bad result may have been written or handed in, as far as it shows without a replay."""

from collections.abc import Iterator
from weakref import WeakKeyDictionary

import numpy as np

from ...execute.runs import Run
from ...jaxpr import jaxprs
from ...jaxpr.dataflow import mark_dependents
from ...jaxpr.result_sources import Source
from ...model import Node, Value
from ...recorder.entries import is_deleted, readable
from .elements import is_finite
from .results import BadResult

_LITERALS = {True: ("nan",), False: ("inf", "-inf")}
_reached = WeakKeyDictionary[Run, dict[tuple[bool, bool], set[Value]]]()
"""By the kind of bad value. It is found once for a run, which can have a thousand bad results."""


def is_intended(result: BadResult) -> bool:
    """True for a value that was written or handed in, as far as one can tell with no replay."""
    if np.isnan(result.number):
        return result.source is Source.WRITTEN_NAN
    is_updated = result.source is Source.INPUT | Source.COMPUTED
    if is_updated and result.index and _has_lost_inputs(result.run):
        return False  # A donated array may as well have overflowed.
    return result.may_be_meant and may_be_given(result)


def is_reduced_from_data(result: BadResult) -> bool:
    """True for a computed scalar of a run that was given an array with NaNs. No one means that."""
    arrays = (x for _, x in readable(result.run.inputs) if x.shape and not is_finite(x))
    is_computed = result.source is Source.COMPUTED and not result.index
    return is_computed and any(np.isnan(np.asarray(x)).any() for x in arrays)


def _has_lost_inputs(run: Run) -> bool:
    return any(x is None or is_deleted(x) for x in run.inputs)


def may_be_given(result: BadResult) -> bool:
    """True if an input or a constant with the same bad value can flow into the result."""
    run, is_nan = result.run, bool(np.isnan(result.number))
    is_new = result.is_always_read and not result.may_be_meant
    if Source.INPUT in result.source and not is_new and _has_lost_inputs(run):
        return True  # Only a replay can tell whether a donated buffer began with it.
    known, kind = _reached.setdefault(run, {}), (is_nan, bool(result.number == -np.inf))
    if kind not in known:
        known[kind] = _reached_by_given(run, *kind)
    return result.value in known[kind] or result.value.literal in _LITERALS[is_nan]


def _reached_by_given(run: Run, is_nan: bool, is_negative: bool) -> set[Value]:
    jaxpr, test = jaxprs.open_jaxpr(run.jaxpr), np.isnan if is_nan else np.isinf
    given = [*zip(jaxpr.invars, run.inputs, strict=True)]
    given += zip(jaxpr.constvars, run.jaxpr.consts, strict=True)
    arrays = [array if hasattr(array, "dtype") else np.asarray(array or 0) for _, array in given]
    bad = [n for n, x in readable(arrays) if not is_finite(x) and test(np.asarray(x)).any()]
    marked = {run.values[given[n][0]] for n in bad if given[n][0] in run.values}
    marked |= written_logs(run) if is_negative else set()
    marked |= _written(run.graph.nodes, is_nan)
    mark_dependents(run.graph.body, marked, nested_sources=True)
    return marked


def written_logs(run: Run) -> set[Value]:
    """Return the logs of constant arrays in a jitted function, which depend on no argument."""
    if run.names is not None or not run.graph.inputs:
        return set()
    varying = set(run.graph.inputs)
    mark_dependents(run.graph.body, varying)
    return {x for y in run.graph.nodes if y.op == "log" for x in y.outputs if x.shape} - varying


def _written(nodes: list[Node], is_nan: bool) -> set[Value]:
    # JAX's own functions write a NaN only for bad inputs, and that is no one's wish.
    inside_jax = {x.id for node in nodes if is_nan and _is_jaxs(node) for x in _within(node)}
    own = (node for node in nodes if node.id not in inside_jax)
    return {x for node in own for x in node.inputs if x.literal in _LITERALS[is_nan]}


def _is_jaxs(node: Node) -> bool:
    return node.op == "jit" and all(x.location == node.location for x in _within(node))


def _within(node: Node) -> Iterator[Node]:
    for body in node.bodies:
        for inner in body.nodes:
            yield inner
            yield from _within(inner)
