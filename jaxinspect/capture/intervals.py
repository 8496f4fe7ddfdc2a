"""How the call log is divided: into pages for storage, and into intervals between checkpoints."""

import bisect
import operator
import pickle
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any

import numpy as np

from .numbers import Numbers, numbers, pack, unpack
from .snapshots import Snapshot
from .store import Blob

Saved = Snapshot | int | float | complex
"""A Python scalar is saved as it is."""


@dataclass(slots=True)
class PageContents:
    """Each result is numbered upward from 0, and each array from outside downward from -1."""

    kernels: Numbers = field(default_factory=numbers)
    """For each operation, the number of its kernel."""
    arguments: Numbers = field(default_factory=numbers)
    """The numbers of all their arguments, one operation after another."""
    inputs: dict[int, Saved] = field(default_factory=dict)


class Page:
    __slots__ = ("_blob", "_large", "_types", "first_operation", "first_value", "open")

    def __init__(self, first_operation: int, first_value: int) -> None:
        self.first_operation, self.first_value = first_operation, first_value
        self.open: PageContents | None = PageContents()
        self._blob: Blob | None = None
        self._types: list[Any] = []
        self._large: dict[int, Saved] = {}

    def close(self, put: Callable[[np.ndarray], Blob | None]) -> None:
        """Move the contents to the store. Where that has no room, they are lost."""
        assert self.open
        types: dict[Any, int] = {}
        small: dict[int, Any] = {}
        for number, saved in self.open.inputs.items():
            if not isinstance(saved, Snapshot):
                small[number] = saved
            elif saved.is_inline:
                small[number] = types.setdefault(saved.type, len(types)), saved.blocks
            else:
                self._large[number] = saved
        parts = pack(self.open.kernels), pack(self.open.arguments), small
        self._blob = put(np.frombuffer(pickle.dumps(parts), np.uint8))
        self._types, self.open = [*types], None

    def read(self) -> PageContents | None:
        if self.open or self._blob is None:
            return self.open
        kernels, arguments, small = pickle.loads(self._blob.read().data)
        inputs = {
            number: Snapshot(self._types[saved[0]], saved[1]) if type(saved) is tuple else saved
            for number, saved in small.items()
        }
        return PageContents(unpack(kernels), unpack(arguments), inputs | self._large)


MOST_CHECKPOINTS = 16
_FIRST_PROTECTED, _LAST_PROTECTED = 2, 4


@dataclass(eq=False)
class Interval:
    first_operation: int
    first_value: int
    pages: list[Page] = field(default_factory=list)
    """Empty once the interval has been evicted."""
    checkpoint: dict[int, Saved] = field(default_factory=dict)
    """By number, the earlier values that it uses."""
    callback_results: list[Any] = field(default_factory=list)
    """Kept alive here, since `CallbackResults` refers to them weakly."""
    first_shared: int = 0
    """How many operations that other ranks share came before it."""

    @property
    def checkpoint_bytes(self) -> int:
        """Without arrays from outside, which are stored once for all intervals."""
        made = (saved for number, saved in self.checkpoint.items() if number >= 0)
        return sum(saved.nbytes for saved in made if isinstance(saved, Snapshot))

    def clear(self) -> None:
        self.pages, self.checkpoint, self.callback_results = [], {}, []


class Intervals(list[Interval]):
    """The intervals in order. The last two are never evicted: they may hold an unseen NaN."""

    def __init__(self) -> None:
        super().__init__([Interval(0, 0, [Page(0, 0)])])
        self.protected: list[Interval] = []

    def position_of(self, index: int) -> int:
        """The position of the interval that holds an operation."""
        return bisect.bisect(self, index, key=operator.attrgetter("first_operation")) - 1

    def protect(self, index: int) -> None:
        """Exempt an operation's interval, and the one before it, from merging and eviction.

        A run may skip many bad steps on purpose, so only the first and the latest stay protected.
        """
        position = self.position_of(index)
        fresh = self[max(position - 1, 0) : position + 1]
        self.protected += [x for x in fresh if x not in self.protected]
        del self.protected[_FIRST_PROTECTED:-_LAST_PROTECTED]

    def merge(self) -> bool:
        """Drop the checkpoint that is closest to its neighbours. Every step stays replayable."""
        choices = [
            n
            for n in range(1, len(self) - 2)
            if all(x.pages and x not in self.protected for x in self[n - 1 : n + 1])
        ]
        if not choices:
            return False
        n = min(choices, key=lambda n: self[n + 1].first_operation - self[n - 1].first_operation)
        earlier, later = self[n - 1], self.pop(n)
        earlier.pages += later.pages
        earlier.callback_results += later.callback_results
        for number, saved in later.checkpoint.items():
            if number < earlier.first_value:
                earlier.checkpoint.setdefault(number, saved)
        later.clear()
        return True

    def drop_oldest(self) -> bool:
        """Evict the oldest unprotected interval. It stays, empty, to mark the gap."""
        for n, interval in enumerate(self[:-2]):
            if interval.pages and interval not in self.protected:
                interval.clear()
                if n and not self[n - 1].pages:
                    del self[n]
                return True
        return False
