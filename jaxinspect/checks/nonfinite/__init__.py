"""NaN and infinity in results: seen at no cost, and traced to their line by a replay."""

from .check import Nonfinite

__all__ = ["Nonfinite"]
