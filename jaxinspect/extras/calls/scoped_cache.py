"""`ScopedCache`: memoises values that may hold tracers."""

import functools
import numbers
import operator
import threading
import time
import weakref
from collections import OrderedDict
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, TypeVar, cast

import jax
import numpy as np

from ...hooks import hub
from ...hooks.memos import Use
from ...pysource.sites import at_user
from ...recorder.short_repr import brief_of
from ...render.units import count
from ...runtime.contents import holds_tracer
from .fingerprints import Fingerprint, take_fingerprint
from .trace_storage import current_locker

T = TypeVar("T")
_OPTIONS = (
    "jax_enable_x64",
    "jax_default_matmul_precision",
    "jax_default_prng_impl",
    "jax_threefry_partitionable",
)
"""Under another value of any of these, the same code gives other numbers."""
_NO_TRACE = "it holds a tracer, and there is no trace here that could own it"


@dataclass(eq=False)
class _Entry:
    value: Any
    holds_tracer: bool


class _Shelf:
    """The entries of one scope, the least recently used first."""

    def __init__(self) -> None:
        self.entries = OrderedDict[Fingerprint, _Entry]()


class _Thread(threading.local):
    computing = 0


_thread = _Thread()


class ScopedCache:
    """A cache that is safe to use inside `jit`, `grad`, `vmap` and the like.

        bases = jaxinspect.ScopedCache("bases")

        def basis(frequency):
            return bases.get(frequency, lambda: diagonalise(frequency))

    A concrete entry is reused anywhere. One whose key or value holds a tracer is reused only in
    the very trace that made it, and dies with that trace. Each trace keeps `max_entries`, and so
    does the concrete part; the least recently used go first.
    """

    def __init__(self, name: str, *, max_entries: int = 1024) -> None:
        if not isinstance(name, str) or not name:
            raise TypeError(
                f"{at_user()}ScopedCache got the name {name!r}. Pass a string, such as 'bases'."
            )
        if not isinstance(max_entries, int | numbers.Integral) or max_entries < 1:
            raise ValueError(
                f"{at_user()}ScopedCache({name!r}) got max_entries={max_entries!r}. Pass a whole "
                "number, 1 or more."
            )
        self.name = name
        self._max_entries = max_entries
        self._caller = f"ScopedCache({name!r}).get"
        self._lock = threading.RLock()
        self._concrete = _Shelf()
        self._shelves = weakref.WeakSet([self._concrete])
        self._under_way: dict[Fingerprint, threading.Event] = {}

    def get(self, key: Any, compute: Callable[[], T]) -> T:
        """The value for `key`, from `compute()` if there is none that may be used here."""
        if not callable(compute):
            raise TypeError(
                f"{at_user()}{self._caller} got {brief_of(compute)} as `compute`. Pass a "
                "function of no arguments, such as `lambda: build(key)`."
            )
        mark = take_fingerprint(key, self._caller, "key")
        mark = Fingerprint((mark, *[getattr(jax.config, x) for x in _OPTIONS]), mark.holds_tracer)
        done = threading.Event()
        with self._lock:
            entry = self._find(mark)
            first = done if entry else self._under_way.setdefault(mark, done)
        # A thread that is computing never waits, so no two can wait for each other.
        if first is not done and not _thread.computing:
            first.wait()
            with self._lock:
                entry = self._find(mark)
        if entry:
            self._report(entry, key, mark, is_hit=True)
            return cast(T, entry.value)
        try:
            return cast(T, self._fill(key, mark, compute).value)
        finally:
            if first is done:
                del self._under_way[mark]
                done.set()

    def _find(self, mark: Fingerprint) -> _Entry | None:
        locker = current_locker()
        for shelf in (self._concrete, locker and locker.contents.get(self)):
            if shelf and (entry := shelf.entries.get(mark)):
                shelf.entries.move_to_end(mark)
                return entry
        return None

    def _fill(self, key: Any, mark: Fingerprint, compute: Callable[[], Any]) -> _Entry:
        start = time.perf_counter()
        _thread.computing += 1
        try:
            value = _protected(compute())
        finally:
            _thread.computing -= 1
        seconds = time.perf_counter() - start
        entry = _Entry(value, mark.holds_tracer or holds_tracer(value))
        with self._lock:
            shelf = self._shelf_of_trace() if entry.holds_tracer else self._concrete
            if shelf:
                entry = shelf.entries.setdefault(mark, entry)
                if len(shelf.entries) > self._max_entries:
                    shelf.entries.popitem(last=False)
        self._report(entry, key, mark, seconds=seconds, refusal="" if shelf else _NO_TRACE)
        return entry

    def _shelf_of_trace(self) -> _Shelf | None:
        if (locker := current_locker(create=True)) is None:
            return None
        shelf: _Shelf = locker.contents.setdefault(self, _Shelf())
        self._shelves.add(shelf)
        return shelf

    def _report(
        self, entry: _Entry, key: Any, mark: Fingerprint, is_hit: bool = False, **facts: Any
    ) -> None:
        if hub.listeners():
            use = Use(self.name, self, entry, is_hit, key, hash(mark), entry.value, **facts)
            use.holds_tracer, use.is_key_traced = entry.holds_tracer, mark.holds_tracer
            hub.emit("memo_used", use)

    def clear(self) -> None:
        """Drop every entry, those of open traces too."""
        with self._lock:
            for shelf in self._shelves:
                shelf.entries.clear()

    def __len__(self) -> int:
        with self._lock:
            return sum(len(shelf.entries) for shelf in self._shelves)

    def __bool__(self) -> bool:
        return True  # So that `cache or ScopedCache(...)` keeps an empty one.

    def __reduce__(self) -> tuple[Any, ...]:
        """A copy starts empty."""
        return functools.partial(ScopedCache, max_entries=self._max_entries), (self.name,)

    def __repr__(self) -> str:
        return f"<ScopedCache {self.name!r}: {count(len(self), 'entry', 'entries')}>"


def _protected(value: Any, depth: int = 8) -> Any:
    """With read-only copies of its NumPy arrays, so that no caller changes what the next gets."""
    if type(value) is np.ndarray and value.flags.writeable:
        value = value.copy("K")
        value.flags.writeable = False
        return value
    is_named = isinstance(value, tuple) and hasattr(value, "_make")
    if not (depth and (is_named or type(value) in (tuple, list, dict))):
        return value
    items = list(value.values() if type(value) is dict else value)
    copies = [_protected(item, depth - 1) for item in items]
    if all(map(operator.is_, items, copies)):
        return value
    if type(value) is dict:
        return dict(zip(value, copies, strict=True))
    return value._make(copies) if is_named else type(value)(copies)
