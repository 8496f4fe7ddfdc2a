"""Lines up two sequences, so that what was inserted in one does not shift the rest."""

from collections.abc import Hashable, Sequence
from itertools import pairwise
from operator import eq
from typing import NamedTuple

Keys = tuple[Hashable, ...]
"""Ways in which two items can be alike. The more they share the better, and one is enough."""
Pair = tuple[int, int]

_MOST_CELLS = 250_000
_NARROWEST_BAND = 8


class _Chain(NamedTuple):
    score: int
    last: Pair
    earlier: "_Chain | None"


def align(before: Sequence[Keys], after: Sequence[Keys]) -> list[Pair]:
    """The indices of the items that correspond, in order."""
    head, tail = _common_ends(before, after)
    if (len(before) - head - tail) * (len(after) - head - tail) > _MOST_CELLS:
        # Too many to weigh against each other, so likeness in the first way settles the ends.
        head, tail = _common_ends([x[0] for x in before], [x[0] for x in after])
    middle = _best_pairs(before[head : len(before) - tail], after[head : len(after) - tail])
    return [
        *((i, i) for i in range(head)),
        *((i + head, j + head) for i, j in middle),
        *((len(before) - i, len(after) - i) for i in range(tail, 0, -1)),
    ]


def _common_ends(before: Sequence[Hashable], after: Sequence[Hashable]) -> tuple[int, int]:
    most = min(len(before), len(after))
    head = next((i for i in range(most) if before[i] != after[i]), most)
    tail = next((i for i in range(most - head) if before[-1 - i] != after[-1 - i]), most - head)
    return head, tail


def _best_pairs(before: Sequence[Keys], after: Sequence[Keys]) -> list[Pair]:
    """The chain of pairs with the best score. Long sequences are searched near the diagonal only.

    A pair that directly follows another scores one more, which keeps an insertion in one piece.
    """
    if not (before and after):
        return []
    band = max(_MOST_CELLS // len(before), _NARROWEST_BAND)
    overall = empty = _Chain(0, (-1, -1), None)
    best = [empty] * (len(after) + 1)  # Among the rows so far, and the columns before this one.
    ending = {-1: empty}
    for i, keys in enumerate(before):
        centre = i * len(after) // len(before)
        first, last = max(centre - band, 0), min(centre + band + 1, len(after))
        above, ending, left = ending, {}, empty
        diagonal = best[first]
        for j in range(first, last):
            if likeness := sum(map(eq, keys, after[j])):
                chain, score = diagonal, diagonal.score
                if (run := above.get(j - 1)) and run.score + 1 > score:
                    chain, score = run, run.score + 1
                is_last = (i, j) == (len(before) - 1, len(after) - 1)
                ending[j] = _Chain(score + 2 * likeness + is_last, (i, j), chain)
                left = ending[j] if ending[j].score > left.score else left
            diagonal = best[j + 1]
            best[j + 1] = left = left if left.score > diagonal.score else diagonal
        overall = left if left.score > overall.score else overall
    pairs = []
    while overall.earlier is not None:
        pairs.append(overall.last)
        overall = overall.earlier
    return pairs[::-1]


def gaps(pairs: Sequence[Pair], lengths: Pair) -> list[tuple[slice, slice]]:
    """What lies unpaired before each pair, and after the last."""
    ends = [(-1, -1), *pairs, lengths]
    return [(slice(a + 1, c), slice(b + 1, d)) for (a, b), (c, d) in pairwise(ends)]
