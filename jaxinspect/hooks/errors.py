"""The hook on exceptions that leave JAX.

Event: `raised(error)`, at the outermost of JAX's entry points, before JAX removes its own frames
from the traceback.
"""

from contextlib import ExitStack
from typing import Any

from .._jax import traceback_util
from . import hub


def install(undo: ExitStack) -> None:
    def wrap(original: Any) -> Any:
        def is_under_reraiser(error: BaseException) -> Any:
            is_nested = original(error)
            if not is_nested:
                hub.emit("raised", error)
            return is_nested

        return is_under_reraiser

    hub.patch(undo, traceback_util, "_is_under_reraiser", wrap)
