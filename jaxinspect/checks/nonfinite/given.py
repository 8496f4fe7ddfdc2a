"""Whether a bad result may have been written or handed in, as far as it shows without a replay."""

from collections.abc import Iterator

import numpy as np

from ...execute.runs import Run
from ...jaxpr import jaxprs
from ...jaxpr.dataflow import mark_dependents
from ...jaxpr.result_sources import Source
from ...model import Body, Node, Value
from ...recorder.entries import is_deleted, readable
from .elements import is_finite
from .results import BadResult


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
    run, test = result.run, np.isnan if np.isnan(result.number) else np.isinf
    is_new = result.is_always_read and not result.may_be_meant
    if Source.INPUT in result.source and not is_new and _has_lost_inputs(run):
        return True  # Only a replay can tell whether a donated buffer began with it.
    jaxpr = jaxprs.open_jaxpr(run.jaxpr)
    given = [*zip(jaxpr.invars, run.inputs, strict=True)]
    given += zip(jaxpr.constvars, run.jaxpr.consts, strict=True)
    arrays = [array if hasattr(array, "dtype") else np.asarray(array or 0) for _, array in given]
    bad = [n for n, x in readable(arrays) if not is_finite(x) and test(np.asarray(x)).any()]
    marked = {run.values[given[n][0]] for n in bad if given[n][0] in run.values}
    marked |= written_logs(run) if result.number == -np.inf else set()
    words = ("nan",) if test is np.isnan else ("inf", "-inf")
    return _flows(run.graph.body, marked, words, result.value, run.graph.nodes)


def written_logs(run: Run) -> set[Value]:
    """Return the logs of constant arrays in a jitted function, which depend on no argument."""
    if run.names is not None or not run.graph.inputs:
        return set()
    varying = set(run.graph.inputs)
    mark_dependents(run.graph.body, varying)
    return {x for y in run.graph.nodes if y.op == "log" for x in y.outputs if x.shape} - varying


def _flows(
    body: Body, marked: set[Value], words: tuple[str, ...], result: Value, nodes: list[Node]
) -> bool:
    # JAX's own functions write a NaN only for bad inputs, and that is no one's wish.
    inside_jax = {x.id for node in nodes if _is_jaxs(node) for x in _within(node)}
    for node in nodes:
        if words == ("nan",) and node.id in inside_jax:
            continue
        if any(value.literal in words for value in node.inputs):
            marked.update(node.outputs if not node.bodies else ())
            marked.update(value for value in node.inputs if value.literal in words)
    if result.literal in words:
        return True
    # `mark_dependents` enters only those calls that take a marked value.
    holders = [
        x for x in nodes if x.bodies and any(y in marked for z in _within(x) for y in z.inputs)
    ]
    marked.update(value for node in holders for value in node.outputs)
    mark_dependents(body, marked)
    return result in marked


def _is_jaxs(node: Node) -> bool:
    return node.op == "jit" and all(x.location == node.location for x in _within(node))


def _within(node: Node) -> Iterator[Node]:
    for body in node.bodies:
        for inner in body.nodes:
            yield inner
            yield from _within(inner)
