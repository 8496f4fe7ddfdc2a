"""The event that caches of values emit: jaxinspect's own, and those of adapted libraries."""

from dataclasses import dataclass
from typing import Any

from .events import event

NOT_KEPT = "its value holds a tracer, so it is computed again on each use"


@dataclass
class MemoLookup:
    """One lookup in a cache. It holds the key and the value, so it must not outlive the call."""

    cache: str
    owner: Any
    """The object that is the cache. Two caches can share a name."""
    entry: Any
    """Stands for the entry, and lives as long as it does. None if nothing is kept."""
    is_hit: bool
    key: Any = None
    key_hash: int = 0
    value: Any = None
    name: str = ""
    """What to call the entry. By default, its key."""
    holds_tracer: bool = False
    is_key_traced: bool = False
    seconds: float = 0.0
    refusal: str = ""
    """Why nothing is kept."""


@event
def memo_used(use: MemoLookup, /) -> None:
    """A cache of values has been looked up."""
