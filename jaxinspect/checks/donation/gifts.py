"""Remembers which call donated which array, for as long as someone holds the array."""

import sys
import weakref
from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass
from itertools import compress
from types import CodeType, FrameType
from typing import Any

import jax

from ...pysource.frames import Owner, owner_of

_MOST_GIFTS = 512
_FIRST_GIFTS = 32


@dataclass(slots=True)
class Donor:
    """A jitted function that donates, at one signature."""

    name: str
    mask: Sequence[bool]
    paths: list[str]
    """Of the donated arrays."""


Gift = tuple[Donor, list[weakref.ref[Any]], CodeType, int]
"""One call: what it took, and the user's code and offset that made it."""
_gifts: list[Gift] = []
"""Shared by all recordings, since one cell may donate what a later one uses."""


def note(donor: Donor, leaves: Sequence[Any]) -> None:
    """This runs on every call that donates."""
    try:
        arrays = [*map(weakref.ref, compress(leaves, donor.mask))]
    except TypeError:  # A scalar, which has no buffer to lose.
        given = compress(leaves, donor.mask)
        arrays = [weakref.ref(x if isinstance(x, jax.Array) else Donor) for x in given]
    frame: FrameType | None = sys._getframe(4)
    while frame and owner_of(frame.f_code.co_filename) is not Owner.USER:
        frame = frame.f_back
    if frame:
        _gifts.append((donor, arrays, frame.f_code, frame.f_lasti))
    if len(_gifts) > _MOST_GIFTS:
        _thin_out()


def _thin_out() -> None:
    """Keep each function's first calls, whose arguments may still have a name, and the last."""
    held = [x for x in _gifts if any(ref() is not None for ref in x[1])]
    seen, latest = Counter[int](), _MOST_GIFTS // 8
    firsts = []
    for gift in held[:-latest]:
        seen[id(gift[0])] += 1
        firsts += [gift] if seen[id(gift[0])] <= _FIRST_GIFTS else []
    _gifts[:] = firsts[-_MOST_GIFTS // 2 :] + held[-latest:]


def is_deleted(value: Any) -> bool:
    is_array = isinstance(value, jax.Array) and not isinstance(value, jax.core.Tracer)
    return is_array and bool(value.is_deleted())


def find(suspects: Sequence[Any]) -> tuple[Gift, str, Any] | None:
    """The call that took one of these arrays, the path by which it took it, and the array.

    With no suspects, it is the latest call to have deleted an array that is still held.
    """
    taken = [
        (gift, path, array)
        for gift in reversed(_gifts)
        for path, ref in zip(gift[0].paths, gift[1], strict=False)
        if is_deleted(array := ref())
    ]
    matches = (x for suspect in suspects for x in taken if x[2] is suspect)
    return next(matches if suspects else iter(taken), None)
