"""JAX's profiler, in memory, and the configuration under which a timed copy is compiled."""

import warnings
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import replace
from typing import Any

import jax

from .._jax import config, profiler, shims, xla_profiler
from ..hooks.replaying import replaying
from ..runtime.settings import RunContext


class ProfilerBusyError(RuntimeError):
    """JAX's profiler is already running, and a process has only one."""


def profiled(work: Callable[[], object]) -> Any:
    """The `ProfileData` of doing `work`. Meanwhile, `jax.profiler.start_trace` waits."""
    options = jax.profiler.ProfileOptions()
    options.python_tracer_level = 0
    options.host_tracer_level = 2  # JAX 0.7 leaves out the CPU's operations by default.
    options.enable_hlo_proto = False
    state = profiler._profile_state
    with state.lock:
        if shims.is_profiling(state):
            raise ProfilerBusyError
        session = xla_profiler.ProfilerSession(options)
        try:
            work()
        finally:
            space = _stop(session)
    return jax.profiler.ProfileData.from_serialized_xspace(space)


def _stop(session: Any) -> bytes:
    """Stop a profiler session, and return its data.

    A session that another one kept from starting says so only now.
    """
    try:
        return bytes(session.stop())
    except RuntimeError as error:
        if "ALREADY_EXISTS" in str(error):
            raise ProfilerBusyError from error
        raise


@contextmanager
def reading_events() -> Iterator[None]:
    """Silence the warning that the profiler's iterators give when first used."""
    with warnings.catch_warnings():
        warnings.filterwarnings("ignore", "builtin type .* has no __module__", DeprecationWarning)
        yield


@contextmanager
def timing_options(x64: bool, mesh: Any) -> Iterator[None]:
    """Set the options under which work is compiled and timed.

    The same on any thread, whatever the caller has switched on, and unheard by a recording.
    """
    with (
        replaying(replace(RunContext.current(), x64=x64, mesh=mesh)),
        jax.disable_jit(False),
        # Else the persistent cache could answer with an executable that has other marks.
        config.compilation_cache_include_metadata_in_key(True),
    ):
        yield
