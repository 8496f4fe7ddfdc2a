"""Records each lookup in JAX's persistent compilation cache, as an entry of its own."""

import jax

from ..hooks.jit_caches import Compilation
from ..jaxpr.bodies import walk
from ..model import CacheEntry
from .log_writer import LogWriter

_LEAST_SECONDS = "jax_persistent_cache_min_compile_time_secs"


def add_lookup(
    writer: LogWriter, compiled: CacheEntry, request: Compilation, is_users: bool
) -> None:
    """A hit is a warm entry. Its time is counted once, in `compiled`."""
    entry = writer.add_entry(
        "persistent", compiled.name, compiled.key, compiled.trace, is_users, compiled.location
    )
    if request.was_on_disk:
        entry.warm, entry.hits = True, 1
    else:
        entry.miss_reason = "it was not on disk" + _why_not_written(request)


def _why_not_written(request: Compilation) -> str:
    names = (path[-1].primitive.name for path in walk(request.jaxpr))
    if any(x.endswith("_callback") or x == "debug_print" for x in names):
        return ", and JAX writes no program that has a callback"
    if request.seconds < jax.config.values[_LEAST_SECONDS]:
        return f", and JAX writes none that compiles in under `{_LEAST_SECONDS}`"
    return ""
