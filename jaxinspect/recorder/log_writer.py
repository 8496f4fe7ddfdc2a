"""Appends to the log of one recording, within the limits on its size."""

import itertools
import time
from dataclasses import dataclass
from typing import Any

from ..model import CacheEntry, Key, Location, Log, Trace
from ..pysource.sites import Sites


@dataclass(frozen=True)
class Limits:
    traces: int = 10_000
    """Also the limit on cache entries, on callbacks, and on JAX's own traces and entries."""
    equations: int = 500_000
    kept_bytes: int = 256 * 2**20
    """Of all that a recording keeps alive. Half is for checkpoints and inputs."""
    disk_bytes: int = 16 * 2**30
    eager_graphs: int = 3
    """Of a transformation that runs outside jit again and again, with the same types."""
    samples: int = 5_000
    """Over all callbacks. Past it, only calls that raise are sampled."""

    @property
    def constant_bytes(self) -> int:
        """Past this many bytes held by jaxprs, graphs are built at once and the jaxprs let go."""
        return self.kept_bytes // 16


class LogWriter:
    def __init__(self, log: Log, limits: Limits) -> None:
        self.log = log
        self.limits = limits
        self.sites = Sites()
        self._began = time.perf_counter()
        self._ids = {
            kind: (itertools.count(), itertools.count(-1, -1)) for kind in ("trace", "entry")
        }

    def now(self) -> float:
        return time.perf_counter() - self._began

    def has_room(self, items: list[Any], what: str) -> bool:
        """Whether the list may grow. If not, count one more of `what` as dropped."""
        if len(items) < self.limits.traces:
            return True
        self.log.dropped[what] += 1
        return False

    def add_trace(self, name: str, kind: str, parent: Trace | None, is_users: bool) -> Trace | None:
        """Add a trace. The ids of the user's count up from 0, and internal ones down from -1."""
        items = self.log.traces if is_users else self.log.internal_traces
        if not self.has_room(items, "traces" if is_users else "internal traces"):
            return None
        number = next(self._ids["trace"][not is_users])
        trace = Trace(number, name, kind, parent, self.sites.here(), start=self.now())
        items.append(trace)
        return trace

    def adopt(self, trace: Trace) -> bool:
        """Move an internal trace to the user's, if there is room."""
        if not self.has_room(self.log.traces, "traces"):
            return False
        self.log.internal_traces.remove(trace)
        trace.id = next(self._ids["trace"][0])
        self.log.traces.insert(len(self.log.traces) - len(self.traces_since(trace)), trace)
        return True

    def traces_since(self, trace: Trace) -> list[Trace]:
        """The user's traces that began after this one, latest first."""
        return [*itertools.takewhile(lambda x: x.start >= trace.start, reversed(self.log.traces))]

    def add_entry(
        self,
        cache: str,
        name: str,
        key: Key,
        trace: Trace | None,
        is_users: bool,
        at: Location | None = None,
    ) -> CacheEntry:
        """Add a cache entry. Past the limit it is only returned, so that its hits still count."""
        items = self.log.cache_entries if is_users else self.log.internal_cache_entries
        number = next(self._ids["entry"][not is_users])
        entry = CacheEntry(
            number, cache, name, key, trace, at or self.sites.here(), start=self.now()
        )
        if self.has_room(items, "cache entries" if is_users else "internal cache entries"):
            items.append(entry)
        return entry
