"""A mapping keyed by object identity that keeps no key alive."""

import weakref
from collections.abc import Callable
from typing import Any, Generic, TypeVar

T = TypeVar("T")


class IdentityMap(Generic[T]):
    """An entry dies with its key. A key that takes no weak reference is held instead."""

    def __init__(self) -> None:
        self.values: dict[int, T] = {}
        """By `id` of the key, for lookups on a hot path."""
        self._keys: dict[int, Any] = {}

    def get(self, key: Any) -> T | None:
        return self.values.get(id(key))

    def __setitem__(self, key: Any, value: T) -> None:
        number, values, keys = id(key), self.values, self._keys

        def forget(_: Any) -> None:
            values.pop(number, None)
            keys.pop(number, None)

        try:
            keys[number] = weakref.ref(key, forget)
        except TypeError:
            keys[number] = key
        values[number] = value

    def setdefault(self, key: Any, make: Callable[[], T]) -> T:
        if id(key) not in self.values:
            self[key] = make()
        return self.values[id(key)]

    def clear(self) -> None:
        self.values.clear()
        self._keys.clear()
