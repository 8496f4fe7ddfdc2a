"""Builds a finding's message within a length limit."""

from collections.abc import Sequence

LONGEST = 600


def clipped(text: str, length: int = LONGEST) -> str:
    return text if len(text) <= length else text[: length - 1].rstrip() + "…"


def joined(*sentences: str) -> str:
    """Join sentences with spaces, clipping the longest ones if the total exceeds `LONGEST`."""
    kept = [x for x in sentences if x]
    room, limit = LONGEST - len(kept), LONGEST
    while sum(min(len(x), limit) for x in kept) > room:
        limit -= 5
    return " ".join(clipped(x, limit) for x in kept)


def listed(items: Sequence[str], most: int = 3) -> str:
    """Format items as "a, b, c and 2 more"."""
    shown = [*items] if len(items) <= most else [*items[:most], f"{len(items) - most:,} more"]
    return " and ".join(filter(None, [", ".join(shown[:-1]), *shown[-1:]]))


def quoted(names: Sequence[str], most: int = 3) -> str:
    """Like `listed`, with each name in backticks."""
    return listed([f"`{name}`" for name in names], most)
