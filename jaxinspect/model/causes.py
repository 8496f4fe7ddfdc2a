"""Why a cache missed or a callback failed. Code reads the fields, and `str` words them."""

from dataclasses import dataclass
from enum import StrEnum

from .location import Location


class MissKind(StrEnum):
    """Saved as text, so that a new kind needs no new file format."""

    NEW_FUNCTION = "new-function"
    TRANSFORMED = "transformed"
    KEYWORD = "keyword"
    CONFIG = "config"
    STRUCTURE = "structure"
    TYPE = "type"
    SHARDING = "sharding"
    STATIC = "static"
    STATIC_IDENTITY = "static-identity"
    PYTREE_DATA = "pytree-data"
    EVICTED = "evicted"
    BUILT_IN = "built-in"


_MISSES: dict[str, str] = {
    MissKind.NEW_FUNCTION: (
        "it is a new function object: the same code was seen before, but JAX caches by identity, "
        "so a closure, lambda or partial that is made anew misses every time"
    ),
    MissKind.TRANSFORMED: (
        "it was called under a transformation outside jit, such as grad or vmap, which compiles "
        "each pass of a function on its own"
    ),
    MissKind.KEYWORD: "`{path}` was passed {before}, now {after}",
    MissKind.CONFIG: "the config option `{path}` {change}",
    MissKind.STRUCTURE: "the pytree structure changed: `{path}` {change}",
    MissKind.TYPE: "`{path}` {change}",
    MissKind.SHARDING: "`{path}` changed sharding: {change}",
    MissKind.STATIC: "the static argument `{path}` {change}",
    MissKind.STATIC_IDENTITY: (
        "the static argument `{path}` is a new object that prints alike but is not equal"
    ),
    MissKind.PYTREE_DATA: "the static data of the pytree node `{path}` changed",
    MissKind.BUILT_IN: "a value that is built into it changed, such as a size, an axis or a power",
    MissKind.EVICTED: "its earlier entry is gone, or was made under other jit options",
}


@dataclass(frozen=True, slots=True)
class MissCause:
    """One difference between a cache key that missed and the nearest earlier key."""

    kind: str
    """A `MissKind`."""
    path: str = ""
    """The pytree path or the config option that differs."""
    before: str | None = None
    after: str | None = None
    """The two values, for display. None where the path did not exist."""

    def __str__(self) -> str:
        if self.before is None:
            change = "is new"
        elif self.after is None:
            change = "is gone"
        else:
            change = f"was {self.before}, now {self.after}"
        wording = _MISSES.get(self.kind, "`{path}` {change}")  # A later release may add kinds.
        return wording.format(path=self.path, before=self.before, after=self.after, change=change)


@dataclass(frozen=True, slots=True)
class CallbackFailure:
    """How one call of a callback failed."""

    exception: str | None
    """The name of the exception's class. None if the call returned other types than declared."""
    text: str
    """The first line of the exception's message, or what was wrong with the results."""
    location: Location | None = None
    """The innermost line of the traceback: the user's if there is one, else a library's."""

    def __str__(self) -> str:
        if self.exception is None:
            return f"It returned the wrong {self.text}"
        return f"{self.exception}: {self.text}" if self.text else self.exception
