"""Calls of a step that start from one old state, though earlier calls gave a new one."""

from collections.abc import Container, Iterable, Iterator, Sequence
from dataclasses import replace
from itertools import islice, pairwise

from ...execute.training import training_loop
from ...model import Finding, Graph, Value
from ...pysource.sites import Site
from ...pysource.syntax import loops_around
from ...recorder.entries import RecordedFunction
from ...replay.plans import LoggedOperation, LogReader
from ..sentences import joined
from .fates import Caller, Fate
from .leaves import leaves_of
from .reports import FEWEST_CALLS, argument_names, lost_state
from .states import Version
from .uses import Use

_MOST_READ = 50_000
"""Of a function's calls, in search of those that start again."""
_MOST_DEPTH = 4
"""So many operations back, arguments that were computed alike count as equal."""
_ASSIGN = "Assign the result to the variable that the next call is given."


class Restarts:
    def __init__(
        self,
        function: RecordedFunction,
        results: Sequence[Version],
        log: LogReader,
        indices: Sequence[int],
        callers: Sequence[Site],
    ) -> None:
        """`indices` has the function's calls in the log. `callers` are the user's frames at one."""
        self._function, self._results, self._log = function, results, log
        self._indices, self._callers = indices, callers
        self._first, self._before, self._last = (log.as_pure(indices[n]) for n in (0, -2, -1))
        # The mutable arrays that it closes over come after these, and have no name.
        self._named = range(len(log.operation(indices[-1]).arguments))
        self._trained = {n for x in results if x.has_gradient for n in x.of if n in self._named}

    def findings(self) -> Iterator[Finding]:
        series = self._function.series
        if series.count - len(series.functions) < FEWEST_CALLS - 1:
            return  # A call of each shape only compiles it.
        updated = {n for x in self._results for n in x.of if n in self._named}
        fixed = self._shared(self._first, self._last, updated)
        may_restart = self._trained and sum(bool(loops_around(x)) for x in self._callers) > 1
        if not ((fixed or may_restart) and (graph := self._function.trace.graph)):
            return
        finding = self._of_every_call(graph, fixed) if fixed else None
        if finding := finding or (self._of_stretches(graph) if may_restart else None):
            yield finding

    def _shared(self, one: LoggedOperation, other: LoggedOperation, among: set[int]) -> set[int]:
        """The arguments that are the same in two calls.

        Only trained ones are compared by value. A total or a hidden state often starts from zero.
        """
        return {
            n
            for n, (x, y) in enumerate(zip(one.arguments, other.arguments, strict=False))
            if n in among
            if x == y or (n in self._trained and self._are_equal(one, x, other, y, 0))
        }

    def _varying(self, one: LoggedOperation, other: LoggedOperation) -> set[int]:
        pairs = enumerate(zip(one.arguments, other.arguments, strict=False))
        differing = (n for n, (x, y) in pairs if not self._are_equal(one, x, other, y, _MOST_DEPTH))
        return {n for n in differing if n in self._named}

    def _are_equal(
        self, one: LoggedOperation, x: int, other: LoggedOperation, y: int, depth: int
    ) -> bool:
        """Whether `one` takes as `x` what `other` takes as `y`."""
        if x == y:
            return True
        if x < 0 and y < 0:  # A NumPy array gets a new number each time that it is passed.
            return self._log.are_equal_inputs((one.index, x), (other.index, y))
        a, b = (self._log.maker_of(x), self._log.maker_of(y)) if depth else (None, None)
        if not (a and b and a.kernel is b.kernel and a.results.index(x) == b.results.index(y)):
            return False
        pairs = zip(a.arguments, b.arguments, strict=True)
        return all(self._are_equal(a, x, b, y, depth - 1) for x, y in pairs)

    def _fates(self, graph: Graph, results: Container[int]) -> dict[int, Fate]:
        """Of those results that the source lets go of, again and again."""
        caller, leaves = Caller(self._callers), leaves_of(graph.body.output_names, results)
        fates = {n: caller.fate_of(leaf) for n, leaf in leaves.items()}
        return {n: x for n, x in fates.items() if x.use is not Use.READ and x.is_repeated}

    def _is_partly_used(self, results: Iterable[int], lost: Container[int]) -> bool:
        """Whoever adapts a model to a task uses its parameters, and drops its moments."""
        return any(self._results[n].has_gradient and n not in lost for n in results)

    def _new_versions(self, graph: Graph, inputs: set[int]) -> dict[int, set[int]]:
        """For each result that is a new version of some of these inputs, which."""
        found = {
            position: {n for n in version.of & inputs if _is_alike(graph.inputs[n], result)}
            for position, (version, result) in enumerate(
                zip(self._results, graph.outputs, strict=False)
            )
        }
        return {position: old for position, old in found.items() if old}

    def _of_every_call(self, graph: Graph, fixed: set[int]) -> Finding | None:
        """`fixed` has the inputs that the function updates, and that never change."""
        given = set(self._last.arguments)
        dropped = {
            n: x for n, x in enumerate(self._results) if self._before.results[n] not in given
        }
        is_stateful = any(self._log.fed_by(self._last.index, self._before.index))
        trained = (x.of for x in dropped.values() if x.has_gradient and x.of)
        if not is_stateful and any(map(fixed.isdisjoint, trained)):
            return None  # Each call trains a new model, which only shares a part of its start.
        olds = {n: old for n, old in self._new_versions(graph, fixed).items() if n in dropped}
        fates = self._fates(graph, {n for n, x in dropped.items() if x.of}) if olds else {}
        fates = {n: x for n, x in fates.items() if n in olds and not x.is_chained}
        if not fates or (not is_stateful and self._is_partly_used(olds, fates)):
            return None
        varying = self._varying(self._before, self._last)
        if varying and _settings_among(graph, varying) == varying and training_loop(graph):
            return None  # Each call is a whole training, in a sweep.
        lost = [
            n
            for n, fate in fates.items()
            if (
                _is_left_behind(dropped[n], fate, graph.outputs[n])
                if is_stateful
                else _was_wanted(dropped[n], fate, bool(varying))
            )
        ]
        if not lost:
            return None
        names = argument_names(graph, {n for position in lost for n in olds[position]})
        message = joined(
            f"`{self._function.trace.name}` returns a new {names}, which never goes back into the "
            "next call.",
            f"All its {self._function.series.count:,} calls start from the same old one, so each "
            "update is thrown away.",
        )
        site = fates[lost[0]].caller.sites[0]
        finding = lost_state(
            self._function, site.location, names, message, _ASSIGN, "not-passed-on"
        )
        # A helper may use the step only for its loss.
        return finding if is_stateful or loops_around(site) else _as_guess(finding, "only evaluate")

    def _of_stretches(self, graph: Graph) -> Finding | None:
        """A helper trains for a while, and the next call of that starts from the old state."""
        olds = self._new_versions(graph, self._trained)
        fates = self._fates(graph, {n for n, x in enumerate(self._results) if x.of})
        # A caller that assigns the state to `_` wants only what else the helper returns.
        fates = {n: x for n, x in fates.items() if x.is_chained and x.use is not Use.IGNORED}
        fates = {n: x for n, x in fates.items() if n in olds}
        lost = {n for position in fates for n in olds[position]}
        if not lost or self._is_partly_used(olds, fates):
            return None
        if len(starts := [*islice(self._starts(lost), FEWEST_CALLS)]) < FEWEST_CALLS:
            return None
        fate = next(iter(fates.values()))
        outer = fate.caller.outer if fate.parameter else fate.caller
        varying = self._varying(*(self._log.as_pure(self._indices[n]) for n in starts[-2:]))
        is_awaited = bool(outer and outer.awaits_a_change)
        is_timed = fate.caller.only_waits or not (varying or is_awaited)
        if is_timed or _settings_among(graph, varying):
            return None
        return self._restarted(fate, argument_names(graph, lost), starts, is_awaited)

    def _starts(self, state: set[int]) -> Iterator[int]:
        """The steps that get the first call's state, and are followed by one that does not."""
        calls = map(self._log.as_pure, self._indices[:_MOST_READ])
        are_first = (self._shared(self._first, x, state) == state for x in calls)
        return (n for n, pair in enumerate(pairwise(are_first)) if pair == (True, False))

    def _restarted(self, fate: Fate, names: str, starts: list[int], is_awaited: bool) -> Finding:
        site = fate.caller.sites[0]
        if fate.parameter:
            helper = site.code.co_name
            why = (
                f"`{helper}` assigns the new one to its own `{fate.parameter}`, which does not "
                "change the caller's, and does not return it."
            )
            remedy = f"Return `{fate.parameter}`, and pass it to the next call of `{helper}`."
        else:
            why = f"`{site.function_text}` returns the new one, which is not passed to it again."
            remedy = _ASSIGN
        steps = f"{', '.join(f'{n:,}' for n in starts[:-1])} and {starts[-1]:,}"
        message = joined(
            f"Steps {steps} of `{self._function.trace.name}` start from the same {names}, so the "
            "training in between is thrown away.",
            why,
        )
        finding = lost_state(self._function, site.location, names, message, remedy, "restarted")
        finding.step = starts[1]
        # Separate trials from one start look just the same, unless they return it in vain.
        is_sure = is_awaited and not fate.parameter
        return finding if is_sure else _as_guess(finding, "are separate trials")


def _is_left_behind(version: Version, fate: Fate, result: Value) -> bool:
    """For a function that does pass other results on to its next call."""
    # Some results merely look like an input, as a residual does.
    evolves = version.has_gradient or not (version.whole and result.type.is_inexact)
    return evolves or (fate.use is Use.UNREAD and bool(loops_around(fate.caller.sites[0])))


def _was_wanted(version: Version, fate: Fate, has_new_data: bool) -> bool:
    """To time a step, to evaluate or to look ahead, one also calls it on the same state."""
    caller = fate.caller
    if fate.use is Use.IGNORED or caller.only_waits:
        return False
    if not (version.has_gradient or (fate.use is Use.UNREAD and loops_around(caller.sites[0]))):
        return False
    return has_new_data or (fate.use is not Use.DROPPED and caller.awaits_a_change)


def _as_guess(finding: Finding, intent: str) -> Finding:
    remedy = f"{finding.remedy} If these calls {intent}, all is well."
    return replace(finding, severity="note", remedy=remedy)


def _is_alike(old: Value, new: Value) -> bool:
    return (old.shape, old.dtype) == (new.shape, new.dtype)


def _settings_among(graph: Graph, positions: set[int]) -> set[int]:
    """The inputs that are a single number, like a rate."""
    return {n for n in positions if graph.inputs[n].type.is_inexact and not graph.inputs[n].shape}
