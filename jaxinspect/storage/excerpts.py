"""The few lines of a source file that a saved recording needs."""

from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from typing import Any

_CONTEXT = 4


@dataclass(eq=False, repr=False)
class Excerpt(Sequence[str]):
    """A source file in which the lines that were not kept are blank."""

    length: int
    lines: dict[int, str]
    """By line number, from 1."""

    def __len__(self) -> int:
        return self.length

    def __getitem__(self, index: Any) -> Any:
        numbers = range(1, self.length + 1)
        if isinstance(index, slice):
            return [self.lines.get(number, "\n") for number in numbers[index]]
        return self.lines.get(numbers[index], "\n")

    def __repr__(self) -> str:
        return f"<Excerpt of {len(self.lines):,} lines>"


def excerpt_of(lines: Sequence[str], wanted: Iterable[int]) -> Excerpt:
    near = {n for line in wanted for n in range(line - _CONTEXT, line + _CONTEXT + 1)}
    return Excerpt(len(lines), {n: lines[n - 1] for n in sorted(near) if 0 < n <= len(lines)})
