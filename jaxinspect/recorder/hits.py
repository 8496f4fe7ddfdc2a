"""What is done when jit's C++ dispatcher serves a call."""

from collections.abc import Hashable
from dataclasses import dataclass, field
from types import FrameType
from typing import Any

from ..hooks import fastpath
from ..hooks.events import event
from ..hooks.shortcuts import QueuedSite, Shortcut, Watcher
from ..model import CacheEntry


@dataclass(slots=True)
class Hit:
    """What is done on each fast-path hit of one executable. It holds no function and no array."""

    entries: tuple[CacheEntry, ...] = ()
    """In the trace cache, if it is still there, and then in the compile cache.

    Empty for a call that is not jit's: that of `pmap` before JAX 0.8. Each of those is resolved.
    """
    log: Watcher | None = None
    watchers: list[Watcher] = field(default_factory=list)
    """Each is called with the arguments, the keyword arguments and the result, so must be quick."""
    shortcut: Shortcut | None = None
    """Does all of that more quickly, for the calls that it accepts."""
    sites: dict[int, QueuedSite] = field(default_factory=dict)
    """Those whose calls need no more than a place in the queue, by their offset."""


@dataclass(slots=True)
class ResolvedCall:
    """The first fast-path hit of one executable of a jitted function. Only `hit` may be kept."""

    jitted: Any
    args: Any
    kwargs: Any
    result: Any
    params: dict[str, Any] | None
    """Those of its `jit` equation. None if JAX has evicted the jaxpr."""
    hit: Hit


@event
def resolved(callee: ResolvedCall, /) -> None:
    """An executable has had its first fast-path hit of the recording."""


class HitsBySignature:
    """Those of one jitted function, by the signature of a call."""

    def __init__(self, jitted: Any) -> None:
        self.signature = fastpath.signer_of(jitted)
        self.known: dict[Hashable, tuple[Any, Hit]] = {}
        """Each with the configuration that it was last seen under."""

    def shortcut(self, args: Any, kwargs: Any, result: Any, caller: FrameType) -> bool:
        seen_in, hit = self.known.get(self.signature(args, kwargs), UNKNOWN)
        shortcut = hit.shortcut if seen_in == fastpath.context() else None
        return shortcut is not None and shortcut(args, kwargs, result, caller)


UNKNOWN = None, Hit()
