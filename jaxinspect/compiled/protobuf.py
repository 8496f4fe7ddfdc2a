"""Reads XLA's protocol buffers by the numbers of their fields. JAX ships no classes for them."""

from collections import defaultdict
from collections.abc import Iterator
from typing import Any

_BYTES, _FIXED_WIDTHS = 2, {1: 8, 5: 4}


class Message:
    """The fields of one protocol buffer, by number."""

    def __init__(self, data: bytes) -> None:
        self._fields: dict[int, list[Any]] = defaultdict(list)
        for field, value in fields(data):
            self._fields[field].append(value)

    def number(self, field: int) -> int:
        return int(self._fields[field][-1]) if field in self._fields else 0

    def numbers(self, field: int) -> tuple[int, ...]:
        return tuple(y for x in self._fields.get(field, ()) for y in _unpacked(x))

    def text(self, field: int) -> str:
        return str(self._fields[field][-1], "utf-8") if field in self._fields else ""

    def parts(self, field: int) -> list[bytes]:
        return self._fields.get(field, [])

    def messages(self, field: int) -> Iterator["Message"]:
        return map(Message, self.parts(field))


def fields(data: bytes) -> Iterator[tuple[int, Any]]:
    """Each field's number, with its integer or its bytes. Those of a fixed width are skipped."""
    position, end = 0, len(data)
    while position < end:
        key, position = _varint(data, position)
        if key & 7 in _FIXED_WIDTHS:
            position += _FIXED_WIDTHS[key & 7]
            continue
        number, position = _varint(data, position)
        if key & 7 == _BYTES:
            yield key >> 3, data[position : position + number]
            position += number
        else:
            yield key >> 3, number


def first(data: bytes, field: int) -> Any:
    """One field's value, without reading what follows it."""
    return next((value for number, value in fields(data) if number == field), None)


def _varint(data: bytes, position: int) -> tuple[int, int]:
    number, shift = data[position], 7
    if number < 128:
        return number, position + 1
    number -= 128
    while (byte := data[position := position + 1]) >= 128:
        number, shift = number | (byte - 128) << shift, shift + 7
    return number | byte << shift, position + 1


def _unpacked(packed: int | bytes) -> Iterator[int]:
    if isinstance(packed, int):
        yield packed
        return
    position = 0
    while position < len(packed):
        number, position = _varint(packed, position)
        yield number
