"""A call as a script and its arrays, which need only JAX and NumPy."""

from .export import export

__all__ = ["export"]
