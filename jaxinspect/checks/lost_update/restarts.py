"""Calls of a step that start from one old state, though earlier calls gave a new one."""

from collections.abc import Container, Iterable, Iterator, Sequence
from itertools import islice, pairwise

from ...execute.training import training_loop
from ...model import Finding, Graph, Value
from ...pysource.sites import Site
from ...pysource.syntax import loops_around
from ...recorder.entries import RecordedFunction
from ...replay.plans import LoggedOperation, LogReader
from ..sentences import joined
from .fates import Caller, Fate, leaves_of
from .reports import argument_names, lost_state
from .states import Version
from .uses import Use

FEWEST_CALLS = 3
_MOST_READ = 50_000
"""Of a function's calls, in search of those that start again."""
_MOST_DEPTH = 4
"""So many operations back, arguments that were computed alike count as equal."""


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

    def findings(self) -> Iterator[Finding]:
        updated = {n for x in self._results for n in x.of if n in self._named}
        fixed = self._shared(self._first, self._last, updated)
        is_nested = sum(bool(loops_around(x)) for x in self._callers) > 1
        may_restart = is_nested and any(x.has_gradient and x.of for x in self._results)
        if not ((fixed or may_restart) and (graph := self._function.trace.graph)):
            return
        finding = self._of_every_call(graph, fixed) if fixed else None
        if finding := finding or (self._of_stretches(graph) if may_restart else None):
            yield finding

    def _shared(self, one: LoggedOperation, other: LoggedOperation, among: set[int]) -> set[int]:
        """The arguments that are one and the same in two calls."""
        pairs = enumerate(zip(one.arguments, other.arguments, strict=False))
        return {n for n, (x, y) in pairs if n in among and self._are_equal(one, x, other, y, 0)}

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

    def _fates(self, graph: Graph, results: dict[int, set[int]]) -> dict[int, Fate]:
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
        fates = {n: x for n, x in self._fates(graph, olds).items() if not x.is_chained}
        if not fates or (not is_stateful and self._is_partly_used(olds, fates)):
            return None
        varying = self._varying(self._before, self._last)
        if varying and _settings_among(graph, varying) == varying and training_loop(graph):
            return None  # Each call is a whole training, in a sweep.

        def is_lost(position: int) -> bool:
            version, fate = dropped[position], fates[position]
            if is_stateful:  # Other results merely look like an input, as a residual does.
                is_float = graph.outputs[position].type.is_inexact
                return (
                    fate.use is Use.UNREAD
                    or version.has_gradient
                    or not (version.whole and is_float)
                )
            # To time a step or to evaluate with it, one also calls it on the same state.
            if fate.use is Use.IGNORED or not (version.has_gradient or fate.use is Use.UNREAD):
                return False
            return bool(varying) or (fate.use is not Use.DROPPED and fate.caller.awaits_a_change)

        if not (lost := [*filter(is_lost, fates)]):
            return None
        names = argument_names(graph, {n for position in lost for n in olds[position]})
        message = joined(
            f"`{self._function.trace.name}` returns a new {names}, which never goes back into the "
            "next call.",
            f"All its {self._function.series.count:,} calls start from the same old one, so each "
            "update is thrown away.",
        )
        remedy = "Assign the result to the variable that the next call is given."
        at = fates[lost[0]].caller.sites[0].location
        return lost_state(self._function, at, names, message, remedy, "not-passed-on")

    def _of_stretches(self, graph: Graph) -> Finding | None:
        """A helper trains for a while, and the next call of that starts from the old state."""
        trained = {n for x in self._results if x.has_gradient for n in x.of if n in self._named}
        olds = self._new_versions(graph, trained)
        fates = self._fates(graph, olds)
        # A caller that assigns the state to `_` wants only what else the helper returns.
        fates = {n: x for n, x in fates.items() if x.is_chained and x.use is not Use.IGNORED}
        lost = {n for position in fates for n in olds[position]}
        if not lost or self._is_partly_used(olds, fates):
            return None
        if len(starts := [*islice(self._starts(lost), FEWEST_CALLS)]) < FEWEST_CALLS:
            return None
        fate = next(iter(fates.values()))
        outer = fate.caller.outer if fate.parameter else fate.caller
        varying = self._varying(*(self._log.as_pure(self._indices[n]) for n in starts[-2:]))
        is_awaited = bool(outer and outer.awaits_a_change)
        if _settings_among(graph, varying) or not (varying or is_awaited):
            return None  # It sweeps over a setting, or times the helper.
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
            remedy = "Assign the result to the variable that the next call is given."
        steps = f"{', '.join(f'{n:,}' for n in starts[:-1])} and {starts[-1]:,}"
        message = joined(
            f"Steps {steps} of `{self._function.trace.name}` start from the same {names}, so the "
            "training in between is thrown away.",
            why,
        )
        finding = lost_state(self._function, site.location, names, message, remedy, "restarted")
        finding.step = starts[1]
        # Separate trials from one start look just the same, unless they return it in vain.
        if fate.parameter or not is_awaited:
            finding.severity = "note"
            finding.remedy += " If these are separate trials, all is well."
        return finding


def _is_alike(old: Value, new: Value) -> bool:
    return (old.shape, old.dtype) == (new.shape, new.dtype)


def _settings_among(graph: Graph, positions: set[int]) -> set[int]:
    """The inputs that are a single number, like a rate."""
    return {n for n in positions if graph.inputs[n].type.is_inexact and not graph.inputs[n].shape}
