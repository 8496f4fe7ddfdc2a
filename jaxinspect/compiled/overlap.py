"""Uses the time in which XLA works without the GIL, which on a large program is seconds."""

import threading
from collections.abc import Callable
from contextlib import suppress
from typing import TypeVar

from ..hooks.events import unrecorded

A = TypeVar("A")
B = TypeVar("B")


def side_by_side(here: Callable[[], A], elsewhere: Callable[[], B]) -> tuple[A, B]:
    """Call both at once. `elsewhere` runs on another thread, without this one's JAX options.

    If it fails there it is called again here, so that its error has the caller's traceback.
    """
    results: list[B] = []

    def run() -> None:
        with suppress(Exception), unrecorded():
            results.append(elsewhere())

    thread = threading.Thread(target=run, name="jaxinspect", daemon=True)
    with suppress(RuntimeError):  # Python starts no thread while it exits.
        thread.start()
    try:
        first = here()
    finally:
        if thread.is_alive():
            thread.join()
    return first, results[0] if results else elsewhere()
