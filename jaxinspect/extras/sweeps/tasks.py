"""From a count, a list or a dict to the keyword arguments of each task."""

import builtins
import inspect
import numbers
from collections.abc import Callable, Hashable, Iterable, Mapping
from dataclasses import dataclass
from types import FunctionType
from typing import Any

from ...graph.arguments import describe_static
from ...pysource.sites import Sites, at_user
from ...render import units
from .keywords import named_by

Caller = Callable[[Callable[..., Any], dict[str, Any]], Any]
_NUMBERED = ("seed", "index")


def caller_at_user() -> Caller:
    """A function whose frame is at the user's line, which no other thread or process has."""
    code = (lambda fn, arguments: fn(**arguments)).__code__
    if at := Sites().here():
        code = code.replace(co_filename=at.file, co_firstlineno=at.line, co_name=at.function)
    return FunctionType(code, {"__name__": "__main__", "__builtins__": builtins})


@dataclass(frozen=True)
class Work:
    """What all the tasks of a sweep have in common."""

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
    """Its own. They override the shared ones."""


def tasks_of(fn: Callable[..., Any], tasks: Any, shared: Mapping[str, Any]) -> list[Task]:
    free = {name: x for name, x in named_by(fn).items() if name not in shared}
    if isinstance(tasks, numbers.Integral) and not isinstance(tasks, bool) and int(tasks) >= 0:
        names = _numbered(free)
        return [Task(number, dict.fromkeys(names, number)) for number in range(int(tasks))]
    if isinstance(tasks, Mapping):
        tags = ["tag"] * ("tag" in free)
        return [Task(key, dict.fromkeys(tags, key) | _checked(key, x)) for key, x in tasks.items()]
    if isinstance(tasks, Iterable) and not isinstance(tasks, str | bytes):
        return [Task(number, _checked(number, x)) for number, x in enumerate(tasks)]
    raise (ValueError if type(tasks) is int else TypeError)(
        f"{at_user()}tasks is {in_brief(tasks)}. Pass a count, a list of dicts of keyword "
        "arguments, or a dict of such dicts."
    )


def _numbered(free: Mapping[str, inspect.Parameter]) -> list[str]:
    """The parameters that are given the number of a counted task."""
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
