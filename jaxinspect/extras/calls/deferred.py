"""`Deferred`: a value that is computed when first needed."""

import threading
import time
from collections.abc import Callable
from typing import Any, Generic, TypeVar

from ...hooks import hub
from ...hooks.memos import NOT_KEPT, Use
from ...pysource.functions import name_of
from ...pysource.sites import at_user
from ...recorder.short_repr import brief_of
from ...runtime.contents import holds_tracer

T = TypeVar("T")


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
        if hub.listeners():
            use = Use("deferred", self, entry, is_hit, value=value, name=self._name, **facts)
            hub.emit("memo_used", use)

    def __getstate__(self) -> dict[str, Any]:
        """A lock cannot be copied, and `snapshot` copies what holds a `Deferred`."""
        return {name: value for name, value in vars(self).items() if name != "_lock"}

    def __setstate__(self, state: dict[str, Any]) -> None:
        vars(self).update(state, _lock=threading.RLock())

    def __repr__(self) -> str:
        return f"<Deferred {self._name}: {'computed' if self._compute is None else 'pending'}>"
