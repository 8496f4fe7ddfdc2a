"""What callbacks returned, so that a replay can go past them without calling them."""

from collections.abc import Sequence
from typing import Any

import numpy as np

from ..compat import hosts
from ..compat.jaxprs import Equation
from .entries import nbytes
from .identity import IdentityMap

_MOST_CALLS = 64
_MOST_BYTES = 2**20

_Answer = tuple[list[Any], list[Any]]


class Answers:
    """The first calls of each callback that has results, where their arrays are small."""

    def __init__(self, budget: int) -> None:
        self._room = budget
        self._calls = IdentityMap[list[_Answer]]()

    def on_callback_ran(
        self, primitive: str, params: dict[str, Any], _seconds: float, args: Any, outcome: Any
    ) -> None:
        if not isinstance(outcome, list | tuple) or not outcome:
            return
        known = self._calls.setdefault(hosts.token_of(primitive, params), list)
        if len(known) < _MOST_CALLS:
            size = 1024 + sum(map(nbytes, (*args, *outcome)))
            if size <= min(self._room, _MOST_BYTES) and all(map(_is_plain, (*args, *outcome))):
                self._room -= size
                known.append(([*map(np.array, args)], [*map(np.array, outcome)]))

    def __call__(self, eqn: Equation, operands: Sequence[Any]) -> list[Any] | None:
        """None unless every call with these operands, up to rounding, gave the same."""
        name = eqn.primitive.name
        if name not in ("pure_callback", "io_callback") or not all(map(_is_plain, operands)):
            return None
        known = self._calls.get(hosts.token_of(name, eqn.params)) or []
        matches = [results for args, results in known if _are_close(args, operands)]
        is_clear = matches and all(_are_close(matches[0], other) for other in matches)
        return matches[0] if is_clear else None


def _is_plain(array: Any) -> bool:
    return isinstance(getattr(array, "dtype", None), np.dtype)


def _are_close(left: Sequence[Any], right: Sequence[Any]) -> bool:
    return all(
        a.shape == b.shape and np.allclose(a, np.asarray(b), 1e-5, 0, equal_nan=True)
        for a, b in zip(left, right, strict=True)
    )
