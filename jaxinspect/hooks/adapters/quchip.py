"""quchip: the fingerprints that key its caches, those that it refuses, and its deferred values."""

import functools
import sys
import threading
import time
from collections import OrderedDict
from types import FrameType, ModuleType
from typing import Any

from ...pysource.frames import locals_of
from ...pysource.functions import name_of
from ...runtime.contents import holds_tracer
from .. import events
from ..memos import NOT_KEPT, MemoLookup, memo_used

_MOST_KEYS = 10_000
_TRACED = "refused: it holds a tracer, so quchip goes without its cache here"


def recognises(module: ModuleType) -> bool:
    return f"{module.__name__}.utils.values" in sys.modules


def wrap_value_fingerprint(original: Any) -> Any:
    return _Fingerprints().watch(original)


class _FingerprintToken:
    """Stands for one fingerprint. The fingerprint itself holds the bytes of whole arrays."""


class _Fingerprints:
    def __init__(self) -> None:
        self._keys = OrderedDict[Any, _FingerprintToken]()
        self._thread = threading.local()

    def watch(self, original: Any) -> Any:
        @functools.wraps(original)
        def value_fingerprint(value: Any) -> Any:
            if getattr(self._thread, "is_inside", False):  # It calls itself for each part.
                return original(value)
            self._thread.is_inside, start = True, time.perf_counter()
            try:
                result = original(value)
            except ValueError as error:
                events.guarded(self._refused, value, error, sys._getframe(1))
                raise
            finally:
                self._thread.is_inside = False
            events.guarded(
                self._taken, value, result, sys._getframe(1), time.perf_counter() - start
            )
            return result

        return value_fingerprint

    def _taken(self, value: Any, result: Any, caller: FrameType, seconds: float) -> None:
        name = _subject(caller)
        # In CPython -1 and -2 have one hash, so the text counts too.
        mark = name, hash(result), hash(repr(result))
        is_hit = mark in self._keys
        key = self._keys.setdefault(mark, _FingerprintToken())
        if len(self._keys) > _MOST_KEYS:
            self._keys.popitem(last=False)
        use = MemoLookup("quchip", self, key, is_hit, value, hash(mark), name=name, seconds=seconds)
        memo_used.emit(use)

    def _refused(self, value: Any, error: ValueError, caller: FrameType) -> None:
        is_traced = holds_tracer(value)
        use = MemoLookup(
            "quchip", self, None, False, value, name=_subject(caller), holds_tracer=is_traced
        )
        use.refusal = _TRACED if is_traced else f"refused: {error}"
        memo_used.emit(use)


def _subject(caller: FrameType) -> str:
    """What is being keyed: a component, such as `Capacitive q_r`, else the function that asks."""
    variables = locals_of(caller)
    component = variables.get("component", variables.get("self"))
    label = getattr(component, "label", None)
    if isinstance(label, str):
        return f"{type(component).__name__} {label}"
    return caller.f_code.co_qualname.partition(".<locals>")[0]


def wrap_deferred_call(original: Any) -> Any:
    def __call__(deferred: Any) -> Any:
        is_hit, start = vars(deferred).get("_value") is not None, time.perf_counter()
        value = original(deferred)
        events.guarded(_report_deferred, deferred, value, is_hit, time.perf_counter() - start)
        return value

    return __call__


def _report_deferred(deferred: Any, value: Any, is_hit: bool, seconds: float) -> None:
    name = name_of(deferred.evaluate)
    if name == "<lambda>":
        name = getattr(deferred.evaluate, "__qualname__", name).partition(".<locals>")[0]
    use = MemoLookup("quchip.deferred", deferred, deferred, is_hit, value=value, name=name)
    use.seconds = 0.0 if is_hit else seconds
    if deferred._value is None and value is not None:
        use.holds_tracer, use.refusal = True, NOT_KEPT
    memo_used.emit(use)
