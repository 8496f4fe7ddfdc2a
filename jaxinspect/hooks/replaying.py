"""The context in which jaxinspect runs a program's operations again."""

from collections.abc import Iterator
from contextlib import ExitStack, contextmanager

import jax
import numpy as np

from .._jax import config
from . import events


@contextmanager
def replaying(x64: bool = False) -> Iterator[None]:
    """Compute outside any trace, unrecorded, and with JAX's debug checks turned off."""
    with ExitStack() as stack:
        stack.enter_context(events.unrecorded())
        stack.enter_context(jax.core.eval_context())
        stack.enter_context(jax.transfer_guard("allow"))
        stack.enter_context(np.errstate(all="ignore"))
        for option in (jax.debug_nans, jax.debug_infs, jax.debug_key_reuse):
            if option.value:
                stack.enter_context(option(False))
        if x64:
            stack.enter_context(config.enable_x64(True))
        yield
