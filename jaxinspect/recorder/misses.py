"""Says why a cache missed, by comparing its key with the nearest earlier one."""

import os
from collections.abc import Hashable, Iterator, Sequence
from dataclasses import dataclass, field

from ..model import CacheEntry, Key, Tensor

NEW_FUNCTION = (
    "it is a new function object: the same code was seen before, but JAX caches by identity, "
    "so a closure, lambda or partial that is made anew misses every time"
)
TRANSFORMED = (
    "it was called under a transformation outside jit, such as grad or vmap, which compiles each "
    "pass of a function on its own"
)
_MAX_CHANGES = 3
_MAX_QUOTE = 60


@dataclass
class Lookup:
    """A key, with what tells it from others that print alike."""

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


def explain(now: Lookup, earlier: Sequence[Lookup]) -> tuple[str, Lookup] | None:
    """The reason for a miss, and the lookup that it is measured against."""
    if not earlier:
        return None
    same_function = [other for other in earlier if other.function == now.function]
    if not same_function:
        return NEW_FUNCTION, earlier[-1]
    compared = [
        (
            [*_moves(other, now), *_changes(other.key, now.key)] or [*_unseen_changes(other, now)],
            other,
        )
        for other in reversed(same_function)
    ]
    changes, nearest = min(compared, key=lambda pair: len(pair[0]) or float("inf"))
    if not changes:
        return "its earlier entry is gone, or was made under other jit options", nearest
    extra = len(changes) - _MAX_CHANGES
    return "; ".join(changes[:_MAX_CHANGES]) + (f"; and {extra} more" if extra > 0 else ""), nearest


def _moves(before: Lookup, after: Lookup) -> Iterator[str]:
    ways = "by position", "by keyword"
    for name, is_keyword in after.by_keyword.items():
        if before.by_keyword.get(name, is_keyword) != is_keyword:
            yield f"`{name}` was passed {ways[not is_keyword]}, now {ways[is_keyword]}"


def _changes(old: Key, new: Key) -> Iterator[str]:
    for name in old.config | new.config:
        was, now = old.config.get(name, "unset"), new.config.get(name, "unset")
        if was != now:
            yield f"the config option `{name}` {_was_now(was, now)}"
    yield from _structure_changes(old, new)
    for path, tensor in new.arguments.items():
        if path in old.arguments and (change := _tensor_change(old.arguments[path], tensor)):
            yield f"`{path}` {change}"
    for path, text in new.static.items():
        if old.static.get(path, text) != text:
            yield f"the static argument `{path}` {_was_now(old.static[path], text)}"


def _unseen_changes(before: Lookup, after: Lookup) -> Iterator[str]:
    """Static values that differ to JAX, though nothing that they print does."""
    for path, number in after.hashes.items():
        if before.hashes.get(path, number) == number:
            continue
        if path in after.key.static:
            yield f"the static argument `{path}` is a new object that prints alike but is not equal"
        else:
            yield f"the static data of the pytree node `{path}` changed"


def _structure_changes(old: Key, new: Key) -> Iterator[str]:
    before, after = _outline(old), _outline(new)
    reported: list[str] = []
    for path in {**after, **before}:
        was, now = before.get(path), after.get(path)
        is_same = was == now or (path in old.arguments and path in new.arguments)
        if is_same or path.startswith(tuple(x + step for x in reported for step in ".[")):
            continue
        reported.append(path)
        change = "is new" if was is None else "is gone" if now is None else f"was {was}, now {now}"
        yield f"the pytree structure changed: `{path}` {change}"


def _outline(key: Key) -> dict[str, str]:
    """What stands at each path, containers before their contents."""
    containers = {path: x if x == "None" else f"a {x}" for path, x in key.structure.items()}
    leaves = dict.fromkeys(key.static, "static") | {x: str(t) for x, t in key.arguments.items()}
    return containers | {path: text for path, text in leaves.items() if path not in containers}


def _tensor_change(old: Tensor, new: Tensor) -> str | None:
    if (old.shape, old.dtype) != (new.shape, new.dtype):
        return f"was {old}, now {new}"
    if old.weak != new.weak:
        weak = f"a weak-typed {old} (as from a Python scalar)"
        return f"was {weak}, now {new}" if old.weak else f"was {old}, now {weak}"
    if old.sharding != new.sharding:
        was, now = old.sharding or "uncommitted", new.sharding or "uncommitted"
        return f"changed sharding: was {was}, now {now}"
    return None


def _was_now(old: str, new: str) -> str:
    """Long values are quoted from just before the point where they part."""
    start = 0
    if max(len(old), len(new)) > _MAX_QUOTE:
        start = max(len(os.path.commonprefix([old, new])) - _MAX_QUOTE // 3, 0)

    def quote(text: str) -> str:
        end = start + _MAX_QUOTE
        return ("…" if start else "") + text[start:end] + ("…" if len(text) > end else "")

    return f"was {quote(old)}, now {quote(new)}"
