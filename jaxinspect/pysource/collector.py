"""Keeps the garbage collector out of native code that cannot bear it."""

import gc
from collections.abc import Callable
from operator import call
from typing import Any, TypeVar

T = TypeVar("T")


def without_collection(read: Callable[[], T], after: Callable[[], object] = tuple) -> T:
    """Call `read`, which must be brief and written in C, with no collection under way.

    Before Python 3.12 one can start at any allocation, and runs Python code in the midst of C.
    No bytecode runs between the calls, so no other thread can come between. That holds from the
    return of `after` on, which is called first and must be written in C too.
    """
    results: list[Any] = []
    try:
        results += map(call, [after, gc.isenabled, gc.disable, read])
    finally:
        if results[1:2] == [True]:
            gc.enable()
    # Left in the list, a result that holds this frame would keep the callers' arrays in a cycle.
    return results.pop()  # type: ignore[no-any-return]
