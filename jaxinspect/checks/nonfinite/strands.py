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
from ...recorder.entries import ResultKey, RunEntry, Series, readable
from ...replay.plans import OutOfReachError
from ...replay.steps import Steps
from .elements import is_finite

_MOST_TRIES = 16
"""For one function, how many bad results are tried as asides. Each try reads its whole graph."""


class Strand(NamedTuple):
    """The results of one function that go bad together."""

    series: Series
    asides: frozenset[ResultKey]
    """The results of this aside, or else those of all the function's asides."""
    is_aside: bool

    def has(self, key: ResultKey) -> bool:
        return (key in self.asides) == self.is_aside

    @property
    def last_good(self) -> int:
        return self.series.last_good_among(self.has)


class BadRun(NamedTuple):
    entry: RunEntry
    run: Run
    positions: list[int]
    """Of the results that are not finite."""


class _Symptom(NamedTuple):
    """What is an aside once may later come of a fault that lasts, so each is judged by itself."""

    key: ResultKey
    is_nan: bool
    is_lasting: bool


_Asides = dict[_Symptom, frozenset[ResultKey] | None]
"""For an aside, the results that it reaches."""


def strands_of(runs: Runs, bad_runs: Sequence[BadRun]) -> Iterator[dict[Strand, list[int]]]:
    """For each run, share out its bad results among their strands."""
    asides: dict[Series, _Asides] = defaultdict(dict)
    tries = Counter[Series]()
    symptoms = [{n: _symptom(bad, n) for n in bad.positions} for bad in bad_runs]
    for bad, found in zip(bad_runs, symptoms, strict=True):
        entry, known = bad.entry, asides[bad.entry.series]
        for position in (n for n, x in found.items() if x not in known):
            tries[entry.series] += 1
            reach, is_aside = set(found), False
            if entry.trace and tries[entry.series] <= _MOST_TRIES:
                reach, is_aside = _reach(runs, bad, position)
            # A growing state overflows in a loss long before it does itself.
            is_aside &= found[position].is_nan or entry.number == 0
            keys = frozenset(map(entry.key_of, reach)) if is_aside else None
            for n in reach & found.keys():
                known.setdefault(found[n], keys)
    main = {series: Strand(series, _only_asides(x), False) for series, x in asides.items()}
    for (entry, _, _), found in zip(bad_runs, symptoms, strict=True):
        strands, series = defaultdict(list), entry.series
        for position, symptom in found.items():
            keys = asides[series][symptom]
            strands[Strand(series, keys, True) if keys else main[series]].append(position)
        yield strands


def _symptom(bad: BadRun, position: int) -> _Symptom:
    key = bad.entry.key_of(position)
    is_nan = bool(np.isnan(np.asarray(bad.run.outputs[position])).any())
    return _Symptom(key, is_nan, bad.entry.series.is_bad_from(bad.entry.number, key))


def _only_asides(known: _Asides) -> frozenset[ResultKey]:
    main = {x.key for x, reach in known.items() if not reach}
    return frozenset(x.key for x in known) - main


def _reach(runs: Runs, bad: BadRun, position: int) -> tuple[set[int], bool]:
    """Return the results that may share a cause with this one, and whether they are an aside."""
    entry, run, positions = bad
    finite = {n for n, _ in readable(run.outputs)} - {*positions}
    following = _following(runs.steps, entry)
    if entry.is_call and following:
        finite |= _cleared_by(runs, following, entry) - {*positions}
    if not finite or run.graph.dropped:
        return {*positions}, False
    # A loop's finite results say nothing of what its last step made for the next one.
    carried = {x for node in run.graph.nodes for body in node.bodies for _, x in body.carries}
    # A mask within the loss is trusted, or a padded batch would leave nothing cleared.
    masked = {x for x in _chosen(run) if not x.has_gradient}
    cleared = _sources(run, finite, short_of=carried | masked)
    reach = results_of(run, _sources(run, [position], short_of=cleared)) - finite | {position}
    taken = [*filter(None, (run.input_values[n] for n in _fed_back(runs, bad, following, reach)))]
    return reach, not any(x.shape for x in taken) and results_of(run, taken) <= reach


def _following(steps: Steps, entry: RunEntry) -> RunEntry | None:
    """Return the next call that goes on from this one, or else the very next."""
    later = [x for x in steps.calls_near(entry.series, entry.number + 1, 1) if _is_alike(x, entry)]
    return next((x for x in later if steps.taken_from(entry, x)), later[0] if later else None)


def _is_alike(one: RunEntry, other: RunEntry) -> bool:
    return bool(one.operations) and len(one.operations[0].args) == len(other.operations[0].args)


def _cleared_by(runs: Runs, following: RunEntry, entry: RunEntry) -> set[int]:
    """Return the results of a call from which the next one computed something finite."""
    if entry.index is None or following.index is None:
        return set()
    run = runs.run_of(following)
    finite = [n for n, x in readable(run.outputs) if not x.shape and is_finite(x)]
    cleared = _sources(run, finite, short_of=_chosen(run))
    with suppress(OutOfReachError):
        made, taken = map(runs.steps.log.operation, (entry.index, following.index))
        pairs = zip(taken.arguments, run.input_values, strict=True)
        return {made.results.index(x) for x, y in pairs if y in cleared and x in made.results}
    return set()


def _chosen(run: Run) -> set[Value]:
    """Return the results of `where` and `cond`, which can be finite whatever they chose among."""
    return {x for node in run.graph.nodes if node.op in ("select_n", "cond") for x in node.outputs}


def _sources(run: Run, positions: Iterable[int], short_of: set[Value]) -> set[Value]:
    """Return the values whose NaN these results would show. A comparison passes none on."""
    return dependencies_of(
        run.graph.body,
        [run.output_values[n] for n in positions],
        lambda x: x.type.is_inexact and x.literal is None and x not in short_of,
    )


def _fed_back(runs: Runs, bad: BadRun, following: RunEntry | None, reach: set[int]) -> set[int]:
    """Return the positions of the arguments that these results become, from call to call."""
    entry, run, _ = bad
    steps, found = runs.steps, set[int]()
    if entry.is_call:
        found.update(steps.taken_from(entry, following, reach) if following else ())
        # The last call of a training has no next one.
        for earlier in steps.calls_near(entry.series, entry.number - 1, -1):
            if earlier.function is entry.function and steps.taken_from(earlier, entry):
                found.update(steps.taken_from(earlier, entry, reach))
                break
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
