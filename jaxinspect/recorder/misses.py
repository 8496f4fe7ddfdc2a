"""Says why a cache missed, by comparing its key with the nearest earlier one."""

from collections.abc import Hashable, Iterator, Sequence
from dataclasses import dataclass, field

from ..model import CacheEntry, Key, Tensor
from ..model.causes import MissCause, MissKind
from ..model.tensor import IN_TYPE
from ..model.text import common_start

_MAX_CHANGES = 3
_MAX_QUOTE = 60


@dataclass
class Lookup:
    """A cache key, with the identities that distinguish keys which print alike."""

    key: Key
    family: Hashable
    """The same for all function objects with the same code."""
    function: Hashable
    """The same only for the same function object."""
    hashes: dict[str, int | None] = field(default_factory=dict)
    """Of the static values, and of the static data of containers."""
    entry: CacheEntry | None = None
    by_keyword: dict[str, bool] = field(default_factory=dict)
    """How each argument was passed, where the cache tells a keyword from a position."""


@dataclass(frozen=True)
class Miss:
    """How a lookup that missed differs from the nearest earlier one."""

    causes: Sequence[MissCause]
    nearest: Lookup

    def write_to(self, entry: CacheEntry) -> None:
        entry.previous, entry.miss_causes = self.nearest.entry, tuple(self.causes[:_MAX_CHANGES])
        entry.miss_reason = "; ".join(map(str, entry.miss_causes))
        if len(self.causes) > _MAX_CHANGES:
            entry.miss_reason += f"; and {len(self.causes) - _MAX_CHANGES} more"


def explain(now: Lookup, earlier: Sequence[Lookup]) -> Miss | None:
    """Compare a lookup that missed with the earlier ones. None for a function's first."""
    if not earlier:
        return None
    same_function = [other for other in earlier if other.function == now.function]
    if not same_function:
        return Miss([MissCause(MissKind.NEW_FUNCTION)], earlier[-1])
    misses = (Miss(_differences(other, now), other) for other in reversed(same_function))
    miss = min(misses, key=lambda x: len(x.causes) or float("inf"))
    return miss if miss.causes else Miss([MissCause(MissKind.EVICTED)], miss.nearest)


def _differences(before: Lookup, after: Lookup) -> list[MissCause]:
    visible = [*_keyword_changes(before, after), *_key_changes(before.key, after.key)]
    return visible or [*_hash_changes(before, after)]


def _keyword_changes(before: Lookup, after: Lookup) -> Iterator[MissCause]:
    ways = "by position", "by keyword"
    for name, is_keyword in after.by_keyword.items():
        if before.by_keyword.get(name, is_keyword) != is_keyword:
            yield MissCause(MissKind.KEYWORD, name, ways[not is_keyword], ways[is_keyword])


def _key_changes(old: Key, new: Key) -> Iterator[MissCause]:
    for name in old.config | new.config:
        was, now = old.config.get(name, "unset"), new.config.get(name, "unset")
        if was != now:
            yield MissCause(MissKind.CONFIG, name, *_excerpts(was, now))
    yield from _structure_changes(old, new)
    for path, tensor in new.arguments.items():
        if path in old.arguments and (cause := _tensor_change(path, old.arguments[path], tensor)):
            yield cause
    for path, text in new.static.items():
        if old.static.get(path, text) != text:
            yield MissCause(MissKind.STATIC, path, *_excerpts(old.static[path], text))


def _hash_changes(before: Lookup, after: Lookup) -> Iterator[MissCause]:
    """The static values that print the same, but hash differently."""
    for path, number in after.hashes.items():
        if before.hashes.get(path, number) != number:
            is_static = path in after.key.static
            yield MissCause(MissKind.STATIC_IDENTITY if is_static else MissKind.PYTREE_DATA, path)


def _structure_changes(old: Key, new: Key) -> Iterator[MissCause]:
    before, after = _outline(old), _outline(new)
    reported: list[str] = []
    for path in {**after, **before}:
        was, now = before.get(path), after.get(path)
        is_same = was == now or (path in old.arguments and path in new.arguments)
        if is_same or path.startswith(tuple(x + step for x in reported for step in ".[")):
            continue
        reported.append(path)
        yield MissCause(MissKind.STRUCTURE, path, was, now)


def _outline(key: Key) -> dict[str, str]:
    """What stands at each path, containers before their contents."""
    containers = {path: x if x == "None" else f"a {x}" for path, x in key.structure.items()}
    leaves = dict.fromkeys(key.static, "static") | {x: str(t) for x, t in key.arguments.items()}
    return containers | {path: text for path, text in leaves.items() if path not in containers}


def _tensor_change(path: str, old: Tensor, new: Tensor) -> MissCause | None:
    if (old.shape, old.dtype) != (new.shape, new.dtype):
        return MissCause(MissKind.TYPE, path, str(old), str(new))
    if old.weak != new.weak:
        was, now = (
            f"a weak-typed {x} (as from a Python scalar)" if x.weak else str(x) for x in (old, new)
        )
        return MissCause(MissKind.TYPE, path, was, now)
    if old.sharding != new.sharding:
        is_in_type = any(str(x.sharding).startswith(IN_TYPE) for x in (old, new))
        unplaced = "on no mesh" if is_in_type else "uncommitted"
        was, now = (str(x.sharding or unplaced) for x in (old, new))
        return MissCause(MissKind.SHARDING, path, was, now)
    return None


def _excerpts(old: str, new: str) -> tuple[str, str]:
    """Shorten two long texts to the part where they begin to differ."""
    start = 0
    if max(len(old), len(new)) > _MAX_QUOTE:
        start = max(len(common_start([old, new])) - _MAX_QUOTE // 3, 0)

    def quote(text: str) -> str:
        end = start + _MAX_QUOTE
        return ("…" if start else "") + text[start:end] + ("…" if len(text) > end else "")

    return quote(old), quote(new)
