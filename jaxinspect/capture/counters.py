"""Follows a donated step counter on the host, since each copy of it would hold up the next step."""

import weakref
from collections.abc import Callable, Sequence
from contextlib import suppress
from typing import Any

import numpy as np

from ..jaxpr.counters import Formula
from ..runtime import arrays


class StepCounter:
    """One result of a function, which it computes from one argument alone."""

    def __init__(self, formula: Formula) -> None:
        self._formula = formula
        self._state: tuple[Callable[[], Any], Any, int] = type(None), None, 0
        """The latest result, the value of an earlier one, and how many calls lie between them."""

    def readable(self, args: Sequence[Any], result: Any) -> Any:
        """What a donation leaves of the result: a copy, until one has arrived to count on from."""
        assert self._formula.argument is not None
        latest, start, calls = self._state
        is_next = start is not None and latest() is args[self._formula.argument]
        if not is_next or (known := _if_ready(start)) is None:
            [copy] = arrays.device_copies([result])
            start, calls = (start, calls + 1) if is_next else (copy, 0)
            self._state = weakref.ref(result), start, calls
            return copy
        value = int(known)
        for _ in range(calls + 1):
            value = self._formula.of(value)
        self._state = weakref.ref(result), (counted := np.array(value, known.dtype)), 0
        return counted


def _if_ready(array: Any) -> Any | None:
    if type(array) is np.ndarray:
        return array
    with suppress(RuntimeError):  # Its computation failed.
        return arrays.host_view(array) if array.is_ready() else None
    return None
