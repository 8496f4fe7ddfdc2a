"""One difference between two graphs."""

from collections.abc import Iterable
from dataclasses import dataclass, replace
from typing import Literal

from ..model import Location
from ..model.text import for_stdout, printable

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
        where = [f"in {' › '.join(self.path)}"] * bool(self.path)
        where += [f"(and {self.count - 1:,} more like it)"] * (self.count > 1)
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
