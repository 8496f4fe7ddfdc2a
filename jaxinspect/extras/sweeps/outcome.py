"""What `train` returns."""

from dataclasses import dataclass, field
from typing import Any

import jax
import numpy as np

from ...model.text import printable
from ...render import units


@jax.tree_util.register_dataclass  # So that a sweep finds its arrays, and any NaN in them.
@dataclass(frozen=True, eq=False, repr=False)
class Training:
    """A trained model with its costs and metrics."""

    cost: float
    """Of `optimized`."""
    optimized: Any
    """What the factory built, with its trained values."""
    history: np.ndarray
    """The cost before each step. It ends early at a step that made a NaN or an infinity."""
    metrics: Any = None
    """Shaped like the metrics that were asked for: one value, a list or a dict."""
    tag: Any = field(default=None, metadata={"static": True})
    kwargs: dict[str, Any] | None = field(default=None, metadata={"static": True})
    """The arguments that it was given, if `return_kwargs` was set."""

    def __str__(self) -> str:
        if not isinstance(self.cost, float):  # A map over the tree has replaced it.
            return "mapped"
        tag = "" if self.tag is None else f"{self.tag}: "
        text = f"{tag}cost {self.cost:.4g} after {units.count(len(self.history), 'step')}"
        return printable(text + (f", from {self.history[0]:.4g}" if len(self.history) else ""))

    def __repr__(self) -> str:
        return f"<Training, {self}>"
