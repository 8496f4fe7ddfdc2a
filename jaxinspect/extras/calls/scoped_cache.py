"""`ScopedCache` and `Deferred`: caches that never let a tracer outlive its trace."""

import functools
import numbers
import operator
import threading
import time
import weakref
from collections import OrderedDict
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, Generic, TypeVar, cast

import jax
import numpy as np

from ...hooks import events
from ...hooks.memos import NOT_KEPT, MemoLookup, memo_used
from ...pysource.functions import name_of
from ...pysource.sites import at_user
from ...recorder.short_repr import brief_of
from ...render.units import count
from ...runtime.contents import holds_tracer
from .fingerprints import Fingerprint, take_fingerprint
from .trace_storage import current_storage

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
class _CachedValue:
    value: Any
    holds_tracer: bool


class _Entries:
    """The entries of one trace, or the concrete ones. The least recently used comes first."""

    def __init__(self) -> None:
        self.entries = OrderedDict[Fingerprint, _CachedValue]()


class _ComputeDepth(threading.local):
    computing = 0


_thread = _ComputeDepth()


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
        self._concrete = _Entries()
        self._stores = weakref.WeakSet([self._concrete])
        self._in_progress: dict[Fingerprint, threading.Event] = {}

    def get(self, key: Any, compute: Callable[[], T]) -> T:
        """The value for `key`, from `compute()` if there is none that may be used here."""
        if not callable(compute):
            raise TypeError(
                f"{at_user()}{self._caller} got {brief_of(compute)} as `compute`. Pass a "
                "function of no arguments, such as `lambda: build(key)`."
            )
        lookup = take_fingerprint(key, self._caller, "key")
        lookup = Fingerprint(
            (lookup, *[getattr(jax.config, x) for x in _OPTIONS]), lookup.holds_tracer
        )
        done = threading.Event()
        with self._lock:
            entry = self._find(lookup)
            first = done if entry else self._in_progress.setdefault(lookup, done)
        # A thread that is computing never waits, so no two can wait for each other.
        if first is not done and not _thread.computing:
            first.wait()
            with self._lock:
                entry = self._find(lookup)
        if entry:
            self._report(entry, key, lookup, is_hit=True)
            return cast(T, entry.value)
        try:
            return cast(T, self._fill(key, lookup, compute).value)
        finally:
            if first is done:
                del self._in_progress[lookup]
                done.set()

    def _find(self, lookup: Fingerprint) -> _CachedValue | None:
        storage = current_storage()
        for store in (self._concrete, storage and storage.contents.get(self)):
            if store and (entry := store.entries.get(lookup)):
                store.entries.move_to_end(lookup)
                return entry
        return None

    def _fill(self, key: Any, lookup: Fingerprint, compute: Callable[[], Any]) -> _CachedValue:
        start = time.perf_counter()
        _thread.computing += 1
        try:
            value = _read_only(compute())
        finally:
            _thread.computing -= 1
        seconds = time.perf_counter() - start
        entry = _CachedValue(value, lookup.holds_tracer or holds_tracer(value))
        with self._lock:
            store = self._store_of_trace() if entry.holds_tracer else self._concrete
            if store:
                entry = store.entries.setdefault(lookup, entry)
                if len(store.entries) > self._max_entries:
                    store.entries.popitem(last=False)
        self._report(entry, key, lookup, seconds=seconds, refusal="" if store else _NO_TRACE)
        return entry

    def _store_of_trace(self) -> _Entries | None:
        if (storage := current_storage(create=True)) is None:
            return None
        store: _Entries = storage.contents.setdefault(self, _Entries())
        self._stores.add(store)
        return store

    def _report(
        self, entry: _CachedValue, key: Any, lookup: Fingerprint, is_hit: bool = False, **facts: Any
    ) -> None:
        if events.listeners():
            use = MemoLookup(
                self.name, self, entry, is_hit, key, hash(lookup), entry.value, **facts
            )
            use.holds_tracer, use.is_key_traced = entry.holds_tracer, lookup.holds_tracer
            memo_used.emit(use)

    def clear(self) -> None:
        """Drop every entry, those of open traces too."""
        with self._lock:
            for store in self._stores:
                store.entries.clear()

    def __len__(self) -> int:
        with self._lock:
            return sum(len(store.entries) for store in self._stores)

    def __bool__(self) -> bool:
        return True  # So that `cache or ScopedCache(...)` keeps an empty one.

    def __reduce__(self) -> tuple[Any, ...]:
        """A copy starts empty."""
        return functools.partial(ScopedCache, max_entries=self._max_entries), (self.name,)

    def __repr__(self) -> str:
        return f"<ScopedCache {self.name!r}: {count(len(self), 'entry', 'entries')}>"


def _read_only(value: Any, depth: int = 8) -> Any:
    """Replace NumPy arrays by read-only copies, so that no caller can mutate a cached value."""
    if type(value) is np.ndarray and value.flags.writeable:
        value = value.copy("K")
        value.flags.writeable = False
        return value
    is_named = isinstance(value, tuple) and hasattr(value, "_make")
    if not (depth and (is_named or type(value) in (tuple, list, dict))):
        return value
    items = list(value.values() if type(value) is dict else value)
    copies = [_read_only(item, depth - 1) for item in items]
    if all(map(operator.is_, items, copies)):
        return value
    if type(value) is dict:
        return dict(zip(value, copies, strict=True))
    return value._make(copies) if is_named else type(value)(copies)


class Deferred(Generic[T]):
    """Calls `compute()` on first use, and keeps the result only if it is concrete.

        condition = jaxinspect.Deferred(lambda: jnp.linalg.cond(matrix))
        condition()

    Inside `jit` the result is a tracer, which would be of no use to a later caller. It is returned
    but not kept, and the next call computes again.
    """

    def __init__(self, compute: Callable[[], T]) -> None:
        if not callable(compute):
            raise TypeError(
                f"{at_user()}Deferred got {brief_of(compute)}. Pass a function of no "
                "arguments, such as `lambda: solve(system)`."
            )
        self._compute: Callable[[], T] | None = compute
        self._name = name_of(compute)
        self._lock = threading.RLock()
        self._value: T

    def __call__(self) -> T:
        with self._lock:
            if self._compute is None:
                self._report(self, True, self._value)
                return self._value
            start = time.perf_counter()
            value = self._compute()
            seconds = time.perf_counter() - start
            if holds_tracer(value):
                self._report(
                    None, False, value, seconds=seconds, holds_tracer=True, refusal=NOT_KEPT
                )
            else:
                self._value, self._compute = value, None  # Its closure may be large.
                self._report(self, False, value, seconds=seconds)
            return value

    def _report(self, entry: object, is_hit: bool, value: T, **facts: Any) -> None:
        if events.listeners():
            use = MemoLookup("deferred", self, entry, is_hit, value=value, name=self._name, **facts)
            memo_used.emit(use)

    def __getstate__(self) -> dict[str, Any]:
        """A lock cannot be copied, and `snapshot` copies what holds a `Deferred`."""
        return {name: value for name, value in vars(self).items() if name != "_lock"}

    def __setstate__(self, state: dict[str, Any]) -> None:
        vars(self).update(state, _lock=threading.RLock())

    def __repr__(self) -> str:
        return f"<Deferred {self._name}: {'computed' if self._compute is None else 'pending'}>"
