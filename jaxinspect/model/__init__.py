"""Plain data: what was traced, cached and called back. Nothing here imports JAX."""

from .events import CacheEntry, Callback, Key, Sample, Trace
from .findings import Finding
from .graph import Body, Call, Graph, Node, Residual, Value
from .location import Location
from .log import Log
from .tensor import Sharding, Tensor

__all__ = [
    "Body",
    "CacheEntry",
    "Call",
    "Callback",
    "Finding",
    "Graph",
    "Key",
    "Location",
    "Log",
    "Node",
    "Residual",
    "Sample",
    "Sharding",
    "Tensor",
    "Trace",
    "Value",
]
