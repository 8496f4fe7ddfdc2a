"""`sweep()`, and the handle that it returns with `wait=False`."""

import numbers
from collections.abc import Callable, Iterable, Mapping
from dataclasses import replace
from typing import Any, Literal

from ...hooks.events import isolate_thread
from ...model.text import for_stdout, printable
from ...pysource.functions import name_of
from ...pysource.sites import at_user
from .runner import LocalEngine, ProgressDisplay, Results, Runner
from .state import SweepState
from .table import table_text
from .tasks import (
    SharedWork,
    caller_at_user,
    in_brief,
    own_copies,
    reject_shared_iterators,
    tasks_of,
)

TaskArguments = Mapping[str, Any]
Tasks = int | Iterable[TaskArguments] | Mapping[Any, TaskArguments]


def sweep(
    fn: Callable[..., Any],
    tasks: Tasks,
    engine: Literal["local", "ray"] = "local",
    wait: bool = True,
    *,
    timeout: float | None = None,
    num_cpus: int | None = None,
    num_gpus: int | None = None,
    diagnose: bool = False,
    progress: bool = True,
    **shared: Any,
) -> Any:
    """Call `fn` once for each task, each under its own recorder.

        results = jaxinspect.sweep(fit, [{"rate": 0.1}, {"rate": 0.01}], steps=500)
        results[0].value, results[0].error, results[0].recording

    `tasks` is a list or a dict of keyword arguments, which override `shared`, and the results come
    in that shape and order. It may be a count: `fn` then gets the task's number as `seed` or
    `index`, or as the one parameter that nothing else fills.

    Each task gets its own copy of the arguments, so it may change or donate them.

    A task that raises, runs past `timeout` seconds or loses its worker fails in its own slot. An
    interrupt returns the results so far. `wait=False` returns a handle at once. A task whose
    result has a NaN is replayed to find its source, and `diagnose=True` replays every task.

    `engine="ray"` uses the Ray that this process is connected to, or starts one on loopback.
    `num_cpus` tasks then run at once, and share `num_gpus` GPUs equally.
    """
    _check(fn, engine, timeout, num_cpus, num_gpus)
    listed = tasks_of(fn, tasks, shared)
    reject_shared_iterators(listed, shared)
    if engine == "local" and not wait:  # The caller goes on, and may change its arguments.
        fn, shared = own_copies(fn, shared, is_for_later=True)
        listed = [
            replace(x, arguments=own_copies(fn, x.arguments, is_for_later=True)[1]) for x in listed
        ]
    state = SweepState(name_of(fn), listed, isinstance(tasks, Mapping))
    work = SharedWork(fn, shared, timeout, diagnose, caller_at_user())
    local = LocalEngine(work, wait)
    run = local.run
    if engine == "ray":
        from .cluster import RayEngine

        run = RayEngine(work, num_cpus, num_gpus).run
    runner = Runner(state, ProgressDisplay(state, progress, wait))
    if engine == "local" and wait and timeout is None:
        return runner.run_here(local.run_here)
    runner.start(run, isolate_thread() if engine == "local" and not wait else None)
    return runner.wait_or_cancel() if wait else Sweep(runner)


def _check(fn: Any, engine: Any, timeout: Any, num_cpus: Any, num_gpus: Any) -> None:
    def reject(kind: type[Exception], name: str, value: Any, remedy: str) -> None:
        raise kind(f"{at_user()}{name} is {in_brief(value)}. {remedy}")

    if not callable(fn):
        reject(TypeError, "fn", fn, "Pass the function that each task calls, without calling it.")
    if engine not in ("local", "ray"):
        reject(ValueError, "engine", engine, "Choose 'local' or 'ray'.")
    if timeout is not None and not (isinstance(timeout, numbers.Real) and float(timeout) > 0):
        reject(ValueError, "timeout", timeout, "Pass the seconds that each task may take, or None.")
    for name, count, least in (("num_cpus", num_cpus, 1), ("num_gpus", num_gpus, 0)):
        if count is not None and not (isinstance(count, numbers.Integral) and int(count) >= least):
            reject(ValueError, name, count, f"Pass a whole number, {least} or more.")


class Sweep:
    """What `sweep(..., wait=False)` returns. In a notebook it displays as the live table."""

    def __init__(self, runner: Runner) -> None:
        self._runner, self._sweep = runner, runner.sweep

    def results(self) -> Results:
        """Those that have finished, in the order of the tasks. It never waits."""
        return self._runner.results()

    def done(self) -> bool:
        """Whether every task has its result."""
        return self._sweep.over.is_set()

    def cancel(self) -> None:
        """Stop the tasks that have not finished, and keep the others' results. It never waits."""
        self._sweep.cancel()

    def wait(self, timeout: float | None = None) -> Results:
        """Every result. After a `TimeoutError` or an interrupt, the sweep goes on."""
        self._runner.wait(timeout)
        return self.results()

    @for_stdout
    def __str__(self) -> str:
        return table_text(self._sweep, self._sweep.slots)

    def __repr__(self) -> str:
        return printable(f"<Sweep of {self._sweep.name}: {self._sweep.summary()}>")

    def _ipython_display_(self) -> None:
        self._runner.progress_display.show(repr(self))
