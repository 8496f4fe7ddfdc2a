"""How the results of a replay differ from those of the run."""

import cmath
from typing import Any, NamedTuple

from ..recorder.entries import RunEntry
from ..runtime.arrays import is_inexact

_DRIFT = 0.02
"""The loss of a transformer in bfloat16 drifted by 0.7% over 300 replayed steps on an H100."""
DETERMINISTIC = "XLA_FLAGS=--xla_gpu_deterministic_ops=true"


class Difference(NamedTuple):
    entry: RunEntry
    text: str
    is_reordering: bool
    """Whether a GPU's additions explain it, whose order varies from one run to the next."""


def is_reordering(again: Any, before: Any) -> bool:
    """Whether two scalars from an accelerator are as close as that would leave them."""
    return is_inexact(before.dtype) and cmath.isclose(
        complex(again), complex(before), rel_tol=_DRIFT
    )
