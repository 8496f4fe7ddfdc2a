"""Reads reference counts, which is quicker than asking weak references or the garbage collector."""

import sys
from typing import Any

import numpy as np

[_OWN] = map(sys.getrefcount, [object()])


def reference_counts(objects: list[Any]) -> list[int]:
    """The references to each object, but for the one from this list."""
    return [count - _OWN for count in map(sys.getrefcount, objects)]


def places_referred_to(objects: list[Any]) -> list[int]:
    """The places of the objects that have a reference besides the one from this list."""
    counts = np.fromiter(map(sys.getrefcount, objects), np.int64, len(objects))
    places: list[int] = np.flatnonzero(counts > _OWN).tolist()
    return places
