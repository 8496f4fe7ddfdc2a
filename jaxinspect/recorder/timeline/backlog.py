"""How far the device is behind the host, asked of the latest results without waiting for them."""

from collections.abc import Sequence
from enum import IntEnum
from typing import Any

from ...runtime import arrays
from ..call_buffer import CallBuffer
from ..entries import strong
from ..held_calls import CallEntry

_MOST_ASKED = 8


class Backlog(IntEnum):
    """How many of the operations that the host has sent are unfinished."""

    DONATED = -2
    """The call that is being sent has taken the results that would tell."""
    UNKNOWN = -1
    NONE = 0
    ONE = 1
    MORE = 2


def backlog_of(call_buffer: CallBuffer) -> Backlog:
    latest: list[Sequence[Any]] = []
    for item in call_buffer.window.items[-2:]:
        is_call = isinstance(item, CallEntry)
        latest += [x.results for x in ([item] if is_call else item.operations[-2:])]  # type: ignore[union-attr, misc]
    latest += call_buffer.tiny.latest_results(2)
    backlog = _state_of(latest[-1]) if latest else Backlog.UNKNOWN
    if backlog is Backlog.ONE and len(latest) > 1 and _state_of(latest[-2]) is not Backlog.NONE:
        return Backlog.MORE
    return backlog


def _state_of(results: Sequence[Any]) -> Backlog:
    state = Backlog.UNKNOWN
    for result in map(strong, results[: -_MOST_ASKED - 1 : -1]):
        if arrays.is_device_array(result):
            try:
                return Backlog.NONE if arrays.data_of(result).is_ready() else Backlog.ONE
            except RuntimeError:
                state = Backlog.DONATED
    return state
