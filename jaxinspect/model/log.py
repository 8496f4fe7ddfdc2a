"""Everything that one recording saw."""

from collections import Counter
from dataclasses import dataclass, field
from typing import Any, TypeVar

from .contents import Contents
from .events import CacheEntry, Callback, Trace
from .findings import Finding
from .processes import Process
from .timings import Profile, Timing

Item = TypeVar("Item")

NEWER_SECTIONS = "sections"
"""The key in `Log.dropped` of the sections of a file that only a later release can read."""


@dataclass(eq=False, repr=False)
class Log:
    """The user's traces, cache entries and callbacks, with those of JAX and libraries set apart."""

    traces: list[Trace] = field(default_factory=list)
    cache_entries: list[CacheEntry] = field(default_factory=list)
    callbacks: list[Callback] = field(default_factory=list)
    internal_traces: list[Trace] = field(default_factory=list)
    internal_cache_entries: list[CacheEntry] = field(default_factory=list)
    dropped: Counter[str] = field(default_factory=Counter)
    """What went unrecorded past a limit, such as `{"traces": 120}`."""
    seconds: float = 0.0
    findings: list[Finding] = field(default_factory=list)
    is_diagnosed: bool = False
    """Whether `findings` has those that need a replay."""
    unchecked: dict[str, int] = field(default_factory=dict)
    """In how many calls something was not looked at, such as `{"the array results of": 298}`."""
    timings: list[Timing] = field(default_factory=list)
    profiles: list[Profile] = field(default_factory=list)
    contents: list[Contents] = field(default_factory=list)
    """Only in the log of a file that was saved with its arrays."""
    versions: dict[str, str] = field(default_factory=dict)
    """Of what it was recorded with, such as `{"jax": "0.10.2"}`."""
    has_source: bool = True
    """False for a copy that was made with `source=False`."""
    processes: list[Process] = field(default_factory=list)
    """Those of a job of several, by rank, or the only one if it had not ended well."""
    sections: dict[type, list[Any]] = field(default_factory=dict)
    """The data of optional views, by its class. `storage/sections.py` says how it is saved."""

    def section(self, kind: type[Item]) -> list[Item]:
        """The objects of this class that the log holds. Appending to the list adds one."""
        return self.sections.setdefault(kind, [])

    @property
    def is_empty(self) -> bool:
        held = self.traces or self.cache_entries or self.callbacks
        return not (held or self.internal_traces or self.internal_cache_entries or self.dropped)
