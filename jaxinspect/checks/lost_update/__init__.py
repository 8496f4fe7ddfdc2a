"""A new array or a new state is computed, and thrown away."""

import ast
from collections.abc import Iterator, Sequence
from contextlib import suppress
from typing import Any

from ...capture.kernels import Kernel
from ...execute.runs import Run
from ...hooks import tags
from ...jaxpr.bodies import walk
from ...jaxpr.jaxprs import Jaxpr
from ...model import Finding, Location, Trace
from ...pysource.frames import Owner
from ...pysource.sites import Site
from ...pysource.syntax import down_to_statement, expression_at
from ...recorder.entries import RecordedFunction
from ...replay.plans import LoggedOperation, LogReader, OutOfReachError
from ..check import Check
from ..locations import EqnFrames, node_at
from ..programs import distinct_runs
from ..sentences import clipped, joined
from .fates import Caller
from .reports import KIND, argument_names, lost_state
from .restarts import FEWEST_CALLS, Restarts
from .states import Version, Versions
from .uses import CallStatement, Use

_PASS_ON = (
    "Return the new values, and pass them to the next call. An object that is changed in place "
    "needs its library's own jit, such as `nnx.jit`."
)
_WRITE_BACK = "Write the new values back, as in `ref[...] = new`, or return them and pass them on."


class LostUpdates(Check):
    kind = KIND

    def findings(self) -> Iterator[Finding]:
        found: dict[Location | None, Finding] = {}
        for run in distinct_runs(self.runs, _is_indexed_update):
            found |= {x.location: x for x in self._indexed_updates(run)}
        yield from found.values()
        calls = {x.function: x for x in self.runs.steps.kept if x.is_call and x.function}
        for function, entry in calls.items():
            if function.series.count >= FEWEST_CALLS and function is function.series.functions[-1]:
                with suppress(OutOfReachError):
                    [call] = self.runs.steps.on_contents(entry).operations
                    yield from self._states(function, call.params["jaxpr"])

    def _indexed_updates(self, run: Run) -> Iterator[Finding]:
        for path in walk(run.jaxpr):
            if not _is_indexed_update(path[-1].primitive, ()) or any(
                tags.marks_of(x.source_info.name_stack).is_backward for x in path
            ):
                continue
            frames = EqnFrames.of([x.source_info.traceback for x in reversed(path)], self.sites)
            if frames.library or not frames.user:
                continue
            match expression_at(frames.user[0]):
                case ast.Call(ast.Attribute(ast.Subscript(ast.Attribute(array, "at")))) as update:
                    site, statement = _receiver(frames.whole)
                    how = _how_lost(statement) if statement else ""
                    if statement and how and not Caller([site]).only_waits:
                        yield self._of_array(run.trace, site, statement, update, array, how)

    def _of_array(
        self,
        trace: Trace | None,
        site: Site,
        statement: CallStatement,
        update: ast.Call,
        array: ast.expr,
        how: str,
    ) -> Finding:
        name, text = clipped(ast.unparse(array), 60), clipped(ast.unparse(update), 120)
        message = f"`{text}` returns a new array, and does not change `{name}` in place. {how}"
        if statement.call is not update or statement.reads_itself:
            remedy = "Keep the new array, and use it or return it in place of the old one."
        else:
            remedy = f"Keep the new array: `{name} = {text}`."
        title = f"An update of `{name}` is thrown away"
        finding = Finding(self.kind, "warning", site.location, title, message, remedy)
        finding.cause, finding.trace = "unused-array", trace
        finding.node = node_at(trace, site.location)
        return finding

    def _states(self, function: RecordedFunction, jaxpr: Jaxpr) -> Iterator[Finding]:
        """Look for a new version of an input that the function, or else its caller, drops."""
        indices = self.runs.steps.indices(function.series)[1].tolist()
        if len(indices) < FEWEST_CALLS:
            return
        versions = Versions(jaxpr, self.sites, self._gradients_given(indices[-1]))
        returned = {n for version in versions.results for n in version.of}
        log = self.runs.steps.log
        before, last = (log.as_pure(indices[n]) for n in (-2, -1))
        # The mutable arrays that it closes over come after these, and have no name.
        named = range(len(log.operation(indices[-1]).arguments))
        if stepped := {n for n in versions.steps.keys() - returned if n in named}:
            stepped -= _renewed(log, before, last, versions.results)
            yield from self._not_returned(function, versions, stepped, last.index != indices[-1])
        callers = [self.sites.at(*x) for x in function.series.callers]
        if callers and callers[0].location.line == getattr(function.location, "line", None):
            yield from Restarts(function, versions.results, log, indices, callers).findings()

    def _gradients_given(self, index: int) -> set[int]:
        """The arguments of a call that come from a function that only takes a gradient."""
        log, found = self.runs.steps.log, set[int]()
        with suppress(OutOfReachError):
            call = log.operation(index)
            made: dict[Kernel, Sequence[Version]] = {call.kernel: ()}
            for position, value in enumerate(call.arguments):
                if not ((maker := log.maker_of(value)) and (jaxpr := maker.kernel.jitted_jaxpr())):
                    continue
                if maker.kernel not in made:
                    versions = Versions(jaxpr, self.sites) if _has_backward(jaxpr) else None
                    made[maker.kernel] = versions.results if versions and not versions.steps else ()
                results = made[maker.kernel]
                if results and results[maker.results.index(value)].has_gradient:
                    found.add(position)
        return found

    def _not_returned(
        self, function: RecordedFunction, versions: Versions, positions: set[int], has_refs: bool
    ) -> Iterator[Finding]:
        """`positions` are the inputs that take a step, of which no result is a new version."""
        by_site: dict[Site, set[int]] = {}
        for position in sorted(positions):
            for site in versions.frames_of(versions.steps[position]).user[:1]:
                if site.location != function.location:  # Else the step is all a library's.
                    by_site.setdefault(site, set()).add(position)
        working = {
            site
            for n in (versions.steps.keys() - positions if by_site else ())
            for site in versions.frames_of(versions.steps[n]).user[:1]
        }
        for site, lost in by_site.items():
            statement = _statement_of(site)
            # A bare call of which some update is kept works in place, and so drops nothing.
            if site in working and statement and isinstance(statement.statement, ast.Expr):
                continue
            if statement and _lost_targets(statement) and (graph := function.trace.graph):
                names = argument_names(graph, lost)
                message = joined(
                    f"This line computes a new {names} from the gradient, and it is thrown away.",
                    f"`{function.trace.name}` does not {'store' if has_refs else 'return'} it, so "
                    "the next call starts from the old one.",
                )
                remedy = _WRITE_BACK if has_refs else _PASS_ON
                yield lost_state(function, site.location, names, message, remedy, "not-returned")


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


def _has_backward(jaxpr: Jaxpr) -> bool:
    return any(tags.marks_of(x[-1].source_info.name_stack).is_backward for x in walk(jaxpr))


def _is_indexed_update(primitive: Any, _shapes: Sequence[Any]) -> bool:
    return bool(primitive.name.startswith("scatter") or primitive.name == "dynamic_update_slice")


def _statement_of(site: Site) -> CallStatement | None:
    """The statement of a site, if the site is all that it computes."""
    nodes = down_to_statement(site.location)
    statement = CallStatement.of(nodes) if nodes else None
    return statement if statement and statement.call is expression_at(site) else None


def _receiver(sites: Sequence[Site]) -> tuple[Site, CallStatement | None]:
    """Follow a result through the functions that just return it. `sites` run outward."""
    site = sites[0]
    for caller in sites[1:]:
        last = [None, *down_to_statement(site.location)][-1]
        is_returned = isinstance(last, ast.Return) and last.value is expression_at(site)
        is_direct = caller.owner is Owner.USER and caller.callee.endswith(site.code.co_name)
        if not (is_returned and is_direct):
            break
        site = caller
    return site, _statement_of(site)


def _how_lost(statement: CallStatement) -> str:
    """A sentence on why the statement's result is lost, or an empty string if it may not be."""
    [target, *others] = statement.targets
    name = ast.unparse(target) if target else ""
    match None if others else statement.use_of(target):
        case Use.DROPPED:
            return "That array is never used."
        case Use.UNREAD:
            return f"That array is assigned to `{name}`, which is never used afterwards."
        case Use.OVERWRITTEN if _always_repeats(statement) and not statement.reads_itself:
            return f"Each pass overwrites `{name}` unused, so only the last update stays."
    return ""


def _always_repeats(statement: CallStatement) -> bool:
    """Whether every pass of its loop runs it, and nothing leaves the loop early."""
    loop = statement.loop
    if loop is None or statement.statement not in loop.body:
        return False
    exits = (x for x in ast.walk(loop) if isinstance(x, ast.Break | ast.Return | ast.Continue))
    return statement.has_varying_arguments and not any(exits)


def _lost_targets(statement: CallStatement) -> bool:
    """Whether some of the statement's result may go unused."""
    return any(statement.use_of(x) is not Use.READ for x in statement.targets)
