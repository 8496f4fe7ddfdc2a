"""Finds the results that are not finite, and those that the program handles, without a replay."""

import itertools
from collections.abc import Iterable, Iterator, Sequence, Set
from dataclasses import dataclass
from functools import partial
from typing import Any

import numpy as np

from ...execute.runs import Run, Runs
from ...jaxpr.dataflow import mark_dependents
from ...jaxpr.result_sources import Source
from ...model import Call, Graph, Location, Value
from ...pysource.usage import usage_of
from ...recorder.entries import SMALL_BYTES, ResultKey, RunEntry, Way, nbytes, readable, strong
from ...render import units
from . import elements
from .eager_calls import ends_a_call
from .elements import ElementIndex, is_finite
from .strands import BadRun, Strand, results_of, strands_of

_CLASSES = (np.isnan, np.isposinf, np.isneginf)
_ABSORBING = ("exp", "max", "reduce_max", "argmax", "top_k")
"""Minus infinity is an ordinary input to these."""
_MOST_SKIPPED = 50
"""Consecutive skipped steps. Halving a scale this often brings any float32 gradient in range."""
_NEAR = 4
"""How many calls after a gradient its update may come."""
_MOST_TRIALS = 64
"""How many consecutive bad points a search may try before a finite one."""


@dataclass(frozen=True)
class ResultName:
    """Which result of which function is not finite. `str` gives the user's words for it."""

    function: str
    """Empty for code outside any transformation."""
    path: str
    is_gradient: bool
    argument: str
    """The path of the input that a gradient belongs to, where that is known."""
    is_score: bool = False
    """Whether it is no result, but what an `argmax` takes."""

    @property
    def subject(self) -> str:
        if self.is_gradient:
            return f"grad({self.argument or self.function})"
        return f"{self.function}:{self.path}" if self.function else ""

    def __str__(self) -> str:
        name, path = self.function, self.path
        if self.is_score:
            return f"the scores that {f'`{name}`' if name else 'the program'} chooses from"
        if self.is_gradient:
            return f"the gradient of `{units.shorten(self.argument, 80) or name}`"
        if not name:
            return "a result"
        if path and not path.startswith("result"):  # State that a library hands back.
            return f"`{units.shorten(path, 80)}` after `{name}`"
        if part := path.removeprefix("result"):
            return f"`result{units.shorten(part, 80)}` of `{name}`"
        return f"the result of `{name}`"


@dataclass(frozen=True)
class BadResult:
    """One element of one run's output that is not finite."""

    entry: RunEntry
    run: Run
    position: int
    """The index among the outputs of the run."""
    index: ElementIndex
    number: Any
    is_handled: bool
    """True if later code masked it, or rejected the point and tried another."""
    strand: Strand

    @property
    def is_lasting(self) -> bool:
        """True if its strand has had no good run since."""
        return self.entry.number > self.strand.last_good

    @property
    def is_bad_from_here_on(self) -> bool:
        return self.entry.series.is_bad_from(self.entry.number, self.key)

    @property
    def is_always_read(self) -> bool:
        """True if this result was checked in every run of its function."""
        function = self.entry.function
        return bool(
            function and (not self.entry.is_call or self.position in function.scalars.to_read)
        )

    @property
    def source(self) -> Source:
        function = self.entry.function if self.entry.is_call else None
        return function.source_of(self.position) if function else Source.COMPUTED

    @property
    def may_be_meant(self) -> bool:
        function = self.entry.function if self.entry.is_call else None
        return bool(function and function.may_be_meant(self.position, self.way[1]))

    @property
    def key(self) -> ResultKey:
        return self.entry.key_of(self.position)

    @property
    def way(self) -> Way:
        return self.key, bool(np.isnan(self.number))

    @property
    def value(self) -> Value:
        return self.run.output_values[self.position]

    @property
    def array(self) -> Any:
        return np.asarray(self.run.outputs[self.position])

    @property
    def name(self) -> ResultName:
        graph, value = self.run.graph, self.value
        paths = graph.body.output_names
        # Outside jit, results have no paths.
        path = f"result {self.position}" if 0 < self.position < len(self.entry.returned) else ""
        path = paths[self.position] if paths else path
        is_gradient = value.producer is not None and graph.nodes[value.producer].phase == "backward"
        alike = [x for x in graph.inputs if x.type.shape == value.shape and x.has_gradient]
        alike = [x for x in alike if len(alike) == 1 or _same_tail(x.name, path)]
        name = self.run.name if self.run.trace else ""
        return ResultName(name, path, is_gradient, alike[0].name if len(alike) == 1 else "")


def _same_tail(argument: str, result: str) -> bool:
    start = min((x for x in map(argument.find, "[.") if x >= 0), default=len(argument))
    return start < len(argument) and result.endswith(argument[start:])


def bad_results(runs: Runs, kept: Sequence[RunEntry]) -> Iterator[list[BadResult]]:
    """For each strand of each bad run in order, yield each output's first NaN, +inf and -inf."""
    entries = [entry for entry in kept if entry.operations]
    readers = {id(x): y for y in reversed(entries) for op in y.operations for x in op.args}
    bad_runs = [*_bad_runs(runs, entries, readers.keys())]
    for bad, strands in zip(bad_runs, strands_of(runs, bad_runs), strict=True):
        entry, run, _ = bad
        for strand, positions in strands.items():
            is_trial = entry.trace is not None and (
                _is_rejected_call(bad, strand, entries, runs)
                or (_is_skipped(entry, strand, entries, runs) and not _are_metrics(bad, positions))
            )
            found: list[BadResult] = []
            for position in positions:
                array = run.outputs[position]
                reader = readers.get(id(array))
                is_handled = is_trial or bool(
                    reader and reader is not entry and _masks(reader, runs, array)
                )
                if entry.trace is None and (value := run.value_of(array)):
                    is_handled = _is_rejected_line(run, value)
                found += (
                    BadResult(entry, run, position, index, number, is_handled, strand)
                    for index, number in _first_bad_elements(np.asarray(array))
                )
            if found := [x for x in found if run.trace or ends_a_call(run, x.value)]:
                yield sorted(found, key=_most_telling_first)


def _most_telling_first(result: BadResult) -> tuple[bool, ...]:
    """Last of all, a loss comes before the metrics beside it, and they before a library's state."""
    function = result.entry.function
    is_array = result.index and not (function and result.position in function.scalars.per_device)
    kind = result.may_be_meant, bool(is_array), not np.isnan(result.number)
    paths = result.run.graph.body.output_names
    is_state = bool(paths) and not paths[result.position].startswith("result")
    return *kind, not result.is_always_read, not result.value.has_gradient, is_state


def _bad_runs(runs: Runs, entries: list[RunEntry], used: Set[int]) -> Iterator[BadRun]:
    for entry in entries:
        bad = {id(x) for _, x in readable(entry.results()) if not is_finite(x)}
        if entry.trace is None:  # What is used later is no result, and is found from there.
            bad -= used
        if bad:
            run = runs.run_of(entry)
            yield BadRun(entry, run, [n for n, x in enumerate(run.outputs) if id(x) in bad])


def _first_bad_elements(values: np.ndarray) -> Iterator[tuple[ElementIndex, Any]]:
    for test in _CLASSES if values.dtype.kind != "c" else (np.isnan, np.isinf):
        if (index := elements.first_index(np.asarray(test(values)))) is not None:
            yield index, values[index]


def _masks(reader: RunEntry, runs: Runs, array: Any) -> bool:
    """True if a run takes `array` into a select or an absorbing operation, and stays finite."""
    run = runs.run_of(reader)
    if not all(is_finite(x) or _is_start(reader, n, x) for n, x in readable(run.outputs)):
        return False
    marked = {value for value in run.values.values() if run.input_for(value) is array}
    mark_dependents(run.graph.body, marked)
    operands = [x.inputs[1:] for x in run.graph.nodes if x.op == "select_n"]
    values = np.asarray(array)
    if values.dtype.kind != "c" and np.isfinite(values.max()):  # Only -inf, as the log of 0 is.
        operands += [x.inputs for x in run.graph.nodes if x.op in _ABSORBING]
    return any(not marked.isdisjoint(x) for x in operands)


def _is_start(entry: RunEntry, position: int, array: Any) -> bool:
    """True for a scalar that a state may begin with, as the best loss so far does."""
    function = entry.function if entry.is_call and not array.shape else None
    return bool(function and function.may_be_meant(position, bool(np.isnan(np.asarray(array)))))


class _FlagSet(set[Value]):
    """What a test decides, up to where it selects numbers."""

    def update(self, *groups: Iterable[Value]) -> None:
        super().update(x for group in groups for x in group if not x.type.is_inexact)


def _gradients_in(graph: Graph) -> set[Value]:
    return {x for node in graph.nodes if node.phase == "backward" for x in node.outputs}


def is_guarded(graph: Graph, suspects: Iterable[Value] = ()) -> bool:
    """True if a finiteness test selects what happens to the gradients, or to `suspects`."""
    flags = _FlagSet()
    for node in graph.nodes:
        if node.op == "is_finite" or (node.op in ("ne", "eq") and len({*node.inputs}) == 1):
            flags.update(node.outputs)
    if not flags:
        return False
    tainted = _gradients_in(graph).union(suspects)
    mark_dependents(graph.body, tainted, nested_sources=True)
    mark_dependents(graph.body, flags, nested_sources=True)
    return any(
        node.inputs[0] in flags and not tainted.isdisjoint(node.inputs[1:])
        for node in graph.nodes
        if node.op in ("select_n", "cond") and node.phase != "backward"
    )


def _is_skipped(entry: RunEntry, strand: Strand, entries: list[RunEntry], runs: Runs) -> bool:
    """True if a guard kept this run's bad values out of the state, as loss scaling does."""
    series, last_good = entry.series, strand.last_good
    if last_good < entry.number and series.count - 1 - last_good > _MOST_SKIPPED:
        return False
    calls = (x for x in entries[entries.index(entry) :] if x.is_call)
    for update in itertools.islice(calls, _NEAR):
        graph = runs.run_of(update).graph
        fed_back = {(x.shape, x.dtype) for x in graph.inputs if x.shape}
        # The next step, or an evaluation, is no update, whatever its softmax does with infinities.
        is_update = update.series is not series and any(
            (x.shape, x.dtype) in fed_back for x in graph.outputs
        )
        taken = runs.steps.taken_from(entry, update) if is_update else []
        if (update is entry or taken) and is_guarded(graph, [graph.inputs[n] for n in taken]):
            state = [
                x for _, x in readable(update.results()) if (x.shape, str(x.dtype)) in fed_back
            ]
            return last_good > entry.number or all(map(is_finite, state))
    return False


def _are_metrics(bad: BadRun, positions: Iterable[int]) -> bool:
    """True beside a finite loss, for results that come of no gradient. No guard minds those."""
    run = bad.run
    values = run.output_values
    losses = {n for n, _ in readable(run.outputs) if values[n].has_gradient and not values[n].shape}
    if not losses:  # It may be returned unscaled, or as a mean over the devices.
        forward = (x for x in run.graph.nodes if x.phase == "forward" and not x.role)
        scalars = [x for node in forward for x in node.outputs if x.has_gradient and not x.shape]
        losses = results_of(run, scalars[-1:])
    gradients = [*_gradients_in(run.graph)]
    is_finite_loss = bool(losses) and losses.isdisjoint(bad.positions)
    return is_finite_loss and results_of(run, gradients).isdisjoint(positions)


def _is_rejected_call(bad: BadRun, strand: Strand, entries: Sequence[RunEntry], runs: Runs) -> bool:
    """True for a trial point that Python branched on or backtracked from, as in a line search."""
    entry = bad.entry
    calls = [x for x in entries if x.series is entry.series]
    position, is_good = calls.index(entry), partial(_is_good, strand)
    after = next(filter(is_good, calls[position + 1 : position + _MOST_TRIALS]), None)
    if after is None or _goes_on(bad, after, runs):
        return False
    if entry.location and usage_of([entry.location]).is_branched_on:
        return True
    before = next(filter(is_good, reversed(calls[:position])), None)
    return before is not None and _lies_between(*map(_point_of, (before, after, entry)))


def _goes_on(bad: BadRun, after: RunEntry, runs: Runs) -> bool:
    """A training that goes on from this step has rejected nothing, though it looks at its loss."""
    if _are_metrics(bad, bad.positions):
        return bool(runs.steps.taken_from(bad.entry, after))
    run = bad.run
    gradients = _gradients_in(run.graph)
    values = run.output_values
    updated = {n for n in results_of(run, [*gradients]) if values[n] not in gradients}
    updated = {n for n in updated if values[n].type.is_inexact}
    is_whole = bool(updated) and updated.isdisjoint(bad.positions)
    return is_whole and bool(runs.steps.taken_from(bad.entry, after, updated))


def _is_rejected_line(run: Run, value: Value) -> bool:
    """Like `_is_rejected_call`, for operations outside any transformation."""
    node = run.graph.nodes[value.producer or 0]
    seen = {run.values[var]: array for var, array in run.seen.items()}
    repeats = (x for x in run.graph.nodes[node.id :] if x.location == node.location)
    results = [seen.get(x.outputs[0]) for x in repeats if x.op == node.op]
    is_recovered = any(is_finite(x) for _, x in readable(results))
    return is_recovered and usage_of(_lines_to(node.call)).is_branched_on


def _lines_to(call: Call | None) -> Iterator[Location]:
    while call:
        yield from filter(None, [call.location])
        call = call.parent


def _is_good(strand: Strand, entry: RunEntry) -> bool:
    results = [(n, x) for n, x in readable(entry.results()) if strand.has(entry.key_of(n))]
    return bool(results) and all(is_finite(x) or _is_start(entry, n, x) for n, x in results)


def _point_of(entry: RunEntry) -> np.ndarray:
    """Concatenate a run's small floating-point arguments into one vector."""
    given = entry.operations[0].args if entry.is_call else entry.names.values()
    arrays = [np.float64(x) if type(x) is float else strong(x) for x in given]
    parts = [np.ravel(x) for _, x in readable(arrays) if nbytes(x) <= SMALL_BYTES]
    return np.concatenate([np.zeros(0), *parts]).real


def _lies_between(start: np.ndarray, middle: np.ndarray, end: np.ndarray) -> bool:
    """True if `middle` is on the segment from `start` to `end`, in two dimensions or more."""
    if not start.shape == middle.shape == end.shape:
        return False
    start, middle, end = (x[np.isfinite(start)] for x in (start, middle, end))
    if not np.isfinite([middle, end]).all() or np.count_nonzero(end - start) < 2:
        return False
    whole, part = end.astype(float) - start, middle.astype(float) - start
    share = part @ whole / (whole @ whole)
    off_line = np.linalg.norm(part - share * whole)
    return bool(0 < share < 1 and off_line <= 1e-3 * np.linalg.norm(part))
