"""Folds equal neighbours into one box, and keeps any one level small enough to read."""

from collections import defaultdict
from collections.abc import Sequence
from functools import lru_cache

from ..model import Value
from .box import Box, enclose

_WORTH_SAVING = 4
_MOST = 120
_LONGEST_PERIOD = 64
_PERIODS_TRIED = 8


def fold(boxes: Sequence[Box], last_use: dict[Value, int]) -> Sequence[Box]:
    if len(boxes) < 2:
        return boxes
    # Where shapes differ, each is worth seeing, unless that takes many more boxes.
    folded = _fold_repeats(boxes, [box.signature for box in boxes], last_use)
    if len(folded) > _WORTH_SAVING:
        loosely = _fold_repeats(boxes, [box.structure for box in boxes], last_use)
        folded = loosely if len(folded) - len(loosely) >= _WORTH_SAVING else folded
    while len(folded) > _MOST:
        length = _MOST // 2
        parts = [folded[start : start + length] for start in range(0, len(folded), length)]
        folded = [enclose(f"{x[0].label} … {x[-1].label}", "part", x, last_use) for x in parts]
    return folded


def _fold_repeats(
    boxes: Sequence[Box], keys: list[int], last_use: dict[Value, int]
) -> Sequence[Box]:
    if len(set(keys)) == len(keys):
        return boxes
    are_calls = [box.kind not in ("operation", "equation") for box in boxes]
    return [
        _repeat(boxes[start:end], period, last_use) if end - start > 1 else boxes[start]
        for start, end, period in _runs(tuple(keys), tuple(are_calls))
    ]


@lru_cache(maxsize=64)  # Each instance of a layer asks the same.
def _runs(keys: tuple[int, ...], are_calls: tuple[bool, ...]) -> list[tuple[int, int, int]]:
    """The start, end and period of each repeat, and of each box that stays alone."""
    following: dict[int, list[int]] = defaultdict(list)
    for index in reversed(range(len(keys))):
        following[keys[index]].append(index)
    runs, start = [], 0
    while start < len(keys):
        later = following[keys[start]]
        while later and later[-1] <= start:
            later.pop()
        periods = [
            x - start for x in reversed(later[-_PERIODS_TRIED:]) if x - start <= _LONGEST_PERIOD
        ]
        found = [(period, _turns(keys, start, period)) for period in periods]
        # Two calls of a function are a repeat. Two additions in a row are not.
        found = [x for x in found if x[1] > 2 or (x == (1, 2) and are_calls[start])]
        period, turns = max(found, key=lambda run: run[0] * run[1], default=(1, 1))
        runs.append((start, start + period * turns, period))
        start += period * turns
    return runs


def _turns(keys: Sequence[int], start: int, period: int) -> int:
    end = start + period
    while end < len(keys) and keys[end] == keys[end - period]:
        end += 1
    return (end - start) // period


def _repeat(run: Sequence[Box], period: int, last_use: dict[Value, int]) -> Box:
    names = list(dict.fromkeys(box.stem or box.label for box in run[:period]))
    name = ", ".join(names[:3]) + (", …" if len(names) > 3 else "")
    if period > 1:
        run = [
            enclose(name, "part", run[x : x + period], last_use) for x in range(0, len(run), period)
        ]
    box = enclose(f"{name} ×{len(run)}", "repeat", run, last_use)
    box.structure = hash(("repeat", run[0].structure))
    if len({turn.signature for turn in run}) > 1:
        box.caption = "shapes differ"
    return box
