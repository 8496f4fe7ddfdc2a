"""Gives each task its own arguments, so that no task sees what another did to them."""

import copy
from collections import Counter
from collections.abc import Callable, Iterator, Mapping, Sequence
from functools import partial
from types import FunctionType, MethodType, ModuleType
from typing import Any

import jax
import numpy as np

from ...pysource.sites import at_user
from ...runtime.contents import reachable
from ..calls.scoped_cache import ScopedCache
from ..calls.subcall import Accelerated
from .tasks import Task, in_brief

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
_MOST_DEVICE_BYTES = 256 * 2**20
"""A JAX array cannot be changed. Only donating it needs a copy, and fails loudly without one."""


def own_copies(
    fn: Callable[..., Any], arguments: Mapping[str, Any]
) -> tuple[Callable[..., Any], dict[str, Any]]:
    """Deep copies of `arguments`, and of those that a `functools.partial` has bound to `fn`."""
    bound = (fn.args, fn.keywords) if type(fn) is partial else ((), {})
    originals = bound, dict(arguments)
    memo = {id(x): x for x in reachable(originals, _is_shared) if _is_shared(x)}
    try:
        (args, keywords), copies = copy.deepcopy(originals, memo)
    except (TypeError, copy.Error) as error:
        raise TypeError(
            f"A task's arguments could not be copied ({error}). To share an object among the "
            "tasks, let the task's function close over it."
        ) from error
    return partial(fn.func, *args, **keywords) if type(fn) is partial else fn, copies


def _is_shared(value: Any) -> bool:
    kind = type(value)
    if kind in (dict, list, tuple, set):
        return False
    if isinstance(value, _SHARED) or kind is object:
        return True
    if isinstance(value, jax.Array):
        return value.is_deleted() or value.nbytes > _MOST_DEVICE_BYTES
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


def refuse_shared_iterators(tasks: Sequence[Task], shared: Mapping[str, Any]) -> None:
    """A generator cannot be copied, so a later task would get only what is left of it."""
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
