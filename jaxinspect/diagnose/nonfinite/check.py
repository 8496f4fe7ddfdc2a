"""Chooses the bad results to report, and to hunt."""

from collections import Counter
from collections.abc import Hashable, Iterator
from dataclasses import replace
from types import CodeType

import numpy as np

from ...compat import calls
from ...compat.functions import code_of
from ...compat.origins import Origin
from ...compat.scopes import Scope
from ...execute.runs import NotReplayableError
from ...model import Finding
from ...model.progress import Progress
from ..check import Check, Evidence
from .replay import Replay
from .results import BadResult, bad_results, may_be_given
from .verdicts import judge
from .wording import extent, noun_of

_MOST_HUNTS = 6
"""In one run. Its other bad results mostly share a source with these."""
_MOST_RUNS = 3
"""Of one function, each with other bad results than those before."""


class Nonfinite(Check):
    kind = "nonfinite"

    def __init__(self, evidence: Evidence) -> None:
        super().__init__(evidence)
        self._lanes: dict[CodeType | None, int] = {}

    def on_scope_opened(self, _scope: Scope, origin: Origin) -> None:
        if origin.kind == "vmap" and origin.is_users and (size := calls.lanes_of_opening_scope()):
            self._lanes[code_of(origin.function)] = size

    def findings(self) -> Iterator[Finding]:
        spoiled: set[int] = set()
        for results, count in self._distinct(spoiled):
            certain = [x for x in results if not (x.is_handled or may_be_given(x))]
            yield _seen((certain or results)[0], count, is_certain=bool(certain))
            spoiled.update(id(x) for x in results[0].run.outputs if certain)

    def diagnose(self, progress: Progress) -> Iterator[Finding]:
        spoiled: set[int] = set()
        replay, reported = Replay(self.runs, progress), set()
        for results, count in self._distinct(spoiled):
            progress(f"Following {noun_of(results[0].number)} back from {results[0].name}", None)
            for finding in self._explain(results, count, replay):
                if finding.severity != "note":
                    spoiled.update(map(id, results[0].run.outputs))
                if (key := (finding.location, finding.severity == "note")) not in reported:
                    reported.add(key)
                    yield finding

    def _distinct(self, spoiled: set[int]) -> Iterator[tuple[list[BadResult], int]]:
        """The first run of a function to go bad in each way, and how many of its runs were bad.

        One that takes an array in `spoiled` has only caught what is reported already.
        """
        found = list(bad_results(self.runs))
        counts = Counter(results[0].entry.series for results in found)
        ways: dict[Hashable, set[Hashable]] = {}
        for results in found:
            entry, run = results[0].entry, results[0].run
            if not spoiled.isdisjoint(map(id, run.inputs)):
                spoiled.update(map(id, run.outputs))
                continue
            way = frozenset((x.position, noun_of(x.number)) for x in results)
            known = ways.setdefault(entry.series if entry.trace else entry, set())
            if way not in known and len(known) < _MOST_RUNS:
                known.add(way)
                yield results, counts[entry.series] if entry.trace else 1

    def _explain(self, results: list[BadResult], count: int, replay: Replay) -> Iterator[Finding]:
        for result in results[:_MOST_HUNTS]:
            try:
                trail = replay.trail_of(result, self._lanes)
            except NotReplayableError as error:
                is_certain = not (result.is_handled or may_be_given(result))
                yield replace(_seen(result, count, is_certain), remedy=error.remedy)
                title = f"The {noun_of(result.number)} could not be traced to its line"
                run = result.run
                yield Finding(self.kind, "note", run.location, title, error.problem, error.remedy)
                return
            if finding := judge(trail, count):
                finding.count = count
                finding.severity = "note" if result.is_handled else finding.severity
                origin = trail.source.spot.outermost.run
                if finding.trace and (entry := replay.entry_of(finding.trace, origin, result)):
                    self.runs.featured[finding.trace] = entry
                yield finding
                if finding.severity == "error":
                    return


def _seen(result: BadResult, count: int, is_certain: bool) -> Finding:
    run, noun, value = result.run, noun_of(result.number), result.value
    node = None if value.producer is None else run.graph.nodes[value.producer]
    message = f"There is {'a' if noun == 'NaN' else 'an'} {noun} in {result.name}"
    message += extent(result.array, result.index)
    if run.trace and result.entry.series.count > 1:
        message += f", first seen at step {run.number}, counting its calls from 0"
    message += "." if is_certain else ". It may be meant: an input or a constant holds one too."
    return Finding(
        Nonfinite.kind,
        "note" if not is_certain else "error" if np.isnan(result.number) else "warning",
        run.location or (node.location if node else None),
        f"{noun[0].upper()}{noun[1:]} in {result.name}",
        message,
        "Press Diagnose, or call diagnose() on the recording, to find the line that made it.",
        node.phase if node else None,
        run.trace,
        node.id if node else None,
        count=count,
    )
