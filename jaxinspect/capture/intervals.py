"""The stretches of the log between checkpoints, and which of them give way when room runs out."""

import bisect
import operator
from dataclasses import dataclass, field
from typing import Any

from .pages import Page, Saved
from .snapshots import Snapshot

MOST_CHECKPOINTS = 16
_FIRST_PROTECTED, _LAST_PROTECTED = 2, 4


@dataclass(eq=False)
class Interval:
    first_operation: int
    first_value: int
    pages: list[Page] = field(default_factory=list)
    """Empty once it has been dropped."""
    checkpoint: dict[int, Saved] = field(default_factory=dict)
    """By number, the earlier values that it uses."""
    callback_results: list[Any] = field(default_factory=list)
    """It keeps these alive, for those who refer to them weakly."""

    @property
    def checkpoint_bytes(self) -> int:
        """Without arrays from outside, which are stored once for all intervals."""
        made = (saved for number, saved in self.checkpoint.items() if number >= 0)
        return sum(saved.nbytes for saved in made if isinstance(saved, Snapshot))

    def clear(self) -> None:
        self.pages, self.checkpoint, self.callback_results = [], {}, []


class Intervals(list[Interval]):
    """In order. The last two always stay, since a NaN in them may not have been seen yet."""

    def __init__(self) -> None:
        super().__init__([Interval(0, 0, [Page(0, 0)])])
        self.protected: list[Interval] = []

    def position_of(self, index: int) -> int:
        """That of the latest interval that begins at or before an operation."""
        return bisect.bisect(self, index, key=operator.attrgetter("first_operation")) - 1

    def protect(self, index: int) -> None:
        """Keep an operation in quick reach, with those that led to it.

        A run may skip many bad steps on purpose, so only the first and the latest stay protected.
        """
        position = self.position_of(index)
        fresh = self[max(position - 1, 0) : position + 1]
        self.protected += [x for x in fresh if x not in self.protected]
        del self.protected[_FIRST_PROTECTED:-_LAST_PROTECTED]

    def merge(self) -> bool:
        """Give up the checkpoint that is closest to its neighbours. Every step stays in reach."""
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
        """Its steps go out of reach. It stays, empty, to mark the gap."""
        for n, interval in enumerate(self[:-2]):
            if interval.pages and interval not in self.protected:
                interval.clear()
                if n and not self[n - 1].pages:
                    del self[n]
                return True
        return False
