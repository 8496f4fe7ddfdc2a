"""Finds the results of a recording that are not finite, without a replay."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from ...execute.runs import Run, Runs
from ...jaxpr import jaxprs
from ...model import Body, Node, Value
from ...recorder.entries import Entry, readable
from ...transforms.dependence import spread
from . import elements
from .elements import Index, is_finite
from .skips import is_skipped
from .trials import is_rejected_call, is_rejected_line
from .wording import result_name

_CLASSES = (np.isnan, np.isposinf, np.isneginf)
_ABSORBING = ("exp", "max", "reduce_max", "argmax", "top_k")
"""Minus infinity is an ordinary input to these."""


@dataclass(frozen=True)
class BadResult:
    entry: Entry
    run: Run
    position: int
    """Among the outputs of the run."""
    index: Index
    number: Any
    is_handled: bool
    """Whether later code masked it, or rejected the point and tried another."""

    @property
    def is_always_read(self) -> bool:
        """Whether this result was looked at in every run of its function."""
        function = self.entry.function
        return bool(
            function and (not self.entry.is_call or self.position in function.scalars.to_read)
        )

    @property
    def value(self) -> Value:
        if self.run.names is None:
            return self.run.graph.outputs[self.position]
        return self.run.values[jaxprs.open_jaxpr(self.run.jaxpr).outvars[self.position]]

    @property
    def array(self) -> Any:
        return np.asarray(self.run.outputs[self.position])

    @property
    def name(self) -> str:
        graph, value = self.run.graph, self.value
        paths = graph.body.output_names
        path = paths[self.position] if paths else ""
        is_gradient = value.producer is not None and graph.nodes[value.producer].phase == "backward"
        alike = [x for x in graph.inputs if x.type.shape == value.shape and x.has_gradient]
        alike = [x for x in alike if len(alike) == 1 or _same_tail(x.name, path)]
        name = self.run.name if self.run.trace else ""
        return result_name(name, path, is_gradient, alike[0] if len(alike) == 1 else None)


def _same_tail(argument: str, result: str) -> bool:
    start = min((x for x in map(argument.find, "[.") if x >= 0), default=len(argument))
    return start < len(argument) and result.endswith(argument[start:])


def bad_results(runs: Runs, kept: Sequence[Entry]) -> Iterator[list[BadResult]]:
    """For each run that has any, in order: a NaN and an infinity of each sign from each output."""
    entries = [entry for entry in kept if entry.operations]
    readers = {id(x): y for y in reversed(entries) for op in y.operations for x in op.args}
    for entry in entries:
        bad = {id(x) for _, x in readable(entry.results()) if not is_finite(x)}
        if entry.trace is None:  # What is used later is no result, and is found from there.
            bad -= readers.keys()
        if not bad:
            continue
        run, found = runs.run_of(entry), []
        is_trial = entry.trace is not None and (
            is_rejected_call(entry, entries) or is_skipped(entry, entries, runs)
        )
        for position, array in enumerate(run.outputs):
            if id(array) not in bad:
                continue
            reader = readers.get(id(array))
            is_handled = is_trial or bool(
                reader and reader is not entry and _masks(runs.run_of(reader), array)
            )
            if entry.trace is None and (value := run.value_of(array)):
                is_handled = is_rejected_line(run, value)
            values = np.asarray(array)
            for test in _CLASSES if values.dtype.kind != "c" else (np.isnan, np.isinf):
                if (index := elements.first_index(np.asarray(test(values)))) is not None:
                    found.append(BadResult(entry, run, position, index, values[index], is_handled))
        if found := [x for x in found if run.trace or _ends_a_line(run, x.value)]:
            yield sorted(found, key=lambda x: (bool(x.index), not np.isnan(x.number)))


def _ends_a_line(run: Run, value: Value) -> bool:
    """What a library computes and drops on its way is no result."""
    nodes = run.graph.body.nodes
    node = run.graph.nodes[value.producer or 0]
    following = next((x for x in nodes if x.id > node.id), None)
    return following is None or following.location != node.location or node.phase == "backward"


def _masks(run: Run, array: Any) -> bool:
    if not all(is_finite(x) for _, x in readable(run.outputs)):
        return False
    marked = {value for value in run.values.values() if run.input_for(value) is array}
    spread(run.graph.body, marked)
    operands = [x.inputs[1:] for x in run.graph.nodes if x.op == "select_n"]
    values = np.asarray(array)
    if values.dtype.kind != "c" and np.isfinite(values.max()):  # Only -inf, as the log of 0 is.
        operands += [x.inputs for x in run.graph.nodes if x.op in _ABSORBING]
    return any(not marked.isdisjoint(x) for x in operands)


def may_be_given(result: BadResult) -> bool:
    """Whether an input or a constant that is bad in the same way can flow into it."""
    run, test = result.run, np.isnan if np.isnan(result.number) else np.isinf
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
    """The logarithms of arrays that are written in a jitted function, and depend on no argument."""
    if run.names is not None or not run.graph.inputs:
        return set()
    varying = set(run.graph.inputs)
    spread(run.graph.body, varying)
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
    # `spread` enters only those calls that take a marked value.
    holders = [
        x for x in nodes if x.bodies and any(y in marked for z in _within(x) for y in z.inputs)
    ]
    marked.update(value for node in holders for value in node.outputs)
    spread(body, marked)
    return result in marked


def _is_jaxs(node: Node) -> bool:
    return node.op == "jit" and all(x.location == node.location for x in _within(node))


def _within(node: Node) -> Iterator[Node]:
    for body in node.bodies:
        for inner in body.nodes:
            yield inner
            yield from _within(inner)
