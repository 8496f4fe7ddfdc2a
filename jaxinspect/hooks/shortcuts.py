"""How a recording takes fast-path calls that are too brief for an event."""

import weakref
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from functools import partial
from types import CodeType, FrameType
from typing import Any, Protocol

Shortcut = Callable[[Any, Any, Any, FrameType], bool]
"""Takes the arguments, keywords, result and caller of a fast-path call. False if it declines."""
Watcher = Callable[[Any, Any, Any], None]
"""Takes the arguments, keywords and result."""


class CallQueue(Protocol):
    pending: list[Any]
    limit: int
    """The length at which to call `on_full`."""
    on_full: Callable[[], None]


@dataclass(slots=True)
class QueuedSite:
    """An instruction whose calls of one jitted function the post hook itself puts in a queue."""

    code: CodeType
    jitted: weakref.ref[Any]
    queue: CallQueue
    callee: Any
    """Stands for the function in the queue, before the time, the arguments and the result."""
    watchers: Sequence[Watcher]


class Shortcuts:
    __slots__ = ("_functions", "by_function", "by_site")

    def __init__(self) -> None:
        self.by_site: dict[int, QueuedSite] = {}
        """By the offset of the instruction. The quickest, for calls that use no pytree."""
        self.by_function: dict[int, Shortcut] = {}
        """By the `id` of the jitted function."""
        self._functions: dict[int, weakref.ref[Any]] = {}

    def add(self, jitted: Any, shortcut: Shortcut, sites: Mapping[int, QueuedSite]) -> None:
        """They last until `clear`, or until one of the functions goes."""
        if id(jitted) not in self._functions:
            self._functions[id(jitted)] = weakref.ref(jitted, partial(self._forget, id(jitted)))
        self.by_function[id(jitted)] = shortcut
        self.by_site.update(sites)

    def clear(self) -> None:
        self.by_site.clear()
        self.by_function.clear()

    def close(self) -> None:
        self.clear()
        self._functions.clear()

    def _forget(self, function_id: int, _: object) -> None:
        self._functions.pop(function_id, None)
        self.clear()


NO_SHORTCUTS = Shortcuts()
