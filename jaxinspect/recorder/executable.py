"""What is the same in every fast-path call of one executable."""

import weakref
from collections.abc import Sequence
from typing import Any

from ..capture.footprints import footprint
from ..capture.kernels import Kernel
from ..hooks import calls, executables
from ..runtime.arrays import DEVICE_ARRAYS
from ..runtime.ranks import is_shared
from .functions import LEAST_WEIGHT
from .hits import ResolvedCall
from .operations import PLAIN_VALUES


class Executable:
    """One executable of a jitted function. It holds neither that function nor its jaxpr.

    The jaxpr may lead back to the jitted function, and then neither would ever go.
    """

    def __init__(self, callee: ResolvedCall, params: dict[str, Any], is_logged: bool) -> None:
        jaxpr = params["jaxpr"]
        self.jitted, self._jaxpr = weakref.ref(callee.jitted), weakref.ref(jaxpr)
        self._params = params | {"jaxpr": None}
        self.leaves_of = calls.flattener(callee.jitted, callee.args, callee.kwargs)
        self.donated = params["donated_invars"]
        self.donates = is_logged and any(self.donated)
        self.weight = sum(map(footprint, (*jaxpr.in_avals, *jaxpr.out_avals)))
        self.counts = len(jaxpr.in_avals), len(jaxpr.out_avals)
        is_tree = type(callee.result) not in DEVICE_ARRAYS
        self.results_of = calls.leaves_like(callee.result) if is_tree else None
        self.has_trees = bool(self.leaves_of or self.results_of)
        args, results = self.flat(callee.args, callee.kwargs, callee.result)
        # jit has an entry for each kind of argument, so what holds for these holds for the next.
        self.is_tiny = (
            self.weight <= LEAST_WEIGHT
            and not self.donates
            and PLAIN_VALUES.issuperset(map(type, args))
            and not any(map(is_shared, (*args, *results)))
        )
        self.kernels: dict[Any, Kernel] = {}
        """Where it runs as an operation, by traceback."""

    def flat(self, args: Any, kwargs: Any, result: Any) -> tuple[Sequence[Any], Sequence[Any]]:
        leaves = self.leaves_of(args, kwargs) if self.leaves_of else args
        return leaves, self.results_of(result) if self.results_of else (result,)

    def params(self) -> dict[str, Any] | None:
        jaxpr = self._jaxpr()
        return None if jaxpr is None else self._params | {"jaxpr": jaxpr}

    def leave_fast_path(self) -> None:
        if self._jaxpr() is not None and (jitted := self.jitted()) is not None:
            executables.leave_fast_path(jitted)
