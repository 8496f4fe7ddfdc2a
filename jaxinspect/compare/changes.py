"""One difference between two graphs, and the words for it."""

from collections import Counter
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, replace
from typing import Literal

from ..model import Location
from ..model.text import for_stdout, printable
from ..render import units
from ..render.box import Box

Kind = Literal["added", "removed", "changed"]
SIGNS = {"added": "+", "removed": "-", "changed": "~"}


@dataclass(frozen=True, slots=True)
class Change:
    """Neighbouring boxes that came or went together, or a box or an argument that differs."""

    kind: Kind
    name: str
    detail: str
    function: str = ""
    path: tuple[str, ...] = ()
    """The boxes that it is inside, outermost first."""
    location: Location | None = None
    count: int = 1
    """In how many places it happened, such as once in each layer."""

    @for_stdout
    def __str__(self) -> str:
        what = f"{SIGNS[self.kind]} {self.name}" + (f": {self.detail}" if self.detail else "")
        where = [f"in {' › '.join(self.path)}"] if self.path else []
        where += [f"(and {self.count - 1:,} more like it)"] if self.count > 1 else []
        return printable("  ".join(filter(None, [what, " ".join(where), str(self.location or "")])))

    def __repr__(self) -> str:
        return printable(f"<Change: {self.kind} {self.name}>")


def folded(changes: Iterable[tuple[str, Change]]) -> list[Change]:
    """Equal changes as one. Each comes with the name that its repeats share."""
    kept: dict[object, Change] = {}
    for stem, change in changes:
        key = change.kind, stem, change.detail, change.location
        kept[key] = replace(kept[key], count=kept[key].count + 1) if key in kept else change
    return list(kept.values())


_MOST_NAMES = 4


def names_text(boxes: Sequence[Box]) -> str:
    if len(boxes) == 1:
        return boxes[0].label
    counts = Counter(box.stem or box.label for box in boxes)
    names = [name + (f" ×{count:,}" if count > 1 else "") for name, count in counts.items()]
    return ", ".join(names[:_MOST_NAMES] + (["…"] if len(names) > _MOST_NAMES else []))


def ops_text(before: Sequence[str], after: Sequence[str]) -> str:
    old, new = Counter(before), Counter(after)
    parts = [
        f"{word} {', '.join(list(ops)[:_MOST_NAMES])}"
        for word, ops in (("gains", new - old), ("loses", old - new))
        if ops
    ]
    return "; ".join([f"{len(before):,} → {units.count(len(after), 'op')}", *parts])


def likeness(before: Sequence[str], after: Sequence[str]) -> float:
    """The share of two lists of operations that both have."""
    return (Counter(before) & Counter(after)).total() / max(len(before), len(after), 1)
