"""The kept runs' arrays, copied to the host to be saved."""

from collections.abc import Iterable, Sequence
from contextlib import suppress
from typing import Any

import jax
import numpy as np

from ..hooks.replaying import inspecting
from ..model.contents import Contents
from ..runtime.arrays import numbers_of
from .runs import Run


def contents_of(runs: Iterable[Run]) -> list[Contents]:
    """Copy the kept runs' arrays, except those that were donated or are on other hosts."""
    copies: dict[int, tuple[Any, Any]] = {}  # One run's result is often the next one's argument.

    def by_path(paths: Sequence[str], arrays: Sequence[Any], noun: str) -> dict[str, Any]:
        found = {}
        for number, array in enumerate(arrays):
            path = paths[number] if number < len(paths) else ""
            path = path if path and path not in found else f"{noun} {number}"
            with suppress(RuntimeError, TypeError, ValueError):
                if id(array) not in copies:
                    copies[id(array)] = array, _on_host(array)
                found[path] = copies[id(array)][1]
        return found

    def contents(run: Run) -> Contents:
        body = run.graph.body
        inputs = by_path([value.name for value in body.inputs], run.inputs, "input")
        outputs = by_path(body.output_names, run.outputs, "output")
        return Contents(run.name, run.number, run.trace, inputs, outputs)

    with inspecting():
        return [*map(contents, runs)]


def _on_host(array: Any) -> Any:
    copy = np.asarray(numbers_of(array))
    if not (jax.dtypes.issubdtype(copy.dtype, np.number) or copy.dtype == bool):
        raise TypeError("Tokens and the like have no contents.")
    return copy
