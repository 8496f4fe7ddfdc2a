"""Reads reference counts, which is quicker than asking weak references or the garbage collector."""

import operator
import sys
from itertools import repeat
from typing import Any

[_OWN] = map(sys.getrefcount, [object()])


def reference_counts(objects: list[Any]) -> list[int]:
    """The references to each object, but for the one from this list."""
    return [count - _OWN for count in map(sys.getrefcount, objects)]


def are_referred_to(objects: list[Any]) -> list[bool]:
    """Whether each object has a reference besides the one from this list."""
    return [*map(operator.gt, map(sys.getrefcount, objects), repeat(_OWN))]
