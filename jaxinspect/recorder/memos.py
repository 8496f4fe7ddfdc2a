"""Records caches of values, such as a `ScopedCache`, and says why a lookup was refused."""

import itertools
import threading
import weakref
from collections.abc import Hashable
from dataclasses import dataclass
from typing import Literal

from ..hooks import active_traces
from ..hooks.active_traces import ActiveTrace
from ..hooks.events import handles
from ..hooks.memos import MemoLookup, memo_used
from ..model import CacheEntry, Key, Trace
from .identity import IdentityMap
from .log_writer import LogWriter
from .short_repr import brief_of
from .traces import Traces


@dataclass
class _EarlierEntry:
    """A cache entry, and the trace that it was made in."""

    entry: CacheEntry
    key_hash: int
    active: "weakref.ref[ActiveTrace] | None"
    thread: int
    is_users: bool
    """Whether that is the trace of the entry, and not one of a library's inside it."""


class Memos:
    def __init__(self, writer: LogWriter, traces: Traces) -> None:
        self._writer, self._traces = writer, traces
        self._entries = IdentityMap[CacheEntry]()
        self._owners = IdentityMap[int]()
        self._count = itertools.count()
        self._earlier: dict[Hashable, _EarlierEntry] = {}
        """By cache and key. Tracers differ each time, so also by cache and the text of the key."""
        self._refused: dict[Hashable, CacheEntry] = {}

    @handles(memo_used)
    def on_memo_used(self, use: MemoLookup) -> None:
        if use.is_hit and (entry := self._entries.get(use.entry)):
            entry.hits += 1
            return
        name, trace = use.name or brief_of(use.key), self._traces.current()
        refusal = use.cache, name, trace, use.refusal, self._writer.sites.here()
        if use.refusal and (entry := self._refused.get(refusal)):
            entry.misses += 1
            entry.seconds += use.seconds
            return
        entry = self._add(use, name, trace)
        if len(self._writer.log.cache_entries) >= self._writer.limits.traces:
            return
        if use.refusal:
            entry.miss_reason, self._refused[refusal] = use.refusal, entry
        else:
            self._entries[use.entry] = entry
            self._compare(use, entry)

    def _add(self, use: MemoLookup, name: str, trace: Trace | None) -> CacheEntry:
        key = Key(static={} if use.key is None else {"key": brief_of(use.key, 400)})
        entry = self._writer.add_entry(use.cache, name, key, trace, is_users=True)
        entry.reuse, entry.warm, entry.hits = _reuse_of(use), use.is_hit, int(use.is_hit)
        entry.start, entry.seconds = entry.start - use.seconds, use.seconds
        entry.value = "" if use.value is None else brief_of(use.value, 400)
        if entry.warm and not use.holds_tracer:
            entry.trace = None
        return entry

    def _compare(self, use: MemoLookup, entry: CacheEntry) -> None:
        owner = self._owners.setdefault(use.owner, self._count.__next__)
        exact, alike = (owner, use.key_hash), (owner, entry.name)
        earlier = self._earlier.get(exact)
        if earlier is None and use.is_key_traced:
            earlier = self._earlier.get(alike)
        if earlier and not entry.warm:
            entry.miss_reason, entry.previous = _why_refused(earlier, use), earlier.entry
        active = active_traces.current()
        reference, is_users = weakref.ref(active) if active else None, self._traces.is_users(active)
        made = _EarlierEntry(entry, use.key_hash, reference, threading.get_ident(), is_users)
        self._earlier[exact] = self._earlier[alike] = made

    def clear(self) -> None:
        self._entries.clear()
        self._owners.clear()


def _reuse_of(use: MemoLookup) -> Literal["anywhere", "trace", "never"]:
    return "never" if use.refusal else "trace" if use.holds_tracer else "anywhere"


def _why_refused(earlier: _EarlierEntry, use: MemoLookup) -> str:
    active, trace = earlier.active() if earlier.active else None, earlier.entry.trace
    if earlier.entry.reuse == "anywhere" or (active and active is active_traces.current()):
        if earlier.key_hash != use.key_hash:
            return "its key holds another tracer of the same type"
        return "its earlier entry was dropped, to make room or by `clear`"
    made = f"made in trace {trace.id}" if trace else "made in a trace that was not recorded"
    if trace and not earlier.is_users:
        made = f"made in a library's trace within trace {trace.id}"
    if active is None or not active.is_open:
        return f"{made}, which has ended"
    if earlier.thread != threading.get_ident():
        return f"{made}, which is on another thread"
    return f"{made}, which encloses this one"
