"""A step that a jitted function applies to its state, and then neither returns nor carries."""

import ast
from collections.abc import Iterator, Sequence

from ...jaxpr.jaxprs import Equation
from ...model import Finding
from ...model.primitives import LOOPS
from ...pysource.sites import Site
from ...recorder.entries import RecordedFunction
from ...replay.plans import LoggedOperation, LogReader
from ..sentences import joined
from .fates import Caller
from .reports import FEWEST_CALLS, argument_names, lost_state
from .states import Updates, Version
from .uses import receiver_of

_PASS_ON = (
    "Return the new values, and pass them to the next call. An object that is changed in place "
    "needs its library's own jit, such as `nnx.jit`."
)
_WRITE_BACK = "Write the new values back, as in `ref[...] = new`, or return them and pass them on."
_CARRY = "Put the new values in the loop's carry, and return that from its body."


def unreturned(
    function: RecordedFunction, updates: Updates, log: LogReader, indices: Sequence[int]
) -> Iterator[Finding]:
    """`indices` has the function's calls in the log."""
    returned = {n for version in updates.results for n in version.of}
    last = log.as_pure(indices[-1])
    # The mutable arrays that it closes over come after these, and have no name.
    named = range(len(log.operation(indices[-1]).arguments))
    stepped = {n for n in updates.steps.keys() - returned if n in named}
    looped = {n for n in stepped - updates.evolving if _is_repeated(updates.steps[n])}
    if len(indices) < FEWEST_CALLS:
        stepped = looped
    elif stepped:
        stepped -= _renewed(log, log.as_pure(indices[-2]), last, updates.results)
    if not (stepped and (graph := function.trace.graph)):
        return
    has_refs, name = last.index != indices[-1], function.trace.name
    is_training = bool(updates.evolving) or (
        len(indices) > 1 and any(log.fed_by(last.index, log.as_pure(indices[-2]).index))
    )
    for site, lost in _lost_by_site(function, updates, stepped, is_training):
        names = argument_names(graph, lost)
        if lost <= looped:
            why, remedy = (
                "The loop does not carry it, so each turn starts from the old one.",
                _CARRY,
            )
        else:
            verb, remedy = ("store", _WRITE_BACK) if has_refs else ("return", _PASS_ON)
            why = f"`{name}` does not {verb} it, so the next call starts from the old one."
        what = f"This line computes a new {names} from the gradient, and it is thrown away."
        yield lost_state(function, site.location, names, joined(what, why), remedy, "not-returned")


def _is_repeated(path: Sequence[Equation]) -> bool:
    loops = (x for x in path if x.primitive.name in LOOPS)
    return any(x.params.get("length", FEWEST_CALLS) >= FEWEST_CALLS for x in loops)


def _lost_by_site(
    function: RecordedFunction, updates: Updates, positions: set[int], is_training: bool
) -> Iterator[tuple[Site, set[int]]]:
    """The user's lines that step these inputs, and whose source lets go of the outcome."""
    by_sites: dict[tuple[Site, ...], set[int]] = {}
    for position, path in updates.steps.items():
        by_sites.setdefault(updates.frames_of(path).user, set()).add(position)
    for sites, stepped in by_sites.items():
        if not ((lost := stepped & positions) and (found := receiver_of(sites))):
            continue
        site, statement = found
        if site.location == function.location:
            continue  # The step is all a library's.
        if lost != stepped and isinstance(statement.statement, ast.Expr):
            continue  # A bare call of which some update is kept works in place.
        if site is sites[0]:
            is_unused = statement.loses_a_state(is_training)
        else:  # It may be any of what a helper returns, or the end of a whole training.
            is_unused = statement.loses_a_state(False) and lost.isdisjoint(updates.evolving)
        if is_unused or Caller([site]).only_makes_replacements:
            yield site, lost


def _renewed(
    log: LogReader, before: LoggedOperation, last: LoggedOperation, results: Sequence[Version]
) -> set[int]:
    """The arguments that were computed anew between two calls, by the first or by other code."""
    made = dict(zip(before.results, results, strict=False))
    pairs = zip(before.arguments, log.sources_of(last.index, before.index), strict=False)
    return {
        n
        for n, (old, new) in enumerate(pairs)
        if new != old and new >= 0 and made.get(new) != Version(frozenset([n]))
    }
