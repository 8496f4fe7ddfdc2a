"""Keeps the jaxpr of an executable that was compiled ahead of time, until its first call.

JAX drops a jaxpr with its function, as in `jit(partial(step, config)).lower(...).compile()`.
"""

from collections.abc import Callable
from typing import Any, NamedTuple

from ..capture.footprints import jaxpr_footprint
from ..capture.kernels import Kernels, Params, WeakParams
from ..capture.store import Blob, Store
from ..model import Trace
from .identity import IdentityMap


class _Held(NamedTuple):
    trace: Trace | None
    params: Callable[[], Params | None]
    weight: int
    """What it takes of the budget."""
    loan: Blob | None = None


class Uncalled:
    def __init__(self, kernels: Kernels, store: Store, budget: int) -> None:
        """Past `budget` bytes, constants are stored, and equations borrow from the store."""
        self._kernels, self._store, self._budget = kernels, store, budget
        self._held = IdentityMap[_Held]()

    def add(self, executable: Any, trace: Trace | None, params: Params) -> None:
        room = self._budget - sum(x.weight for x in [*self._held.values.values()])
        if (weight := jaxpr_footprint(params["jaxpr"])) <= room:
            self._held[executable] = _Held(trace, lambda: params, weight)
            return
        bare = self._kernels.bare(params)
        if (weight := jaxpr_footprint(bare["jaxpr"])) <= room:
            self._held[executable] = _Held(trace, WeakParams(params, bare), weight)
        elif loan := self._store.lend(weight):
            self._held[executable] = _Held(trace, WeakParams(params, bare), 0, loan)

    def pop(self, executable: Any) -> tuple[Trace | None, Params | None]:
        """The executable's trace, and the parameters of its `jit` equation."""
        held = self._held.values.pop(id(executable), None)
        return (held.trace, held.params()) if held else (None, None)

    def repay(self) -> bool:
        """Let go of the latest that has a loan. False if none has."""
        in_debt = [key for key, x in [*self._held.values.items()] if x.loan]
        return bool(in_debt and self._held.values.pop(in_debt[-1], None))

    def clear(self) -> None:
        self._held.clear()
