"""Remembers which call donated which array, for as long as someone holds the array."""

import sys
import weakref
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from types import CodeType
from typing import Any

from ...compat.frames import Owner, outward, owner_of

_MOST_GIFTS = 256


@dataclass(slots=True)
class Donor:
    """A jitted function that donates, at one signature."""

    name: str
    mask: Sequence[bool]
    paths: list[str]
    """Of the donated arrays."""


@dataclass(slots=True)
class Gift:
    """One call, by the user's code and offset."""

    donor: Donor
    arrays: list[weakref.ref[Any] | None]
    code: CodeType
    offset: int


_gifts: list[Gift] = []
"""Shared by all recordings, since one cell may donate what a later one uses."""


def note(donor: Donor, given: Iterable[Any]) -> None:
    arrays = [weakref.ref(x) if hasattr(x, "is_deleted") else None for x in given]
    for frame in outward(sys._getframe(3)):
        if owner_of(frame.f_code.co_filename) is Owner.USER:
            _gifts.append(Gift(donor, arrays, frame.f_code, frame.f_lasti))
            break
    if len(_gifts) > _MOST_GIFTS:
        held = [gift for gift in _gifts if any(ref and ref() is not None for ref in gift.arrays)]
        keep = _MOST_GIFTS // 4
        _gifts[:] = held if len(held) <= 2 * keep else held[:keep] + held[-keep:]


def is_deleted(value: Any) -> bool:
    return (
        hasattr(type(value), "is_deleted") and not hasattr(value, "_trace") and value.is_deleted()
    )


def find(suspects: Sequence[Any]) -> tuple[Gift, str, Any] | None:
    """The call that took one of these arrays, and the path by which it took it.

    With no suspects, it is the latest call to have deleted an array that is still held.
    """
    taken = [
        (gift, path, array)
        for gift in reversed(_gifts)
        for path, ref in zip(gift.donor.paths, gift.arrays, strict=False)
        if ref and is_deleted(array := ref())
    ]
    return next((x for y in suspects for x in taken if x[2] is y), None) or (
        taken[0] if taken and not suspects else None
    )
