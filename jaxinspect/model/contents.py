"""The arrays that went into and came out of one run."""

from dataclasses import dataclass
from typing import Any

from .events import Trace
from .text import printable


@dataclass(eq=False, slots=True)
class Contents:
    """NumPy arrays by pytree path. A random key is its underlying integers."""

    name: str
    number: int
    """Which call of that function it was, from 0."""
    trace: Trace | None
    inputs: dict[str, Any]
    outputs: dict[str, Any]

    def __repr__(self) -> str:
        counts = f"{len(self.inputs):,} in, {len(self.outputs):,} out"
        return printable(f"<Arrays of call {self.number:,} of {self.name}: {counts}>")
