"""`diff()`: what changed between two recordings, programs or traces. It imports no JAX."""

from .result import Diff
from .sides import diff

__all__ = ["Diff", "diff"]
