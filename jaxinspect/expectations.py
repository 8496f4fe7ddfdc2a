"""`expect()`, which keeps a fixed fault fixed."""

import functools
import inspect
import numbers
from collections.abc import Callable, Iterator
from types import TracebackType
from typing import Any, TypeVar, cast

from .model import Log
from .model.findings import SEVERITIES, Severity, repeatable
from .pysource.sites import at_user
from .recording import (
    Recording,
    diagnose_silently,
    log_in,
    measure_collectives,
    measure_memory,
    record,
)
from .render import overruns
from .render.rows import findings_text
from .render.units import count, shorten

Function = TypeVar("Function", bound=Callable[..., Any])

# What each limit counts, and the kind of finding that may explain an overrun.
_LIMITS: dict[str, tuple[Callable[[Log, int], str], str]] = {
    "max_traces": (overruns.of_traces, "retrace"),
    "max_compiles": (overruns.of_compiles, "retrace"),
    "max_callback_calls": (overruns.of_callback_calls, "callback"),
    "max_residual_bytes": (overruns.of_residual_bytes, "bloat"),
}


class Expectation:
    """What `expect` returns: a context manager and a decorator. Each use counts afresh."""

    def __init__(self, limits: dict[str, int], fail_on: Severity | None) -> None:
        self._limits, self._fail_on = limits, fail_on
        self._open: list[Recording] = []

    def __enter__(self) -> Recording:
        # Only a search for findings replays anything, and only a compile needs the jaxprs.
        needs_calls = self._fail_on or self._limits.keys() & {
            "max_peak_bytes",
            "max_collective_bytes",
        }
        recording = (record() if needs_calls else record(max_bytes=0)).__enter__()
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
            with Expectation(self._limits, self._fail_on):
                return function(*args, **kwargs)

        async def awaited(*args: Any, **kwargs: Any) -> Any:
            __tracebackhide__ = True
            with Expectation(self._limits, self._fail_on):
                return await function(*args, **kwargs)

        wrapper = awaited if inspect.iscoroutinefunction(function) else checked
        return cast(Function, functools.wraps(function)(wrapper))

    def _faults(self, recording: Recording) -> Iterator[str]:
        kinds = set()
        for name, limit in self._limits.items():
            if name == "max_peak_bytes":
                overrun, kind = overruns.of_peak_bytes(measure_memory(recording), limit), "memory"
            elif name == "max_collective_bytes":
                reports = measure_collectives(recording)
                overrun, kind = overruns.of_collective_bytes(reports, limit), "sharding"
            else:
                overrun_of, kind = _LIMITS[name]
                overrun = overrun_of(log_in(recording), limit)
            if overrun:
                kinds.add(kind)
                yield overrun
        grave = []
        if severity := self._fail_on:
            grave = [x for x in repeatable(diagnose_silently(recording)) if x.is_at_least(severity)]
        if grave:
            heading = f"Expected no {severity} or worse, but saw {count(len(grave), 'finding')}:"
            yield f"{heading}\n\n{findings_text(grave)}"
        for finding in recording.findings if kinds else ():
            if finding.kind in kinds and not (severity and finding.is_at_least(severity)):
                yield str(finding)

    def __repr__(self) -> str:
        given = [*self._limits.items(), *([("fail_on", self._fail_on)] if self._fail_on else [])]
        return f"expect({', '.join(f'{name}={value!r}' for name, value in given)})"


def expect(
    *,
    max_traces: int | None = None,
    max_compiles: int | None = None,
    max_callback_calls: int | None = None,
    max_residual_bytes: int | None = None,
    max_peak_bytes: int | None = None,
    max_collective_bytes: int | None = None,
    fail_on: Severity | None = None,
) -> Expectation:
    """Raise an `AssertionError` if a block or a function goes over a limit.

        with jaxinspect.expect(max_traces=1):
            for batch in batches:
                state = step(state, batch)

    It counts your functions, not JAX's own. What is traced inside a trace is part of that trace.
    `max_residual_bytes` limits what any one gradient saves for its backward pass.
    `max_peak_bytes` limits what any one jitted function needs on one device, and
    `max_collective_bytes` what its collectives give that device in one call. `fail_on` runs
    every check, and fails on a finding of that severity or worse. With no limit, it is "warning".
    """
    limits = {
        "max_traces": max_traces,
        "max_compiles": max_compiles,
        "max_callback_calls": max_callback_calls,
        "max_residual_bytes": max_residual_bytes,
        "max_peak_bytes": max_peak_bytes,
        "max_collective_bytes": max_collective_bytes,
    }
    given = {name: limit for name, limit in limits.items() if limit is not None}
    for name, limit in given.items():
        if isinstance(limit, bool) or not (isinstance(limit, numbers.Real) and limit >= 0):
            raise ValueError(f"{at_user()}{name} is {limit!r}. Pass a number, 0 or more.")
    if fail_on not in (None, *SEVERITIES):
        choices = ", ".join(map(repr, SEVERITIES))
        raise ValueError(f"{at_user()}fail_on is {fail_on!r}. Choose among {choices}.")
    return Expectation(given, fail_on or (None if given else "warning"))
