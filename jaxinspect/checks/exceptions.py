"""What the checks that explain an exception share. Exactly one explains any one exception."""

import ast
import dis
import inspect
import re
import sys
import traceback
from collections.abc import Callable, Hashable, Iterator
from contextlib import suppress
from dataclasses import replace
from functools import cached_property
from itertools import takewhile
from types import FrameType
from typing import Any

import jax

from .._jax import frames as jax_frames
from ..graph.arguments import Arguments
from ..hooks.active_traces import ActiveTrace, trace_closed
from ..hooks.events import event, handles, recording_ended
from ..hooks.tracing import raised
from ..jaxpr.jaxprs import Equation
from ..model import Finding, Location
from ..pysource.frames import Owner, frames_of, is_jax, locals_of, outward, owner_of
from ..pysource.functions import Invocation
from ..pysource.objects import ARRAYS, NamedValue, resolve, values_within
from ..pysource.sites import Site, Sites
from ..pysource.syntax import expression_at, receiver_of, root_of
from ..recorder.samples import spelled
from ..runtime import tracers
from ..runtime.allocation import XLA_STATUS, is_out_of_memory
from .check import Check, Evidence

_LEAK = re.compile(
    r"Leaked (trace|sublevel)|unexpected tracer|escaped tracer|handler for type.*Tracer",
    re.IGNORECASE,
)
_DONATION = re.compile(r"has been deleted|deleted or donated|donat\w+ .*buffer|buffer .*donated")
_CALLBACK = re.compile(r"(Pure|IO|calling) callback|(pure|io)_callback|CpuCallback|IO ?[eE]ffect")
_DISPATCHER = re.compile(
    rf"{XLA_STATUS.pattern}|Array has been deleted|Non-hashable static|static arg"
)
_NEEDS_VALUE = re.compile(r"Tracer|Concret|AttributeError")
_NOT_OF_TRACING = (Warning, FloatingPointError, MemoryError, jax.errors.KeyReuseError)
EXECUTABLE_NAME = re.compile(r" ?\[executable_name='[^']*'\]")
"""XLA adds this to the errors of a GPU."""
_BOILERPLATE = re.compile(
    r"^(See https?:|Revise |For simplicity|-+$|The error occurred while tracing|\w+_fun is "
    r"|This concrete value|This \w+Tracer with|The problem arose with)"
)
LazyFinding = Callable[[], Finding]
"""Builds a finding on demand. It holds only plain data, and may build a graph."""
_MOST_KEPT = 64


@event
def shown_afterwards(error: BaseException, /) -> None:
    """Code that was not recorded has ended in this exception."""


class Failure:
    """An exception with its frames and their values. It holds tracers, so it must not be kept."""

    def __init__(self, error: BaseException, sites: Sites, is_over: bool = False) -> None:
        """With `is_over`, the traces that it unwound have ended, and their tracers look leaked."""
        self.error, self._is_over = error, is_over
        self._sites = sites
        self._frames: list[tuple[FrameType, int, int]] = []
        link = error.__traceback__
        callers = outward(link and link.tb_frame.f_back)
        while link is not None:
            self._frames.insert(0, (link.tb_frame, link.tb_lasti, link.tb_lineno))
            link = link.tb_next
        self._frames += [(frame, frame.f_lasti, frame.f_lineno) for frame in callers]
        owners = [owner_of(frame.f_code.co_filename) for frame, *_ in self._frames]
        self._depth = owners.index(Owner.USER) if Owner.USER in owners else None

    @property
    def identity(self) -> tuple[Any, ...]:
        """A key for recognising the same exception again. Most take no weak reference."""
        frame, _, line = self._frames[self._depth] if self._depth is not None else (None, 0, 0)
        return id(self.error), type(self.error), frame and frame.f_code, line

    @cached_property
    def site(self) -> Site | None:
        """The innermost user expression in the traceback."""
        if self._depth is None:
            return None
        frame, offset, _ = self._frames[self._depth]
        return self._sites.at(frame.f_code, offset)

    @cached_property
    def kind(self) -> str | None:
        """The kind of finding that should explain it, provided that it came from JAX or a trace."""
        error, text = self.error, str(self.error)
        if self.site is None or not isinstance(error, Exception):
            return None
        # On the fast path, XLA's errors come as a `ValueError`.
        is_runtime = isinstance(error, jax.errors.JaxRuntimeError) or bool(
            self.is_from_dispatcher and XLA_STATUS.match(text)
        )
        files = {frame.f_code.co_filename for frame in self.inner_frames if is_jax(frame)}
        is_library_message = is_runtime or self.raiser is not Owner.USER
        if is_out_of_memory(error) and (is_runtime or self.is_from_dispatcher):
            return "memory"
        if is_library_message and _DONATION.search(text):
            return "donation"
        is_binding = any(x.endswith(jax_frames.CALLBACK_FILES) for x in files)
        is_in_callback = any(
            x.f_code.co_name in jax_frames.CALLBACK_IMPLS for x, *_ in self._frames
        )
        if is_binding or is_in_callback or (is_library_message and _CALLBACK.search(text)):
            return "callback"
        needs_value = _NEEDS_VALUE.search(type(error).__name__)
        if (is_library_message and _LEAK.search(text)) or (self.escaped and needs_value):
            return "leak"
        is_checked = type(error).__module__.endswith("checkify")
        return (
            None
            if is_runtime or is_checked or isinstance(error, _NOT_OF_TRACING)
            else "trace-error"
        )

    @property
    def has_met_jax(self) -> bool:
        """True if JAX raised it, or if it passed through JAX."""
        frames = (frame for frame, _ in traceback.walk_tb(self.error.__traceback__))
        return self.raiser is Owner.JAX or any(map(_opens_trace, frames))

    @property
    def is_from_dispatcher(self) -> bool:
        """True if JAX's C++ dispatcher raised it, which leaves no frame in the traceback."""
        return not self.is_raise_statement and bool(_DISPATCHER.match(str(self.error)))

    @property
    def is_in_backward_rule(self) -> bool:
        return any(
            is_jax(x) and x.f_code.co_name == jax_frames.BACKWARD_RULE for x, *_ in self._frames
        )

    @cached_property
    def is_raise_statement(self) -> bool:
        """True if the user's own `raise` or `assert` raised it, so its text is theirs."""
        if self._depth != 0:
            return False
        frame, offset, _ = self._frames[0]
        return dis.opname[frame.f_code.co_code[offset]] in ("RAISE_VARARGS", "RERAISE")

    @cached_property
    def raiser(self) -> Owner:
        """Whose code raised it. The standard library and NumPy count as libraries."""
        if self.is_from_dispatcher or type(self.error).__module__.startswith("jax."):
            return Owner.JAX
        return owner_of(self._frames[0][0].f_code.co_filename) if self._frames else Owner.USER

    @cached_property
    def library_sites(self) -> list[Site]:
        """The library lines called by the user's expression, innermost first."""
        inner_frames = (x for x in self._frames[: self._depth] if not is_jax(x[0]))
        return [self._sites.at(frame.f_code, offset) for frame, offset, _ in inner_frames]

    @cached_property
    def module(self) -> str:
        """The path of the innermost running layer, starting from a variable of the user's."""
        variables = [(x, locals_of(x)) for x, *_ in self._frames if not is_jax(x)]
        layers = [found["self"] for _, found in variables if callable(found.get("self"))]
        models = Arguments(Invocation(None))
        for frame, found in variables if layers else ():  # The outermost name comes last, and wins.
            for name, value in found.items():
                if owner_of(frame.f_code.co_filename) is Owner.USER and callable(value):
                    with suppress(Exception):  # JAX may never have flattened it.
                        models.add(name, value)
        paths = (models.layer_paths.get(id(x), "") for x in layers)
        return next((path for path in paths if path and path != "self"), "")

    def line_of_rejected(self, *primitives: str) -> Location | None:
        """Return the user's line of the equation that JAX was transforming when it raised."""
        held = (x for frame in self.inner_frames for x in locals_of(frame).values())
        eqns = [*dict.fromkeys(x for x in held if type(x) is Equation)]
        start = next((i for i, x in enumerate(eqns) if x.primitive.name in primitives), len(eqns))
        tracebacks = (eqn.source_info.traceback for eqn in eqns[start:])
        return self._sites.locate(frame for x in tracebacks for frame in frames_of(x))

    @cached_property
    def text(self) -> str:
        """The exception's message on one line, without JAX's boilerplate and links."""
        lines = (line.strip() for line in str(self.error).splitlines())
        text = " ".join(line for line in lines if line and not _BOILERPLATE.match(line))
        text = re.sub(r"(?<=[ (])/\S*/(?=\S+:\d+)|\(?(See )?https?://\S+", "", text)
        text = EXECUTABLE_NAME.sub("", text)
        return " ".join(text.split()).rstrip(".: ")

    @cached_property
    def inner_frames(self) -> list[FrameType]:
        """The frames called by the user's expression, innermost first."""
        return [frame for frame, *_ in self._frames[: self._depth]]

    @cached_property
    def rejected_tracers(self) -> list[Any]:
        """The tracers that JAX rejected: the innermost ones whose type its message names."""
        given = [*map(_arrays_given, self.inner_frames), [x.value for x in self.variables]]
        given = [[x for x in arrays if tracers.is_tracer(x)] for arrays in given]
        named = [[x for x in found if spelled(x) in str(self.error)] for found in given]
        return next(filter(None, named + given), [])

    @cached_property
    def escaped(self) -> list[Any]:
        """The tracers involved whose trace has ended. Outside any trace, that is all of them."""
        held = [
            y.value for x in self.variables for y in values_within(x) if tracers.is_tracer(y.value)
        ]
        given = [x for frame in self.inner_frames for x in _arrays_given(frame)]
        is_told = not self._is_over or _LEAK.search(str(self.error))
        found = [x for x in given + held if is_told and tracers.has_escaped(x)]
        outer = (frame for frame, *_ in self._frames[self._depth :])
        return found or ([] if any(map(_opens_trace, outer)) else held)

    @cached_property
    def operands(self) -> list[Any]:
        """The arrays passed to JAX, by the user or by a library."""
        given = map(_arrays_given, reversed([*takewhile(is_jax, self.inner_frames)]))
        return next(filter(None, given), [])

    @cached_property
    def variables(self) -> list[NamedValue]:
        """The variables in the user's expression, with their values."""
        if self._depth is None or self.site is None:
            return []
        frame = self._frames[self._depth][0]
        names = frame.f_globals | locals_of(frame)

        def lookup(name: str) -> list[NamedValue]:
            return [NamedValue(name, names[name])] if name in names else []

        expression = expression_at(self.site)
        return [x for chain in _chains(expression) for x in _nearest(chain, lookup)]

    def name_of(self, value: Any) -> str | None:
        """Return the expression for a value in the user's variables, such as `params['w']`."""
        direct = (x.path for x in self.variables if x.value is value)
        nested = (y.path for x in self.variables for y in values_within(x) if y.value is value)
        return next(direct, None) or next(nested, None)


def _chains(node: ast.AST | None) -> Iterator[ast.AST]:
    """Yield each chain of lookups, such as `a.b[c]`, in an expression."""
    if node is None:
        return
    if not root_of(node):
        for part in ast.iter_child_nodes(node):
            yield from _chains(part)
        return
    yield node
    while node is not None:
        yield from _chains(getattr(node, "slice", None))
        node = receiver_of(node)


def _nearest(chain: ast.AST | None, lookup: Any) -> list[NamedValue]:
    """Resolve a chain up to its array or its method's object: `x` for `x.shape[0]`."""
    holder = chain and receiver_of(chain)
    inner = _nearest(holder, lookup) if holder else []
    if chain is None or any(isinstance(x.value, ARRAYS) for x in inner):
        return inner
    found = [x for x in resolve(chain, lookup) if not inspect.ismethod(x.value)]
    return found or inner


def _opens_trace(frame: FrameType) -> bool:
    return is_jax(frame) and "jaxinspect" not in frame.f_globals.get("__name__", "")


def _arrays_given(frame: FrameType) -> list[Any]:
    code, variables = frame.f_code, locals_of(frame)
    stars = bool(code.co_flags & inspect.CO_VARARGS) + bool(code.co_flags & inspect.CO_VARKEYWORDS)
    names = code.co_varnames[: code.co_argcount + code.co_kwonlyargcount + stars]
    return [*{id(x): x for x in _arrays_in([variables.get(name) for name in names])}.values()]


def _arrays_in(value: Any, depth: int = 4) -> Iterator[Any]:
    if isinstance(value, ARRAYS):
        yield value
    elif depth and isinstance(value, slice):
        yield from _arrays_in((value.start, value.stop, value.step), 1)
    elif depth and type(value) in (tuple, list, dict):
        for part in value.values() if isinstance(value, dict) else value:
            yield from _arrays_in(part, depth - 1)


class Ending:
    """Finds the exception that ended a recording. It is made as the recording begins."""

    def __init__(self) -> None:
        self._earlier = id(getattr(sys, "last_value", None))

    def error(self, given: BaseException | None) -> BaseException | None:
        """A notebook has caught the cell's exception by then, and left it in `sys`."""
        last = getattr(sys, "last_value", None)
        return last if given is None and id(last) != self._earlier else given


class ErrorCheck(Check):
    """Explains an exception while its frames are alive, and learns later whether it was caught."""

    def __init__(self, evidence: Evidence) -> None:
        super().__init__(evidence)
        self._explained: dict[Hashable, LazyFinding | None] = {}
        self._fatal: LazyFinding | None = None
        self._ending = Ending()
        self.has_failed = False
        """True if the recording ended in an exception of any kind."""

    def explain(self, failure: Failure, active: ActiveTrace | None) -> LazyFinding | None:
        """Explain a failure. `scope` is the innermost user trace that it has unwound, if any."""
        raise NotImplementedError

    @handles(trace_closed)
    def on_trace_closed(self, active: ActiveTrace, error: BaseException | None) -> None:
        if error is not None and self.traces.is_users(active):
            self._explain_once(error, active)

    @handles(raised)
    def on_raised(self, error: BaseException) -> None:
        self._explain_once(error, None)

    @handles(recording_ended)
    def on_recording_ended(self, error: BaseException | None) -> None:
        error = self._ending.error(error)
        self.has_failed = error is not None
        for link in _causes(error):
            self._fatal = self._explain_once(link, None, is_from_jax=False)
            if self._fatal:
                break

    @handles(shown_afterwards)
    def on_shown_afterwards(self, error: BaseException) -> None:
        failures = failures_behind(error, self.sites)
        failure = next((x for x in failures if x.kind and x.has_met_jax), None)
        self.has_failed = True
        if failure and failure.kind == self.kind:
            self._fatal = self.explain(failure, None)

    def _explain_once(
        self, error: BaseException, active: ActiveTrace | None, is_from_jax: bool = True
    ) -> LazyFinding | None:
        failure = Failure(error, self.sites)
        # An exception that met neither JAX nor a trace is no error of tracing.
        may_be_mine = is_from_jax or self.kind != "trace-error" or failure.has_met_jax
        if may_be_mine and failure.identity not in self._explained:
            if len(self._explained) >= _MOST_KEPT:
                del self._explained[next(iter(self._explained))]
            is_mine = failure.kind == self.kind
            self._explained[failure.identity] = self.explain(failure, active) if is_mine else None
            if error.__context__ and failure.raiser is Owner.JAX:
                # JAX rewords some errors of its own, which the program then has not caught.
                first = Failure(error.__context__, self.sites).identity
                if is_mine and first[2:] == failure.identity[2:]:
                    self._explained.pop(first, None)
        return self._explained.get(failure.identity)

    def fatal(self) -> Finding | None:
        """Return the finding for the exception that ended the recording, if it is of this kind."""
        return self._fatal() if self._fatal else None

    def caught(self) -> Iterator[Finding]:
        """Yield a note for each exception of this kind that the program caught."""
        for explanation in list(self._explained.values()):
            if explanation and explanation is not self._fatal:
                finding = explanation()
                yield replace(finding, severity="note", title=f"Caught: {finding.title}")


def failures_behind(error: BaseException, sites: Sites) -> Iterator[Failure]:
    """Those of an exception that is over: itself, its causes, and any hidden by `from None`."""
    for link in _causes(error):
        yield (failure := Failure(link, sites, is_over=True))
        is_hiding = link.__suppress_context__ and not link.__cause__
        if is_hiding and link.__context__ and not failure.has_met_jax:
            yield Failure(link.__context__, sites, is_over=True)


def _causes(error: BaseException | None) -> Iterator[BaseException]:
    """Yield an exception, then those that it was raised from or that it quotes."""
    seen: list[BaseException] = []
    while error is not None and not any(error is x for x in seen):
        seen.append(error)
        yield error
        is_quoted = error.__context__ is not None and str(error.__context__) in str(error)
        error = error.__cause__ or (error.__context__ if is_quoted else None)
