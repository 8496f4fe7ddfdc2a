"""A Jupyter-first debugger for traced JAX programs.

    %load_ext jaxinspect

    %%jaxinspect
    state = train_step(state, batch)

The names in `__all__` are the public interface, and docs/api.md lists their attributes. Every
module is private.

PYTEST_DONT_REWRITE: without this word, pytest warns on finding a plugin's package imported already.
"""

from importlib import import_module
from typing import TYPE_CHECKING, Any

from ._version import __version__ as __version__

if TYPE_CHECKING:
    from .codegen.source.keeping import kept
    from .diffing import diff
    from .expectations import expect
    from .extras.calls.callback import pure_callback
    from .extras.calls.fingerprints import fingerprint
    from .extras.calls.scoped_cache import Deferred, ScopedCache
    from .extras.calls.snapshots import snapshot
    from .extras.calls.subcall import accelerate
    from .extras.sweeps.sweep import sweep
    from .extras.sweeps.training import train
    from .model import CacheEntry, Callback, Finding, Graph, Location, Node, Tensor, Trace
    from .model.timings import Profile, Timing
    from .program import Program, inspect
    from .recording import Recording, load, record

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

# Each loads on first use. So a script can still configure JAX after importing jaxinspect, and the
# pytest plugin, which every test run imports, costs nothing.
_MODULES = {
    "extras.calls.callback": ["pure_callback"],
    "extras.calls.fingerprints": ["fingerprint"],
    "extras.calls.scoped_cache": ["Deferred", "ScopedCache"],
    "extras.calls.snapshots": ["snapshot"],
    "extras.calls.subcall": ["accelerate"],
    "diffing": ["diff"],
    "expectations": ["expect"],
    "model": ["CacheEntry", "Callback", "Finding", "Graph", "Location", "Node", "Tensor", "Trace"],
    "model.timings": ["Profile", "Timing"],
    "program": ["Program", "inspect"],
    "recording": ["Recording", "load", "record"],
    "extras.sweeps.sweep": ["sweep"],
    "extras.sweeps.training": ["train"],
    "codegen.source.keeping": ["kept"],
}


def __getattr__(name: str) -> Any:
    for module, names in _MODULES.items():
        if name in names:
            value = globals()[name] = getattr(import_module(f".{module}", __name__), name)
            return value
    raise AttributeError(f"module {__name__!r} has no attribute {name!r}")


def __dir__() -> list[str]:
    return [*__all__, "__version__"]


def load_ipython_extension(shell: Any) -> None:
    """Called by `%load_ext jaxinspect`."""
    from .magic import load

    load(shell)


def unload_ipython_extension(shell: Any) -> None:
    """Called by `%unload_ext jaxinspect` and `%reload_ext jaxinspect`."""
    from .magic import unload

    unload(shell)
