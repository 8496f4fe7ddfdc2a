"""A list that prints as a table."""

from collections.abc import Callable, Iterable, Sequence
from typing import Any, TypeVar

from ..model.text import for_stdout

T = TypeVar("T")


class Rows(list[T]):
    def __init__(self, rows: Iterable[T], to_text: Callable[[Sequence[T]], str]) -> None:
        super().__init__(rows)
        self._to_text = to_text

    @for_stdout
    def __str__(self) -> str:
        return self._to_text(self)

    def _repr_pretty_(self, printer: Any, _cycle: bool) -> None:
        printer.text(str(self))
