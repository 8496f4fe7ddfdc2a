"""What one function gave over all its calls."""

from dataclasses import dataclass, field
from typing import Any

from .events import Trace
from .text import printable


@dataclass(eq=False, slots=True)
class Layer:
    """The root mean square of three arrays of one layer at one step. None where it is unknown."""

    step: int
    path: str
    activation: float | None
    gradient: float | None
    update: float | None
    node: int | None = None
    """The id of the node that gives the activation."""

    def __repr__(self) -> str:
        return printable(f"<Layer {self.path} at step {self.step:,}>")


@dataclass(eq=False, slots=True)
class Curves:
    trace: Trace
    count: int
    """How many calls there were."""
    results: dict[str, Any] = field(default_factory=dict)
    """By pytree path, a NumPy array with each call's value of a scalar result."""
    gaps: dict[str, Any] = field(default_factory=dict)
    """For a result that some calls lack, or that could not be read, the numbers of those calls."""
    layers: list[Layer] = field(default_factory=list)
    """Those that have been computed so far."""
    traces: list[Trace] = field(default_factory=list)
    """All that were called. `trace` is the one with the most calls."""

    def is_of(self, trace: Trace) -> bool:
        """Outside jit a function is traced at every call, so it goes by its name and line."""
        ours, theirs = ((x.kind, x.name, x.location) for x in (self.trace, trace))
        return trace in self.traces or (trace.kind != "jit" and ours == theirs)
