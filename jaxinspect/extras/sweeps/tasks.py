"""The tasks of a sweep: their keyword arguments, and a private copy of those for each."""

import builtins
import copy
import inspect
import numbers
from collections import Counter
from collections.abc import Callable, Hashable, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from functools import partial
from types import FunctionType, MethodType, ModuleType
from typing import Any

import jax
import numpy as np

from ...graph.arguments import describe_static
from ...pysource.sites import Sites, at_user
from ...render import units
from ...runtime.allocation import is_out_of_memory
from ...runtime.contents import reachable
from ..calls.scoped_cache import ScopedCache
from ..calls.subcall import Accelerated

Caller = Callable[[Callable[..., Any], dict[str, Any]], Any]
_NUMBERED = ("seed", "index")
_SHARED = (
    FunctionType, MethodType, ModuleType, type, type(jax.jit(abs)), Accelerated, ScopedCache,
    jax.core.Tracer, jax.Device, jax.sharding.Sharding, jax.sharding.Mesh, jax.custom_jvp,
    jax.custom_vjp, np.memmap,
)  # fmt: skip
# Their objects exist to be shared, or stand for something outside Python.
_SHARED_MODULES = {
    "threading",
    "queue",
    "multiprocessing",
    "concurrent",
    "asyncio",
    "logging",
    "ray",
}
_MOST_HELD_BYTES = 256 * 2**20
"""A larger JAX array is copied only as a task starts, so that there is one copy at a time."""


def caller_at_user() -> Caller:
    """Return a caller whose frame claims the user's line, so that workers can locate findings."""
    code = (lambda fn, arguments: fn(**arguments)).__code__
    if at := Sites().here():
        code = code.replace(co_filename=at.file, co_firstlineno=at.line, co_name=at.function)
    return FunctionType(code, {"__name__": "__main__", "__builtins__": builtins})


@dataclass(frozen=True)
class SharedWork:
    """The function and the settings that all the tasks of a sweep share."""

    fn: Callable[..., Any]
    shared: dict[str, Any]
    timeout: float | None
    diagnose: bool
    call: Caller


@dataclass(frozen=True)
class Task:
    key: Hashable
    """Its position, or its key in a dict."""
    arguments: dict[str, Any]
    """The task's own keyword arguments, which override the shared ones."""


def tasks_of(fn: Callable[..., Any], tasks: Any, shared: Mapping[str, Any]) -> list[Task]:
    """Turn a count, a list or a dict into tasks."""
    free = {name: x for name, x in named_by(fn).items() if name not in shared}
    if isinstance(tasks, numbers.Integral) and not isinstance(tasks, bool) and int(tasks) >= 0:
        names = _numbered(free)
        return [Task(number, dict.fromkeys(names, number)) for number in range(int(tasks))]
    if isinstance(tasks, Mapping):
        tags = ["tag"] if "tag" in free else []
        return [Task(key, dict.fromkeys(tags, key) | _checked(key, x)) for key, x in tasks.items()]
    if isinstance(tasks, Iterable) and not isinstance(tasks, str | bytes):
        return [Task(number, _checked(number, x)) for number, x in enumerate(tasks)]
    raise (ValueError if type(tasks) is int else TypeError)(
        f"{at_user()}tasks is {in_brief(tasks)}. Pass a count, a list of dicts of keyword "
        "arguments, or a dict of such dicts."
    )


def _numbered(free: Mapping[str, inspect.Parameter]) -> list[str]:
    """Return the parameters that receive the task's number when `tasks` is a count."""
    required = [name for name, x in free.items() if x.default is x.empty]
    return [name for name in _NUMBERED if name in free] or (required if len(required) == 1 else [])


def _checked(key: Hashable, arguments: Any) -> dict[str, Any]:
    if isinstance(arguments, Mapping) and all(isinstance(name, str) for name in arguments):
        return dict(arguments)
    raise TypeError(
        f"{at_user()}tasks[{in_brief(key)}] is {in_brief(arguments)}. Each task is a dict of "
        "keyword arguments, as in [{'rate': 0.1}, {'rate': 0.01}]."
    )


def label_of(task: Task, is_named: bool) -> str:
    if is_named:
        return units.shorten(str(task.key), 60)
    arguments = ", ".join(f"{name}={in_brief(x)}" for name, x in task.arguments.items())
    return units.shorten(f"{task.key}: {arguments}" if arguments else str(task.key), 60)


def in_brief(value: Any) -> str:
    if getattr(value, "shape", None) and not isinstance(value, type):
        return f"{getattr(value, 'dtype', 'array')}{list(value.shape)}"
    name = getattr(value, "__name__", None)
    return units.shorten(name if isinstance(name, str) else describe_static(value), 40)


def parameters_of(function: Callable[..., Any]) -> list[inspect.Parameter]:
    try:
        return list(inspect.signature(function).parameters.values())
    except (TypeError, ValueError):  # Some built-in functions have none.
        return []


def named_by(function: Callable[..., Any], given: int = 0) -> dict[str, inspect.Parameter]:
    """Return the parameters that a keyword can fill, after `given` positional arguments."""
    return {
        x.name: x
        for position, x in enumerate(parameters_of(function))
        if x.kind is x.KEYWORD_ONLY or (x.kind is x.POSITIONAL_OR_KEYWORD and position >= given)
    }


def own_copies(
    fn: Callable[..., Any], arguments: Mapping[str, Any], is_for_later: bool = False
) -> tuple[Callable[..., Any], dict[str, Any]]:
    """Deep-copy `arguments`, and those that a `functools.partial` has bound to `fn`.

    Copies that are for later go to no task, but are copied again for each.
    """

    def is_kept(value: Any) -> bool:
        is_large = isinstance(value, jax.Array) and value.nbytes > _MOST_HELD_BYTES
        return _is_shared(value) or (is_for_later and is_large)

    bound = (fn.args, fn.keywords) if type(fn) is partial else ((), {})
    originals = bound, dict(arguments)
    memo = {id(x): x for x in reachable(originals, is_kept) if is_kept(x)}
    try:
        (args, keywords), copies = copy.deepcopy(originals, memo)
    except Exception as error:
        is_too_large = isinstance(error, MemoryError) or is_out_of_memory(error)
        if not (is_too_large or isinstance(error, TypeError | copy.Error)):
            raise
        raise (MemoryError if is_too_large else TypeError)(
            f"A task's arguments could not be copied ({error}). To share an object among the "
            "tasks, let the task's function close over it."
        ) from error
    return partial(fn.func, *args, **keywords) if type(fn) is partial else fn, copies


def _is_shared(value: Any) -> bool:
    """True for a value that tasks share, because it is immutable or cannot be copied."""
    kind = type(value)
    if kind in (dict, list, tuple, set):
        return False
    if isinstance(value, _SHARED) or kind is object:
        return True
    if isinstance(value, jax.Array):
        return value.is_deleted()
    if isinstance(value, np.ndarray):
        return not value.flags.writeable
    if any(x.__module__.partition(".")[0] in _SHARED_MODULES for x in kind.__mro__):
        return True
    if not hasattr(kind, "__deepcopy__"):
        try:
            value.__reduce_ex__(4)
        except Exception:  # Such as a lock, a file or a connection.
            return True
    return False


def reject_shared_iterators(tasks: Sequence[Task], shared: Mapping[str, Any]) -> None:
    """Raise if several tasks get one iterator that cannot be copied, such as a generator."""
    given = [(name, x) for task in tasks for name, x in {**shared, **task.arguments}.items()]
    uses = Counter(id(x) for _, x in given)
    for name, value in given:
        is_stream = isinstance(value, Iterator) and not hasattr(value, "write")
        if is_stream and uses[id(value)] > 1 and _is_shared(value):
            raise TypeError(
                f"{at_user()}`{name}` is {in_brief(value)}, an iterator that cannot be copied, so "
                "the tasks would use up each other's items. Pass a list, or a function that makes "
                "the iterator."
            )
