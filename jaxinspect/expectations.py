"""`expect()`, which keeps a fixed fault fixed."""

import functools
import inspect
import numbers
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field, fields, replace
from types import TracebackType
from typing import Any, TypeVar, cast

from .model import Log
from .model.findings import SEVERITIES, Severity
from .model.progress import silent
from .recording import Recording, record
from .render import overruns
from .render.findings import findings_text
from .render.units import count, shorten
from .transform.sites import at_user

Function = TypeVar("Function", bound=Callable[..., Any])


@dataclass(eq=False)
class Expectation:
    """A context manager and a decorator. Each use counts afresh."""

    max_traces: int | None
    max_compiles: int | None
    max_callback_calls: int | None
    max_residual_bytes: int | None
    fail_on: Severity | None
    _open: list[Recording] = field(default_factory=list, init=False)

    def __enter__(self) -> Recording:
        # Only a search for findings replays anything.
        recording = (record() if self.fail_on else record(max_bytes=0)).__enter__()
        self._open.append(recording)
        return recording

    def __exit__(
        self, kind: type[BaseException] | None, error: BaseException | None, _: TracebackType | None
    ) -> None:
        __tracebackhide__ = True
        recording = self._open.pop()
        recording.__exit__(kind, error, None)
        if error is None and (faults := list(self._faults(recording))):
            raise AssertionError("\n\n".join(faults))

    def __call__(self, function: Function) -> Function:
        is_lazy = inspect.isgeneratorfunction(function) or inspect.isasyncgenfunction(function)
        if is_lazy or inspect.isclass(function) or not callable(function):
            raise TypeError(
                f"{at_user()}expect() cannot decorate {shorten(repr(function), 60)}, since a call "
                "of that does not run its body. Use `with jaxinspect.expect(...):` inside it."
            )

        def checked(*args: Any, **kwargs: Any) -> Any:
            __tracebackhide__ = True
            with replace(self):
                return function(*args, **kwargs)

        async def awaited(*args: Any, **kwargs: Any) -> Any:
            __tracebackhide__ = True
            with replace(self):
                return await function(*args, **kwargs)

        wrapper = awaited if inspect.iscoroutinefunction(function) else checked
        return cast(Function, functools.wraps(function)(wrapper))

    def _faults(self, recording: Recording) -> Iterator[str]:
        limits: list[tuple[int | None, Callable[[Log, int], str], str]] = [
            (self.max_traces, overruns.of_traces, "retrace"),
            (self.max_compiles, overruns.of_compiles, "retrace"),
            (self.max_callback_calls, overruns.of_callback_calls, "callback"),
            (self.max_residual_bytes, overruns.of_residual_bytes, "bloat"),
        ]
        kinds = set()
        for limit, overrun_of, kind in limits:
            if limit is not None and (overrun := overrun_of(recording._log, limit)):
                kinds.add(kind)
                yield overrun
        grave = []
        if self.fail_on and recording._live:
            grave = [x for x in recording._live.diagnose(silent) if x.is_at_least(self.fail_on)]
        if grave:
            heading = (
                f"Expected no {self.fail_on} or worse, but saw {count(len(grave), 'finding')}:"
            )
            yield f"{heading}\n\n{findings_text(grave)}"
        if kinds:
            shown = set(map(str, grave))
            yield from (
                str(x) for x in recording.findings if x.kind in kinds and str(x) not in shown
            )

    def __repr__(self) -> str:
        given = {x.name: getattr(self, x.name) for x in fields(self) if x.init}
        return f"expect({', '.join(f'{name}={x!r}' for name, x in given.items() if x is not None)})"


def expect(
    *,
    max_traces: int | None = None,
    max_compiles: int | None = None,
    max_callback_calls: int | None = None,
    max_residual_bytes: int | None = None,
    fail_on: Severity | None = None,
) -> Expectation:
    """Raise an `AssertionError` if a block or a function goes over a limit.

        with jaxinspect.expect(max_traces=1):
            for batch in batches:
                state = step(state, batch)

    It counts your functions, not JAX's own. What is traced inside a trace is part of that trace.
    `max_residual_bytes` limits what any one gradient saves for its backward pass. `fail_on` runs
    every check, and fails on a finding of that severity or worse. With no limit, it is "warning".
    """
    limits = {
        "max_traces": max_traces,
        "max_compiles": max_compiles,
        "max_callback_calls": max_callback_calls,
        "max_residual_bytes": max_residual_bytes,
    }
    given = {name: limit for name, limit in limits.items() if limit is not None}
    for name, limit in given.items():
        if isinstance(limit, bool) or not (isinstance(limit, numbers.Real) and limit >= 0):
            raise ValueError(f"{at_user()}{name} is {limit!r}. Pass a number, 0 or more.")
    if fail_on not in (None, *SEVERITIES):
        choices = ", ".join(map(repr, SEVERITIES))
        raise ValueError(f"{at_user()}fail_on is {fail_on!r}. Choose among {choices}.")
    return Expectation(**limits, fail_on=fail_on or (None if given else "warning"))
