"""A line of source code."""

from collections.abc import Sequence
from dataclasses import dataclass, field
from pathlib import PurePath

from .text import printable


@dataclass(frozen=True, slots=True)
class Location:
    """A line of your code: the innermost frame that is not JAX's or a library's.

    It prints as `model.py:12`, or as `In[3]:12` for a line of a notebook.
    """

    file: str
    line: int
    function: str
    cell: int | None = field(default=None, compare=False)
    """The execution count of the notebook cell that `file` stands for."""
    lines: Sequence[str] = field(default=(), compare=False)
    """The whole file as it was when recorded, shared among its locations."""

    @property
    def text(self) -> str:
        """The line itself, or an empty string when the source is not at hand."""
        return self.lines[self.line - 1].strip() if 0 < self.line <= len(self.lines) else ""

    def __str__(self) -> str:
        place = PurePath(self.file).name if self.cell is None else f"In[{self.cell}]"
        return f"{printable(place)}:{self.line}"

    def __repr__(self) -> str:
        return f"<Location {self}, in {printable(self.function)}>"
