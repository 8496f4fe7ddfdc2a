"""A new array or a new state is computed, and thrown away."""

import ast
from collections.abc import Iterator, Sequence
from contextlib import suppress
from typing import Any

from ...execute.runs import Run
from ...hooks import tags
from ...jaxpr.bodies import bodies_of, walk
from ...jaxpr.jaxprs import Jaxpr
from ...model import Finding, Location, Trace
from ...model.primitives import LOOPS
from ...pysource.frames import Owner
from ...pysource.sites import Site
from ...pysource.syntax import down_to_statement, expression_at
from ...recorder.entries import RecordedFunction, RunEntry
from ...replay.plans import OutOfReachError
from ..check import Check
from ..locations import EqnFrames, node_at
from ..programs import distinct_runs, has_backward
from ..sentences import clipped
from .eager import lost_steps
from .fates import Caller
from .reports import FEWEST_CALLS, KIND
from .restarts import Restarts
from .states import Gradients, Updates
from .unreturned import unreturned
from .uses import Statement, Use


class LostUpdates(Check):
    kind = KIND

    def findings(self) -> Iterator[Finding]:
        found: dict[Location | None, Finding] = {}
        for run in distinct_runs(self.runs, _is_indexed_update):
            found |= {x.location: x for x in self._indexed_updates(run)}
        yield from found.values()
        calls = {x.function: x for x in self.runs.steps.kept if x.is_call and x.function}
        gradients = Gradients(self.sites)
        for function, entry in calls.items():
            if function is function.series.functions[-1]:
                with suppress(OutOfReachError):
                    yield from self._states(function, entry, gradients)
        yield from lost_steps(self.runs.steps, self.sites, gradients)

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
        statement: Statement,
        update: ast.Call,
        array: ast.expr,
        how: str,
    ) -> Finding:
        name, text = clipped(ast.unparse(array), 60), clipped(ast.unparse(update), 120)
        message = f"`{text}` returns a new array, and does not change `{name}` in place. {how}"
        if statement.value is not update or statement.reads_itself:
            remedy = "Keep the new array, and use it or return it in place of the old one."
        else:
            remedy = f"Keep the new array: `{name} = {text}`."
        title = f"An update of `{name}` is thrown away"
        finding = Finding(self.kind, "warning", site.location, title, message, remedy)
        finding.cause, finding.trace = "unused-array", trace
        finding.node = node_at(trace, site.location)
        return finding

    def _states(
        self, function: RecordedFunction, entry: RunEntry, gradients: Gradients
    ) -> Iterator[Finding]:
        """Look for a new version of an input that the function, or else its caller, drops."""
        steps = self.runs.steps
        indices = steps.indices(function.series)[1].tolist()
        jaxpr = steps.on_contents(entry).operations[0].params["jaxpr"]
        is_repeated = len(indices) >= FEWEST_CALLS
        if not (is_repeated or (indices and _has_gradient_in_a_loop(jaxpr))):
            return
        updates = Updates(jaxpr, self.sites, gradients.given_to(steps.log, indices[-1]))
        yield from unreturned(function, updates, steps.log, indices)
        callers = [self.sites.at(*x) for x in function.series.callers]
        line = function.location and function.location.line
        if is_repeated and callers and callers[0].location.line == line:
            yield from Restarts(function, updates.results, steps.log, indices, callers).findings()


def _has_gradient_in_a_loop(jaxpr: Jaxpr) -> bool:
    loops = (x for *_, x in walk(jaxpr) if x.primitive.name in LOOPS)
    return any(has_backward(body) for x in loops for _, body in bodies_of(x))


def _is_indexed_update(primitive: Any, _shapes: Sequence[Any]) -> bool:
    return bool(primitive.name.startswith("scatter") or primitive.name == "dynamic_update_slice")


def _receiver(sites: Sequence[Site]) -> tuple[Site, Statement | None]:
    """Follow a result through the functions that just return it. `sites` run outward."""
    site = sites[0]
    for caller in sites[1:]:
        last = [None, *down_to_statement(site)][-1]
        is_returned = isinstance(last, ast.Return) and last.value is expression_at(site)
        is_direct = caller.owner is Owner.USER and caller.callee.endswith(site.code.co_name)
        if not (is_returned and is_direct):
            break
        site = caller
    nodes = down_to_statement(site)
    statement = Statement.of(nodes) if nodes else None
    return site, statement if statement and statement.value is expression_at(site) else None


def _how_lost(statement: Statement) -> str:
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


def _always_repeats(statement: Statement) -> bool:
    """Whether every pass of its loop runs it, and nothing leaves the loop early."""
    loop = statement.loop
    if loop is None or statement.statement not in loop.body:
        return False
    exits = (x for x in ast.walk(loop) if isinstance(x, ast.Break | ast.Return | ast.Continue))
    return statement.has_varying_arguments and not any(exits)
