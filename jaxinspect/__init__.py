"""A Jupyter-first debugger for traced JAX programs.

    %load_ext jaxinspect

    %%jaxinspect
    state = train_step(state, batch)

The names in `__all__` are the public interface. Every module is private.
"""

from importlib import import_module
from typing import TYPE_CHECKING, Any

from .model import CacheEntry, Callback, Finding, Graph, Location, Node, Tensor, Trace
from .model.timings import Profile, Timing

if TYPE_CHECKING:
    from .calls.callback import pure_callback
    from .calls.deferred import Deferred
    from .calls.fingerprints import fingerprint
    from .calls.scoped_cache import ScopedCache
    from .calls.snapshots import snapshot
    from .calls.subcall import accelerate
    from .differences import diff
    from .expectations import expect
    from .program import Program, inspect
    from .recording import Recording, load, record
    from .sweeps.sweep import sweep
    from .sweeps.training import train
    from .transform.source.keeping import kept

__version__ = "0.1.0"
__all__ = [
    "CacheEntry",
    "Callback",
    "Deferred",
    "Finding",
    "Graph",
    "Location",
    "Node",
    "Profile",
    "Program",
    "Recording",
    "ScopedCache",
    "Tensor",
    "Timing",
    "Trace",
    "accelerate",
    "diff",
    "expect",
    "fingerprint",
    "inspect",
    "kept",
    "load",
    "pure_callback",
    "record",
    "snapshot",
    "sweep",
    "train",
]

# These load on first use, so that a script can still configure JAX after importing jaxinspect.
_LAZY = {
    "Program": "program",
    "inspect": "program",
    "Recording": "recording",
    "record": "recording",
    "load": "recording",
    "kept": "transform.source.keeping",
    "diff": "differences",
    "expect": "expectations",
    "sweep": "sweeps.sweep",
    "train": "sweeps.training",
    "accelerate": "calls.subcall",
    "pure_callback": "calls.callback",
    "ScopedCache": "calls.scoped_cache",
    "fingerprint": "calls.fingerprints",
    "snapshot": "calls.snapshots",
    "Deferred": "calls.deferred",
}


def __getattr__(name: str) -> Any:
    if name not in _LAZY:
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    value = globals()[name] = getattr(import_module(f".{_LAZY[name]}", __name__), name)
    return value


def __dir__() -> list[str]:
    return __all__


def load_ipython_extension(shell: Any) -> None:
    """Called by `%load_ext jaxinspect`."""
    from .magic import load

    load(shell)


def unload_ipython_extension(shell: Any) -> None:
    """Called by `%unload_ext jaxinspect` and `%reload_ext jaxinspect`."""
    from .magic import unload

    unload(shell)
