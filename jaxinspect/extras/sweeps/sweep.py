"""`sweep()`."""

import numbers
from collections.abc import Callable, Iterable, Mapping
from dataclasses import replace
from typing import Any, Literal

from ...hooks.hub import stand_by
from ...pysource.functions import name_of
from ...pysource.sites import at_user
from .board import Board
from .copies import own_copies, refuse_shared_iterators
from .handle import Sweep
from .local import LocalEngine
from .runner import Runner
from .tasks import Work, caller_at_user, in_brief, tasks_of
from .watching import Watcher

Arguments = Mapping[str, Any]
Tasks = int | Iterable[Arguments] | Mapping[Any, Arguments]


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
    refuse_shared_iterators(listed, shared)
    if engine == "local" and not wait:  # The caller goes on, and may change its arguments.
        fn, shared = own_copies(fn, shared)
        listed = [replace(x, arguments=own_copies(fn, x.arguments)[1]) for x in listed]
    board = Board(name_of(fn), listed, isinstance(tasks, Mapping))
    work = Work(fn, shared, timeout, diagnose, caller_at_user())
    local = LocalEngine(work, wait)
    run = local.run
    if engine == "ray":
        from .cluster import RayEngine

        run = RayEngine(work, num_cpus, num_gpus).run
    runner = Runner(board, Watcher(board, progress, wait))
    if engine == "local" and wait and timeout is None:
        return runner.run_here(local.run_here)
    runner.start(run, stand_by() if engine == "local" and not wait else None)
    return runner.wait_or_cancel() if wait else Sweep(runner)


def _check(fn: Any, engine: Any, timeout: Any, num_cpus: Any, num_gpus: Any) -> None:
    def refuse(kind: type[Exception], name: str, value: Any, remedy: str) -> None:
        raise kind(f"{at_user()}{name} is {in_brief(value)}. {remedy}")

    if not callable(fn):
        refuse(TypeError, "fn", fn, "Pass the function that each task calls, without calling it.")
    if engine not in ("local", "ray"):
        refuse(ValueError, "engine", engine, "Choose 'local' or 'ray'.")
    if timeout is not None and not (isinstance(timeout, numbers.Real) and float(timeout) > 0):
        refuse(ValueError, "timeout", timeout, "Pass the seconds that each task may take, or None.")
    for name, count, least in (("num_cpus", num_cpus, 1), ("num_gpus", num_gpus, 0)):
        if count is not None and not (isinstance(count, numbers.Integral) and int(count) >= least):
            refuse(ValueError, name, count, f"Pass a whole number, {least} or more.")
