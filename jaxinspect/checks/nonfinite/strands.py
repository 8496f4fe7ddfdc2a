"""Tells apart the bad results of one function that have nothing to do with each other.

A metric of 0 / 0 spoils nothing else, so it must not pass for the cause of a NaN in the loss. A
finite result clears all that it was computed from. If what is left of a bad result's computation
reaches no array that the next call takes, that result is an aside.
"""

from collections import Counter, defaultdict
from collections.abc import Collection, Iterable, Iterator, Sequence
from contextlib import suppress
from typing import NamedTuple

import numpy as np

from ...execute.runs import Run, Runs
from ...jaxpr.dataflow import dependencies_of, mark_dependents
from ...model import Value
from ...recorder.entries import RunEntry, Series, readable
from ...replay.plans import OutOfReachError
from .elements import is_finite

_MOST_TRIES = 16
"""For one function, how many bad results are tried as asides. Each try reads its whole graph."""


class Strand(NamedTuple):
    """The results of one function that go bad together."""

    series: Series
    others: frozenset[int] = frozenset()
    """The positions of those that are no part of it."""
    is_aside: bool = False

    @property
    def last_good(self) -> int:
        return self.series.last_good_without(self.others)


class BadRun(NamedTuple):
    entry: RunEntry
    run: Run
    positions: list[int]
    """Of the results that are not finite."""


class _Symptom(NamedTuple):
    """What is an aside once may later come of a fault that lasts, so each is judged by itself."""

    position: int
    is_nan: bool
    is_lasting: bool


_Asides = dict[_Symptom, frozenset[int] | None]
"""For an aside, the results that it reaches."""


def strands_of(runs: Runs, bad_runs: Sequence[BadRun]) -> Iterator[dict[Strand, list[int]]]:
    """For each run, share out its bad results among their strands."""
    asides: dict[Series, _Asides] = defaultdict(dict)
    tries = Counter[Series]()
    symptoms = [[_symptom(bad, n) for n in bad.positions] for bad in bad_runs]
    for bad, found in zip(bad_runs, symptoms, strict=True):
        series = bad.entry.series
        for symptom in (x for x in found if x not in asides[series]):
            tries[series] += 1
            reach, is_aside = frozenset(bad.positions), False
            if bad.entry.trace and tries[series] <= _MOST_TRIES:
                reach, is_aside = _reach(runs, bad, symptom)
            for alike in (x for x in found if x.position in reach):
                asides[series].setdefault(alike, reach if is_aside else None)
    main = {series: Strand(series, _only_asides(known)) for series, known in asides.items()}
    for (entry, run, _), found in zip(bad_runs, symptoms, strict=True):
        strands, every = defaultdict(list), frozenset(range(len(run.outputs)))
        for symptom in found:
            aside = asides[entry.series][symptom]
            strand = Strand(entry.series, every - aside, True) if aside else main[entry.series]
            strands[strand].append(symptom.position)
        yield strands


def _symptom(bad: BadRun, position: int) -> _Symptom:
    since = bad.entry.series.bad_since(position)
    is_nan = bool(np.isnan(np.asarray(bad.run.outputs[position])).any())
    return _Symptom(position, is_nan, since is not None and bad.entry.number >= since)


def _only_asides(known: _Asides) -> frozenset[int]:
    main = {x.position for x, reach in known.items() if not reach}
    return frozenset(x.position for x in known) - main


def _reach(runs: Runs, bad: BadRun, symptom: _Symptom) -> tuple[frozenset[int], bool]:
    """Return the results that may share a cause with this one, and whether they are an aside."""
    entry, run, positions = bad
    finite = {n for n, _ in readable(run.outputs)} - {*positions}
    if entry.is_call and (following := _neighbour(runs, entry, 1)):
        finite |= _cleared_by(runs, following, entry) - {*positions}
    if not finite or run.graph.dropped:
        return frozenset(positions), False
    # A loop's finite results say nothing of what its last step made for the next one.
    carried = {x for node in run.graph.nodes for body in node.bodies for _, x in body.carries}
    cleared = _sources(run, finite, short_of=carried)
    suspects = _sources(run, [symptom.position], short_of=cleared)
    reach = frozenset(results_of(run, suspects) - finite) | {symptom.position}
    if entry.number and not symptom.is_nan:
        return reach, False  # A growing state overflows in a loss long before it does itself.
    taken = [*filter(None, (run.input_values[n] for n in _fed_back(runs, bad, reach)))]
    return reach, not any(x.shape for x in taken) and results_of(run, taken) <= reach


def _neighbour(runs: Runs, entry: RunEntry, offset: int) -> RunEntry | None:
    """Return the call so many after this one, if it ran the same program."""
    with suppress(OutOfReachError):
        found = runs.steps.at(entry.series, entry.number + offset)
        if found.operations and len(found.operations[0].args) == len(entry.operations[0].args):
            return found
    return None


def _cleared_by(runs: Runs, following: RunEntry, entry: RunEntry) -> set[int]:
    """Return the results of a call from which the next one computed something finite."""
    if entry.index is None or following.index is None:
        return set()
    run = runs.run_of(following)
    finite = [n for n, x in readable(run.outputs) if not x.shape and is_finite(x)]
    # So much is cleared at once here that it must not rest on what a `where` may have masked.
    masked = {x for node in run.graph.nodes if node.op == "select_n" for x in node.outputs}
    cleared = _sources(run, finite, short_of=masked)
    with suppress(OutOfReachError):
        made, taken = (
            runs.steps.log.operation(entry.index),
            runs.steps.log.operation(following.index),
        )
        pairs = zip(taken.arguments, run.input_values, strict=True)
        return {made.results.index(x) for x, y in pairs if y in cleared and x in made.results}
    return set()


def _sources(run: Run, positions: Iterable[int], short_of: set[Value]) -> set[Value]:
    """Return the values whose NaN these results would show. A comparison passes none on."""
    return dependencies_of(
        run.graph.body,
        [run.output_values[n] for n in positions],
        lambda x: x.type.is_inexact and x.literal is None and x not in short_of,
    )


def _fed_back(runs: Runs, bad: BadRun, reach: Collection[int]) -> set[int]:
    """Return the positions of the arguments that these results become, from call to call."""
    entry, run, _ = bad
    following, found = _neighbour(runs, entry, 1), set[int]()
    earlier, later = (entry, following) if following else (_neighbour(runs, entry, -1), entry)
    if earlier and entry.is_call:
        found.update(runs.steps.taken_from(earlier, later, reach))
    if following:  # They may pass through NumPy, where the log cannot follow them.
        after, shapes = runs.run_of(following), {run.output_values[n].shape for n in reach}
        spoiled = bad_inputs(after) - bad_inputs(run)
        found.update(n for n in spoiled if n < len(run.inputs) and after.inputs[n].shape in shapes)
    return found


def bad_inputs(run: Run) -> set[int]:
    return {n for n, x in readable(run.inputs) if not is_finite(x)}


def results_of(run: Run, values: Collection[Value]) -> set[int]:
    """Return the positions of the floating-point results that depend on any of these values."""
    marked = set(values)
    if marked:
        mark_dependents(run.graph.body, marked, nested_sources=True)
    return {n for n, x in enumerate(run.output_values) if x in marked and x.type.is_inexact}
