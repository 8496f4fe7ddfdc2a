"""A callback raises, returns the wrong type, or cannot be transformed.

A library's runtime check, such as `eqx.error_if`, raises from a callback too. There the checked
value is at fault and not the callback, so it gets a kind of its own.
"""

import linecache
import re
from collections.abc import Iterator, Sequence
from dataclasses import replace
from itertools import dropwhile, takewhile
from typing import Any, NamedTuple

from .._jax.frames import CALLBACK_IMPLS
from ..hooks.active_traces import ActiveTrace
from ..hooks.callbacks import callback_ran
from ..hooks.events import handles
from ..jaxpr.host_callbacks import JAX_CALLBACKS, callback_of
from ..model import Callback, Finding, Location, Node, Sample, Trace
from ..pysource.frames import Owner, locals_of, owner_of
from ..pysource.functions import code_of, owner_of_function
from ..pysource.sites import Site
from .check import Evidence
from .exceptions import EXECUTABLE_NAME, ErrorCheck, Failure, LazyFinding
from .locations import by_package
from .sentences import clipped, joined, listed


class _Rejection(NamedTuple):
    """One way in which JAX rejects a callback."""

    cause: str
    regex: str
    """Searched for in JAX's error message."""
    title: str
    why: str
    remedy: str


_REJECTIONS = (
    _Rejection(
        "not-differentiable",
        r"JVP|transpose",
        "cannot be differentiated",
        "has no derivative (JVP) rule, and the gradient passes through it",
        "Wrap the call in `jax.custom_jvp` or `jax.custom_vjp` and give the rule, or put "
        "`lax.stop_gradient` on its arguments. To log values, use `jax.debug.callback`.",
    ),
    _Rejection(
        "no-vmap-method",
        r"vmap_method",
        "has no rule for vmap",
        "is called under vmap, and has no `vmap_method` to say how it takes a batch",
        'Pass `vmap_method="sequential"`, or `"expand_dims"` if the function broadcasts.',
    ),
    _Rejection(
        "not-batchable",
        r"vmap|batched",
        "cannot be batched",
        "has side effects that vmap cannot batch",
        "Drop `ordered=True`, move the call out of the cond or loop, or use `lax.map` for vmap.",
    ),
    _Rejection(
        "format",
        r"^(Key|Index)Error|Unused (positional|keyword) arguments",
        "has a format that does not fit its arguments",
        "cannot fill its format string",
        'Give each field one argument, as in `jax.debug.print("{x}", x=x)`, with no f-string.',
    ),
    _Rejection(
        "rejected",
        r"",
        "was rejected by JAX",
        "cannot be used in this way",
        "Pass it only arrays, declare its results with `jax.ShapeDtypeStruct` in dtypes that JAX "
        "has enabled, and keep callbacks with effects out of `jax.checkpoint`.",
    ),
)
_QUOTED_FRAME = re.compile(r'^ +File "(.+)", line (\d+), in (.+)$', re.MULTILINE)
_STEP_LIMIT = re.compile(r"\bmax_steps\b")


class CallbackFaults(ErrorCheck):
    kind = "callback"

    def __init__(self, evidence: Evidence) -> None:
        super().__init__(evidence)
        self._raised_at: dict[Callback, Location] = {}
        """The callbacks whose failure reached the program as an exception, and on which line."""
        self._runtime_checks: set[str] = set()
        """The names of the callbacks that are a library's runtime checks."""

    @handles(callback_ran)
    def on_callback_ran(
        self, primitive: str, params: dict[str, Any], _seconds: float, _args: Any, outcome: Any
    ) -> None:
        host = callback_of(primitive, params) if isinstance(outcome, Exception) else None
        if host and _is_runtime_check(host.function, outcome):
            self._runtime_checks.add(host.name)

    def findings(self) -> Iterator[Finding]:
        failed = [x for x in self.log.callbacks if x.errors]
        for callback in failed:
            finding = self._failed_call(callback, next(x for x in callback.samples if x.error))
            if callback in self._raised_at and not self.has_failed:
                finding = replace(finding, severity="note", title=f"Caught: {finding.title}")
            yield finding
        if fatal := self.fatal():
            yield fatal
        yield from self.caught()

    def _failed_call(self, callback: Callback, sample: Sample) -> Finding:
        assert sample.error and sample.failure
        failure = sample.failure
        if callback.name in self._runtime_checks:
            raised_at = self._raised_at.get(callback)
            return _failed_check(callback, sample, self.log.traces, raised_at)
        subject = f"The callback `{callback.name}` ({callback.kind})"
        given = listed([f"{path} = {text}" for path, text in sample.arguments.items()], 2)
        given = f"That was call {sample.call:,}{f', with {given}' if given else ''}."
        if failure.exception is None:
            cause = "wrong-result-type"
            title = f"`{callback.name}` returned other types than were declared"
            message = joined(f"{subject} returned the wrong {failure.text}.", given)
            remedy = (
                "Make the function's result and the declared `result_shape_dtypes` agree. NumPy "
                "often changes the dtype: end with `.astype`. Under vmap, check `vmap_method`."
            )
        else:
            cause, title, at = "raised", f"`{callback.name}` raised", failure.location
            inside = f"It raised at {at}, in {at.function}: `{at.text}`." if at else ""
            message = joined(
                f"{subject} failed: {clipped(str(failure), 250).rstrip('.')}.", inside, given
            )
            remedy = "Correct the function, or guard it against these arguments."
            if re.search(r"JAX arrays are immutable|read-only", failure.text):
                remedy = "It gets JAX arrays, which are read-only. Change a copy: `np.array(x)`."
            elif failure.exception == "UnexpectedTracerError":
                remedy = "It closes over a traced value. Pass that to the callback as an argument."
        finding = Finding(self.kind, "error", callback.location, title, message, remedy)
        finding.cause, finding.subject = cause, callback.name
        finding.trace, finding.count = callback.trace, callback.errors
        finding.details = sample.arguments | sample.results | {"error": sample.error}
        return finding

    def explain(self, failure: Failure, active: ActiveTrace | None) -> LazyFinding | None:
        assert failure.site
        text = str(failure.error)
        if failed := {x for x in self.log.callbacks if x.errors} - self._raised_at.keys():
            self._raised_at |= dict.fromkeys(failed, failure.site.location)
            return None
        if self._raised_at and re.search(r"CpuCallback|calling callback|Traceback", text):
            return None
        if quoted := [*_QUOTED_FRAME.finditer(text)]:
            unseen = _unseen_failure(failure.site.location, quoted)
            return lambda: unseen
        said = f"{type(failure.error).__name__}: {text}"
        rejection = next(x for x in _REJECTIONS if re.search(x.regex, said))
        callback = self._rejected_callback(failure)
        known = callback.name if callback else _written_name(failure.site)
        name = f" `{known}`" if known else ""
        subject = f"The callback{name}" + (f" ({callback.kind})" if callback else "")
        message = joined(f"{subject} {rejection.why}.", f"JAX says: {failure.text}.")
        location = callback.location if callback else failure.site.location
        title = f"The callback{name} {rejection.title}"
        finding = Finding(self.kind, "error", location, title, message, rejection.remedy)
        finding.cause, finding.subject = rejection.cause, known or ""
        finding.trace = callback.trace if callback else self.traces.current()
        if location != failure.site.location:
            finding.related["raised"] = failure.site.location
        return lambda: finding

    def _rejected_callback(self, failure: Failure) -> Callback | None:
        """Find the callback that JAX rejected: by line, or else from the frames of the error."""
        assert failure.site
        candidates = self.log.callbacks[::-1]
        if here := [x for x in candidates if x.location == failure.site.location]:
            return here[0]
        line = failure.line_of_rejected(*JAX_CALLBACKS)
        if there := [x for x in candidates if line and x.location == line]:
            return there[0]
        if failure.site.callee.endswith(("callback", "debug.print")):
            return None  # It was refused before it was bound.
        for variables in map(locals_of, failure.inner_frames):
            params = variables.get("params")
            if isinstance(params, dict) and "callback" in params:
                names = {
                    host.name
                    for x in JAX_CALLBACKS
                    if x != "debug_print" and (host := callback_of(x, params))
                }
                return next((x for x in candidates if x.name in names), None)
        return next((x for x in candidates if x.kind != "pure_callback"), None)


def _is_runtime_check(function: Any, error: Exception) -> bool:
    """True if a library's own closure raised directly, and not a function that the user passed."""
    code, link = code_of(function), error.__traceback__
    while link and link.tb_next:
        link = link.tb_next
    is_own = code is not None and link is not None and link.tb_frame.f_code is code
    is_closure = code is not None and "<locals>" in code.co_qualname
    return is_own and is_closure and owner_of_function(function) is Owner.LIBRARY


def _written_name(site: Site) -> str | None:
    """Read the callback's name from the source, for a call that JAX rejected before binding it."""
    found = re.match(r"[\w.]*callback\(\s*([\w.]+)\s*,", site.text)
    return found[1] if found else None


def _failed_check(
    callback: Callback, sample: Sample, traces: Sequence[Trace], raised_at: Location | None
) -> Finding:
    """Report a library's runtime check. `raised_at` is where the user's code got the exception."""
    assert sample.error and sample.failure
    said = clipped(sample.failure.text, 300).rstrip(".")
    nodes = _nodes_of(callback, traces)
    lines = {x.location for x in nodes if _is_users(x.location)}
    at = lines.pop() if len(lines) == 1 else raised_at or callback.location
    at = callback.location if _is_users(callback.location) else at
    # One library has placed another's check, so the text is not the user's own.
    is_librarys = any(len(by_package(x.library_lines, None)) > 1 for x in nodes)
    finding = _check_finding(said, at, is_librarys)
    finding.trace, finding.count = callback.trace, callback.errors
    finding.details = {"error": sample.error}
    if len(modules := {x.module for x in nodes}) == 1:
        finding.module = modules.pop()
    return finding


def _unseen_failure(at: Location, frames: Sequence[re.Match[str]]) -> Finding:
    """A callback raised while nothing was recorded. XLA's error quotes its traceback."""
    last = frames[-1]
    lines = dropwhile(lambda x: x[:1] in ("", " "), last.string[last.end() :].splitlines())
    said = EXECUTABLE_NAME.sub("", " ".join(takewhile(str.strip, lines)))
    said = clipped(said, 300).rstrip(".")
    callers = takewhile(lambda x: x[3] not in CALLBACK_IMPLS, reversed(frames))
    if own := next((x for x in callers if owner_of(x[1]) is Owner.USER), None):
        line = linecache.getline(own[1], int(own[2])).strip()
        message = joined(f"A callback failed: {said}.", line and f"It raised at `{line}`.")
        remedy = "Correct the function, or guard it against these arguments."
        finding = Finding("callback", "error", at, f"`{own[3]}` raised", message, remedy)
        finding.cause = "raised"
        return finding
    if owner_of(last[1]) is Owner.LIBRARY:
        return _check_finding(said.partition(": ")[2] or said, at, is_librarys=False)
    remedy = "Check the function's arguments, and its results against `result_shape_dtypes`."
    message = f"A callback failed: {said}."
    return Finding("callback", "error", at, "A callback failed", message, remedy, cause="raised")


def _check_finding(said: str, at: Location | None, is_librarys: bool) -> Finding:
    if is_librarys and _STEP_LIMIT.search(said):
        message = joined(
            f"The solver reached its limit on steps: {said}.",
            "Either the limit is too low, or the steps became very small, as they do where the "
            "problem is stiff or its solution blows up.",
        )
        remedy = (
            "Raise `max_steps`. If the steps are tiny, use an implicit solver or looser "
            "tolerances, and look for a NaN. With `throw=False`, the result shows how far it got."
        )
        finding = Finding("divergence", "error", at, "A solver ran out of steps", message, remedy)
        finding.cause = "step-limit"
    else:
        message = joined(f"A runtime check failed: {said}.")
        remedy = "Correct the value that it tests. The check itself works as intended."
        finding = Finding("runtime-check", "error", at, "A runtime check failed", message, remedy)
        finding.cause = "failed-check"
    return finding


def _nodes_of(callback: Callback, traces: Sequence[Trace]) -> list[Node]:
    graphs = [x.graph for x in ([callback.trace] if callback.trace else traces)]
    found = [x for graph in graphs if graph for x in graph.nodes if x.title == callback.name]
    return [x for x in found if x.location == callback.location] or found


def _is_users(location: Location | None) -> bool:
    return location is not None and owner_of(location.file) is Owner.USER
