"""The context in which jaxinspect runs a program's operations again."""

from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from typing import Any

import jax
import numpy as np

from ..runtime.devices import no_mesh
from ..runtime.settings import RunContext
from . import events

_CHECKS: tuple[tuple[Any, Any], ...] = (
    (jax.debug_nans, False),
    (jax.debug_infs, False),
    (jax.debug_key_reuse, False),
    (jax.numpy_dtype_promotion, "standard"),
    (jax.numpy_rank_promotion, "allow"),
)
"""JAX's options that only refuse programs, each with the value at which it refuses none."""


@contextmanager
def inspecting() -> Iterator[None]:
    """Unrecorded, and free to move arrays: a transfer guard is meant for the user's own program."""
    with events.unrecorded(), jax.transfer_guard("allow"):
        yield


@contextmanager
def replaying(context: RunContext | None = None) -> Iterator[None]:
    """Compute outside any trace, unrecorded, and with JAX's debug checks turned off.

    `context` is that of the run. The user may since have left its mesh, or set another.
    """
    with ExitStack() as stack:
        stack.enter_context(inspecting())
        stack.enter_context(jax.core.eval_context())
        stack.enter_context(np.errstate(all="ignore"))
        for option, lenient in _CHECKS:
            if option.value != lenient:
                stack.enter_context(option(lenient))
        stack.enter_context(context.restored() if context else no_mesh())
        yield
