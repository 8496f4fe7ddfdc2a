"""A difference in a few words."""

import re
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


def settings_text(before: Sequence[str], after: Sequence[str]) -> str:
    """Only the parameters and literals that differ."""
    old, new = (
        [x for text in side for x in re.split(r" (?=\w+=)", text)] for side in (before, after)
    )
    sides = ([x for x in old if x not in new] or old, [x for x in new if x not in old] or new)
    return " → ".join(
        units.shorten(" ".join(filter(None, side)) or "nothing", 60) for side in sides
    )
