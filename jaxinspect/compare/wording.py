"""A difference in a few words."""

from collections import Counter
from collections.abc import Sequence

from ..render import units
from ..render.box import Box

_MOST_NAMES = 4


def names_text(boxes: Sequence[Box]) -> str:
    if len(boxes) == 1:
        return boxes[0].label
    counts = Counter(box.stem or box.label for box in boxes)
    names = [name + f" ×{count:,}" * (count > 1) for name, count in counts.items()]
    return ", ".join(names[:_MOST_NAMES] + ["…"] * (len(names) > _MOST_NAMES))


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
