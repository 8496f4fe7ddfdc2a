"""The types of column. Each turns a whole column into JSON, and checks it on the way back."""

from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass
from itertools import chain, islice
from typing import Any, Protocol

from . import limits

Column = list[Any]


class MisfitError(Exception):
    """A column holds the wrong values. The message says what it should have held."""


class Links(Protocol):
    """Turns objects into their rows in a table when writing, and rows into objects when reading."""

    def __call__(self, table: str, column: Column, /) -> Column: ...


class Type(Protocol):
    def write(self, column: Column, links: Links, /) -> Column: ...

    def read(self, column: Column, links: Links, /) -> Column: ...


def require(column: Iterable[Any], noun: str, *types: type) -> None:
    if not set(map(type, column)).issubset(types):
        raise MisfitError(noun)


@dataclass(frozen=True)
class ScalarColumn:
    """A column of text, flags or numbers.

    Writing converts, since NumPy's numbers pass for Python's in the model but not in JSON.
    """

    noun: str
    convert: Callable[[Any], Any]
    types: tuple[type, ...]

    def write(self, column: Column, _: Links) -> Column:
        return list(map(self.convert, column))

    def read(self, column: Column, _: Links) -> Column:
        require(column, self.noun, *self.types)
        if int in self.types:
            numbers = [x for x in column if type(x) is not str] if str in self.types else column
            if max(map(abs, numbers), default=0) > limits.MAGNITUDE:
                raise MisfitError("numbers below 1e100")
        return column


TEXT = ScalarColumn("text", str, (str,))
FLAG = ScalarColumn("true or false", bool, (bool,))
INTEGER = ScalarColumn("whole numbers", int, (int,))
NUMBER = ScalarColumn("numbers", float, (int, float))
DIMENSION = ScalarColumn(
    "whole numbers or text", lambda x: x if type(x) is str else int(x), (int, str)
)


class Unbounded:
    """A number that may be infinite or NaN, which JSON cannot hold. It is written as text."""

    def write(self, column: Column, _: Links) -> Column:
        return [repr(float(x)) for x in column]

    def read(self, column: Column, _: Links) -> Column:
        require(column, "numbers as text", str)
        try:
            return list(map(float, column))
        except ValueError:
            raise MisfitError("numbers as text") from None


class Numeral:
    """A whole number as the key of a JSON object."""

    def write(self, column: Column, _: Links) -> Column:
        return [str(int(x)) for x in column]

    def read(self, column: Column, _: Links) -> Column:
        if not all(x.isdecimal() and len(x) < 20 for x in column):
            raise MisfitError("whole numbers as keys")
        return list(map(int, column))


class OneOf:
    def __init__(self, *words: str) -> None:
        self.words = words

    def write(self, column: Column, _: Links) -> Column:
        return column

    def read(self, column: Column, _: Links) -> Column:
        noun = " or ".join(map(repr, self.words))
        require(column, noun, str)
        if not set(column).issubset(self.words):
            raise MisfitError(noun)
        return column


@dataclass(frozen=True)
class Row:
    """An object of another table, or of the same one, by its place there."""

    table: str

    def write(self, column: Column, links: Links) -> Column:
        return links(self.table, column)

    read = write


@dataclass(frozen=True)
class Maybe:
    inner: Type

    def write(self, column: Column, links: Links) -> Column:
        return _around_gaps(self.inner.write, column, links)

    def read(self, column: Column, links: Links) -> Column:
        return _around_gaps(self.inner.read, column, links)


def _around_gaps(
    convert: Callable[[Column, Links], Column], column: Column, links: Links
) -> Column:
    converted = iter(convert([x for x in column if x is not None], links))
    return [None if x is None else next(converted) for x in column]


@dataclass(frozen=True)
class Many:
    inner: Type
    holder: Callable[[Iterable[Any]], Sequence[Any]] = tuple

    def write(self, column: Column, links: Links) -> Column:
        # A copy, as the program may still be running and adding to a list.
        column = list(map(tuple, column))
        flat = iter(self.inner.write(list(chain.from_iterable(column)), links))
        return [list(islice(flat, len(x))) for x in column]

    def read(self, column: Column, links: Links) -> Column:
        require(column, "lists", list)
        flat = iter(self.inner.read(list(chain.from_iterable(column)), links))
        return [self.holder(islice(flat, len(x))) for x in column]


class Pair(Many):
    def read(self, column: Column, links: Links) -> Column:
        pairs = super().read(column, links)
        if any(len(x) != 2 for x in pairs):
            raise MisfitError("pairs")
        return pairs


@dataclass(frozen=True)
class Keyed:
    values: Type
    keys: Type = TEXT
    holder: Callable[[dict[Any, Any]], dict[Any, Any]] = dict

    def write(self, column: Column, links: Links) -> Column:
        column = list(map(dict, column))
        keys = Many(self.keys).write(column, links)
        values = Many(self.values).write([x.values() for x in column], links)
        return [dict(zip(*x, strict=True)) for x in zip(keys, values, strict=True)]

    def read(self, column: Column, links: Links) -> Column:
        require(column, "objects", dict)
        keys = Many(self.keys).read(list(map(list, column)), links)
        values = Many(self.values).read([list(x.values()) for x in column], links)
        return [self.holder(dict(zip(*x, strict=True))) for x in zip(keys, values, strict=True)]
